//! The GPU kernels of layer and RMS norm. A group norm runs on those of batch norm.

use super::{Kind, Norm};
#[cfg(feature = "cubecl")]
use crate::device::gpu::prelude::{CubeTensor, Target, Views, allocate, element_type};
use crate::device::gpu::{BLOCKS_TO_FILL, assert_one_type, teams::Teams};
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::fused::gpu::{self as by_channel, Form, Grouping};
use crate::raw::{DynTensor, Raw, reshaped};
use burn::backend::TensorMetadata;
use burn::tensor::{DType, Tensor};

/// A group norm's kernels hold about ten floats for each sample and channel, which would outweigh fewer positions.
pub(super) const LEAST_GROUP_POSITIONS: usize = 16;

fn weights(norm: &Norm) -> impl Iterator<Item = Raw> {
    norm.weights.iter().cloned().map(Tensor::into_dispatch)
}

/// The form of a group norm, and its coefficients for `x`.
fn grouped(norm: &Norm, groups: usize, x: &DynTensor) -> (Form, Raw) {
    let grouping = Grouping { is_per_sample: true, channels: x.shape()[1] / groups };
    let found =
        by_channel::statistics(grouping, norm.epsilon, x.clone().into_dispatch(), weights(norm));
    (Form::normalising(grouping), found.0)
}

pub(super) fn forward(norm: &Norm, x: DynTensor) -> Raw {
    if let Kind::Groups(groups) = norm.kind {
        let (form, coefficients) = grouped(norm, groups, &x);
        return by_channel::Forward(form).launch_one([x.into_dispatch(), coefficients]);
    }
    Forward(Settings::of(norm)).launch_one([x.into_dispatch()].into_iter().chain(weights(norm)))
}

/// The input's gradient and, if the weights train, theirs in `f32`.
pub(super) fn backward(
    norm: &Norm,
    x: DynTensor,
    gradient: DynTensor,
    weights_train: bool,
) -> Vec<Raw> {
    let (mut gradients, trained) = (Vec::new(), if weights_train { norm.weights.len() } else { 0 });
    if let Kind::Groups(groups) = norm.kind {
        let (form, coefficients) = grouped(norm, groups, &x);
        let inputs = [x.into_dispatch(), gradient.into_dispatch(), coefficients];
        gradients.extend(by_channel::Backward(form).launch(inputs).into_iter().take(1 + trained));
    } else {
        let inputs =
            [x, gradient].map(Tensor::into_dispatch).into_iter().chain(weights(norm).take(1));
        gradients.extend(Backward { settings: Settings::of(norm), trained }.launch(inputs));
    }
    let total = |sums: Raw| {
        let [width] = norm.weights[0].dims();
        let rows = sums.shape().num_elements() / width;
        reshaped::<2>(sums, &[rows, width]).sum_dim(0).reshape([width]).into_dispatch()
    };
    let partial_sums = gradients.split_off(1);
    gradients.extend(partial_sums.into_iter().map(total));
    gradients
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    epsilon: f32,
    /// Whether the mean is subtracted, as in a layer norm.
    is_centred: bool,
}

impl Settings {
    fn of(norm: &Norm) -> Self {
        Self { epsilon: norm.epsilon as f32, is_centred: norm.kind == Kind::Layer }
    }
}

/// Takes the input and the weights. It reads the input once from memory and again from cache, and writes once.
#[derive(Clone, Copy, Debug)]
struct Forward(Settings);

impl GpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(&inputs[1..]);
        Output { overwrites: vec![0], ..Output::new(&inputs[0].shape(), Storage::RowMajor) }.into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (x, weights) = (&inputs[0], &inputs[1..]);
        let (teams, y) = (Teams::new(&x.shape()), Target::over(&[x], 0, Storage::RowMajor));
        let views = Views::new(Storage::RowMajor, teams.width, &inputs);
        let (blocks, threads) = teams.grid(&views, teams.rows);
        kernels::lean_norm::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of_all(weights),
            views.of_target(&y),
            teams.rows,
            teams.width,
            self.0.epsilon,
            self.0.is_centred,
            teams.threads_per_team,
            [x, weights.first().unwrap_or(x)].map(element_type),
        );
        vec![y.tensor]
    }
}

