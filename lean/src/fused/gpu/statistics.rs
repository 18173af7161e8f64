//! A norm's coefficients: four rows in `f32` that hold, for each set of statistics and each channel, the mean, one over
//! the deviation, the scale and the shift.

use super::form::{Form, Grouping};
use crate::device::gpu::assert_one_type;
use crate::device::{GpuKernel, Needs, Output};
use crate::raw::{Raw, exactly};
use crate::shape::volume;
use burn::backend::TensorMetadata;
#[cfg(feature = "cubecl")]
use {
    crate::device::Storage,
    crate::device::gpu::prelude::{CubeTensor, Views, allocate, element_type},
    crate::device::gpu::teams::Teams,
    burn::tensor::DType,
};

/// The coefficients for `x`, and its means and variances. `weights` is empty, or the scale and the shift.
pub(crate) fn statistics(
    grouping: Grouping,
    epsilon: f64,
    x: Raw,
    weights: impl IntoIterator<Item = Raw>,
) -> (Raw, [Raw; 2]) {
    let kernel = Measured { grouping, epsilon: epsilon as f32 };
    let [coefficients, mean, variance] = exactly(kernel.launch([x].into_iter().chain(weights)));
    (coefficients, [mean, variance])
}

/// Takes the input and the weights. It reads the input once, in the first of two launches.
#[derive(Clone, Copy, Debug)]
struct Measured {
    grouping: Grouping,
    epsilon: f32,
}

impl GpuKernel for Measured {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(&inputs[1..]);
        let input = volume(&inputs[0].shape());
        let len = self.grouping.columns(input).sets * input[1];
        let [scratch, _] = Form::normalising(self.grouping).workspace(input);
        Needs {
            scratch,
            outputs: [4 * len, len, len].map(Output::floats).into(),
            ..Default::default()
        }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (x, weights) = (&inputs[0], &inputs[1..]);
        let columns = self.grouping.columns(volume(&x.shape()));
        let floats = |len: usize| allocate(x, &[len], DType::F32, Storage::RowMajor);
        let len = columns.sets * columns.width;
        let [coefficients, mean, variance, partial] =
            [4 * len, len, len, 3 * columns.partial_sums()].map(floats);

        let views = Views::new(Storage::ChannelsLast, columns.width, [x, &partial]);
        let (blocks, threads, matrices) = columns.grid(&views);
        kernels::lean_moments::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of(&partial),
            matrices,
            columns.lanes,
            element_type(x),
        );
        let teams = Teams::new(&[len, columns.splits * self.grouping.channels]);
        let (blocks, threads) = teams.grid(&views, len);
        kernels::lean_merge_moments::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.of(&partial),
            views.of_all(weights),
            views.of(&coefficients),
            views.of(&mean),
            views.of(&variance),
            columns.width,
            columns.splits,
            self.grouping.channels,
            self.epsilon,
            teams.threads_per_team,
            element_type(weights.first().unwrap_or(x)),
        );
        vec![coefficients, mean, variance]
    }
}

/// Takes the scale, the shift, and the running mean and variance.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fixed {
    pub epsilon: f32,
}