/// Takes the input, the output's gradient and perhaps the scale. It gives the input's gradient, and each team's
/// partial sums of the gradients of the first `trained` weights. It reads both large tensors once from memory and again
/// from cache, and writes one.
#[derive(Clone, Copy, Debug)]
struct Backward {
    settings: Settings,
    trained: usize,
}

impl Backward {
    /// How many teams share the rows.
    fn count(&self, teams: &Teams) -> usize {
        /// This keeps the partial sums to an eighth of the input.
        const MIN_ROWS_PER_TEAM: usize = 8;
        match self.trained {
            0 => teams.rows,
            _ => teams.rows.div_ceil(MIN_ROWS_PER_TEAM).min(BLOCKS_TO_FILL * teams.per_block()),
        }
    }
}

impl GpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(&inputs[..2]);
        let (shape, teams) = (inputs[0].shape(), Teams::new(&inputs[0].shape()));
        let of_x = Output { overwrites: vec![0, 1], ..Output::new(&shape, Storage::RowMajor) };
        let dims = [self.count(&teams), teams.width];
        let sums = Output { dtype: Some(DType::F32), ..Output::new(&dims, Storage::RowMajor) };
        Needs { outputs: [vec![of_x], vec![sums; self.trained]].concat(), ..Default::default() }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (x, gradient, scale) = (&inputs[0], &inputs[1], inputs.get(2));
        let (teams, of_x) =
            (Teams::new(&x.shape()), Target::over(&[x, gradient], 0, Storage::RowMajor));
        let count = self.count(&teams);
        let new = |_| allocate(x, &[count, teams.width], DType::F32, Storage::RowMajor);
        let sums = Vec::from_iter((0..self.trained).map(new));
        let views = Views::new(Storage::RowMajor, teams.width, &inputs);
        let (blocks, threads) = teams.grid(&views, count);
        kernels::lean_norm_backward::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of(gradient),
            views.of_all(scale),
            views.of_target(&of_x),
            views.of_all(&sums),
            teams.rows,
            teams.width,
            count,
            self.settings.epsilon,
            self.settings.is_centred,
            teams.threads_per_team,
            [x, scale.unwrap_or(x)].map(element_type),
        );
        [vec![of_x.tensor], sums].concat()
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::teams::{team_index, team_sum};

    /// The mean of the `len` vectors from `start` on, or 0 for an RMS norm, and one over their deviation from that.
    #[cube]
    fn moments<F: Float, N: Size>(
        x: &LinearView<'_, Vector<F, N>>,
        start: usize,
        len: usize,
        width: usize,
        epsilon: f32,
        #[comptime] is_centred: bool,
        #[comptime] threads_per_team: usize,
    ) -> (Vector<f32, N>, Vector<f32, N>) {
        let mut mean = Vector::<f32, N>::zeroed();
        if is_centred {
            for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
                mean += Vector::cast_from(x.read(start + column));
            }
            mean = Vector::new(team_sum(Vector::vector_sum(mean), threads_per_team) / width as f32);
        }
        let mut squares = Vector::<f32, N>::zeroed();
        for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
            let value = Vector::<f32, N>::cast_from(x.read(start + column)) - mean;
            squares += value * value;
        }
        let variance = team_sum(Vector::vector_sum(squares), threads_per_team) / width as f32;
        (mean, Vector::new(1.0f32 / (variance + epsilon).sqrt()))
    }

    #[cube]
    fn scaled<W: Float, N: Size>(
        values: Vector<f32, N>,
        weights: &Sequence<LinearView<'_, Vector<W, N>>>,
        column: usize,
    ) -> Vector<f32, N> {
        if comptime!(weights.len() > 0) {
            values * Vector::cast_from(weights[0].read(column))
        } else {
            values
        }
    }

    #[cube(launch, address_type = "dynamic")]
    pub fn lean_norm<F: Float, W: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        weights: Sequence<LinearView<'_, Vector<W, N>>>,
        mut y: LinearViewMut<'_, Vector<F, N>>,
        rows: usize,
        width: usize,
        epsilon: f32,
        #[comptime] is_centred: bool,
        #[comptime] threads_per_team: usize,
        #[define(F, W)] _dtypes: [ElemType; 2],
    ) {
        let (row, vectors) = (team_index(), width / N::value());
        let (start, len) = (row * vectors, select(row < rows, vectors, 0));
        let (mean, inverse) = moments(&x, start, len, width, epsilon, is_centred, threads_per_team);
        for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
            let normalised = (Vector::<f32, N>::cast_from(x.read(start + column)) - mean) * inverse;
            let mut result = scaled(normalised, &weights, column);
            if comptime!(weights.len() > 1) {
                result += Vector::cast_from(weights[1].read(column));
            }
            y.write(start + column, Vector::cast_from(result));
        }
    }

    /// With `n` the normalised input and `s = gradient · scale`, the input's gradient is
    /// `(s − mean(s) − n · mean(s · n)) / deviation`. An RMS norm leaves out `mean(s)`. The gradients of the scale and
    /// the shift are the sums of `gradient · n` and of `gradient` over the rows.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_norm_backward<F: Float, W: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        gradient: LinearView<'_, Vector<F, N>>,
        scale: Sequence<LinearView<'_, Vector<W, N>>>,
        mut of_x: LinearViewMut<'_, Vector<F, N>>,
        mut partial_sums: Sequence<LinearViewMut<'_, Vector<f32, N>>>,
        rows: usize,
        width: usize,
        teams: usize,
        epsilon: f32,
        #[comptime] is_centred: bool,
        #[comptime] threads_per_team: usize,
        #[define(F, W)] _dtypes: [ElemType; 2],
    ) {
        let (team, vectors) = (team_index(), width / N::value());
        for first_row in range_stepped(0, rows, teams) {
            let row = first_row + team;
            let (start, len) = (row * vectors, select(team < teams && row < rows, vectors, 0));
            let (mean, inverse) =
                moments(&x, start, len, width, epsilon, is_centred, threads_per_team);
            let mut level = Vector::<f32, N>::zeroed();
            let mut slope = Vector::<f32, N>::zeroed();
            for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
                let normalised =
                    (Vector::<f32, N>::cast_from(x.read(start + column)) - mean) * inverse;
                let own = scaled(
                    Vector::<f32, N>::cast_from(gradient.read(start + column)),
                    &scale,
                    column,
                );
                slope += own * normalised;
                if is_centred {
                    level += own;
                }
            }
            slope =
                Vector::new(team_sum(Vector::vector_sum(slope), threads_per_team) / width as f32);
            if is_centred {
                level = Vector::new(
                    team_sum(Vector::vector_sum(level), threads_per_team) / width as f32,
                );
            }
            for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
                let normalised =
                    (Vector::<f32, N>::cast_from(x.read(start + column)) - mean) * inverse;
                let incoming = Vector::<f32, N>::cast_from(gradient.read(start + column));
                let result =
                    (scaled(incoming, &scale, column) - level - normalised * slope) * inverse;
                of_x.write(start + column, Vector::cast_from(result));
                #[unroll]
                for weight in 0..partial_sums.len() {
                    let mut sum =
                        if comptime!(weight == 0) { incoming * normalised } else { incoming };
                    if first_row > 0 {
                        sum += partial_sums[weight].read(team * vectors + column);
                    }
                    partial_sums.index_mut(weight).write(team * vectors + column, sum);
                }
            }
        }
    }
}