impl GpuKernel for Fixed {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        inputs.chunks(2).for_each(assert_one_type);
        Output::floats(4 * inputs[0].shape()[0]).into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let len = inputs[0].meta.num_elements();
        let coefficients = allocate(&inputs[0], &[4 * len], DType::F32, Storage::RowMajor);
        let views = Views::new(Storage::RowMajor, 1, &inputs);
        let (blocks, threads) = views.grid(len);
        kernels::lean_running_moments::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.of_all(&inputs[..2]),
            views.of(&inputs[2]),
            views.of(&inputs[3]),
            views.of(&coefficients),
            self.epsilon,
            [&inputs[0], &inputs[2]].map(element_type),
        );
        vec![coefficients]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::columns::{Matrices, column_sum, shared_sums};
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::teams::{team_index, team_sum};

    /// Writes each block's counts, then its means, then its sums of squared deviations. Welford's method keeps the
    /// variance accurate where the mean is far larger than the deviation.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_moments<F: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        mut partial: LinearViewMut<'_, Vector<f32, N>>,
        matrices: Matrices,
        #[comptime] lanes: usize,
        #[define(F)] _dtype: ElemType,
    ) {
        let share = matrices.share();
        let mut count = 0.0f32;
        let mut mean = Vector::<f32, N>::zeroed();
        let mut squares = Vector::<f32, N>::zeroed();
        for row in range_stepped(share.first_row, share.end, share.step) {
            let at = (share.set * matrices.rows + row) * matrices.vectors + share.column;
            let value = Vector::<f32, N>::cast_from(x.read(at));
            let change = value - mean;
            count += 1.0f32;
            mean += change * Vector::new(1.0f32 / count);
            squares += change * (value - mean);
        }
        let mut sums = shared_sums::<N>();
        let counts = Vector::<f32, N>::new(count);
        let all_counts = column_sum(&mut sums, counts, lanes);
        let all_mean = column_sum(&mut sums, mean * counts, lanes) / all_counts;
        let apart = mean - all_mean;
        let all_squares = column_sum(&mut sums, squares + apart * apart * counts, lanes);
        if share.writes {
            partial.write(share.place, all_counts);
            partial.write(matrices.partial_sums() + share.place, all_mean);
            partial.write(2 * matrices.partial_sums() + share.place, all_squares);
        }
    }

    #[cube]
    fn write_coefficients<W: Float>(
        coefficients: &mut LinearViewMut<'_, f32>,
        weights: &Sequence<LinearView<'_, W>>,
        at: usize,
        channel: usize,
        mean: f32,
        variance_and_epsilon: f32,
    ) {
        let len = coefficients.shape() / 4;
        coefficients.write(at, mean);
        coefficients.write(len + at, 1.0f32 / variance_and_epsilon.sqrt());
        #[unroll]
        for weight in 0..2usize {
            if comptime!(weight < weights.len()) {
                coefficients
                    .write((2 + weight) * len + at, f32::cast_from(weights[weight].read(channel)));
            } else {
                coefficients.write((2 + weight) * len + at, comptime!([1f32, 0f32][weight]));
            }
        }
    }

    /// A team merges the blocks' moments over the group of one channel.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_merge_moments<W: Float>(
        partial: LinearView<'_, f32>,
        weights: Sequence<LinearView<'_, W>>,
        mut coefficients: LinearViewMut<'_, f32>,
        mut means: LinearViewMut<'_, f32>,
        mut variances: LinearViewMut<'_, f32>,
        channels: usize,
        splits: usize,
        group: usize,
        epsilon: f32,
        #[comptime] threads_per_team: usize,
        #[define(W)] _dtype: ElemType,
    ) {
        let (at, len) = (team_index(), means.shape());
        let (first, parts) = (at - at % group, select(at < len, splits * group, 0));
        let mut count = 0.0f32;
        let mut sum = 0.0f32;
        for part in range_stepped(UNIT_POS_X as usize, parts, threads_per_team) {
            let place = part / group * len + first + part % group;
            count += partial.read(place);
            sum += partial.read(place) * partial.read(splits * len + place);
        }
        count = team_sum(count, threads_per_team);
        let mean = team_sum(sum, threads_per_team) / count;
        let mut squares = 0.0f32;
        for part in range_stepped(UNIT_POS_X as usize, parts, threads_per_team) {
            let place = part / group * len + first + part % group;
            let apart = partial.read(splits * len + place) - mean;
            squares += partial.read(2 * splits * len + place) + apart * apart * partial.read(place);
        }
        let variance = team_sum(squares, threads_per_team) / count;
        if at < len && UNIT_POS_X == 0 {
            means.write(at, mean);
            variances.write(at, variance);
            write_coefficients(
                &mut coefficients,
                &weights,
                at,
                at % channels,
                mean,
                variance + epsilon,
            );
        }
    }

    #[cube(launch, address_type = "dynamic")]
    pub fn lean_running_moments<W: Float, R: Float>(
        weights: Sequence<LinearView<'_, W>>,
        means: LinearView<'_, R>,
        variances: LinearView<'_, R>,
        mut coefficients: LinearViewMut<'_, f32>,
        epsilon: f32,
        #[define(W, R)] _dtypes: [ElemType; 2],
    ) {
        let at = ABSOLUTE_POS;
        if means.is_in_bounds(at) {
            let (mean, variance) =
                (f32::cast_from(means.read(at)), f32::cast_from(variances.read(at)));
            write_coefficients(&mut coefficients, &weights, at, at, mean, variance + epsilon);
        }
    }
}
