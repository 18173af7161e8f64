//! The backward pass of the fused op.
//!
//! With `n` the normalised input and `g` the gradient that reaches the norm's output, the shift's gradient is `Σ g` and
//! the scale's is `Σ g · n`. The input's is `(scale · g − mean(scale · g) − n · mean(scale · g · n)) / deviation`.

use super::form::Form;
use crate::device::gpu::assert_one_type;
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::fused::window::Window;
use crate::raw::Raw;
use crate::shape::volume;
use burn::backend::TensorMetadata;
#[cfg(feature = "cubecl")]
use {
    crate::device::gpu::prelude::{CubeTensor, Target, Views, allocate, element_type},
    crate::device::gpu::{teams::Teams, windows::extent},
    burn::tensor::DType,
};

/// Takes the input, the output's gradient, and the coefficients if there is a norm. It gives the input's gradient
/// and, for each set of statistics, those of the scale and the shift in `f32`.
///
/// It reads both tensors twice and writes one. A pool alone whose windows do not overlap reads them once. With windows that
/// overlap, the first read notes each window's maximum, so that the second can overwrite the input.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backward(pub Form);

impl Backward {
    /// How many of the first inputs have the result's shape.
    fn overwritable(&self) -> usize {
        if self.0.window == Window::NONE { 2 } else { 1 }
    }
}

impl GpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(&inputs[..2]);
        let (shape, overwrites) = (inputs[0].shape(), (0..self.overwritable()).collect());
        let mut outputs = vec![Output { overwrites, ..Output::new(&shape, Storage::ChannelsLast) }];
        if let Some(coefficients) = inputs.get(2) {
            outputs.resize(3, Output::floats(coefficients.shape()[0] / 4));
        }
        Needs { outputs, scratch: self.0.workspace(volume(&shape))[1], ..Default::default() }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (form, x, gradient, coefficients) = (self.0, &inputs[0], &inputs[1], inputs.get(2));
        let of_x = Target::over(&[x, gradient][..self.overwritable()], 0, Storage::ChannelsLast);
        let (input, output) = (volume(&x.shape()), volume(&gradient.shape()));
        let (views, columns) =
            (Views::new(Storage::ChannelsLast, input[1], &inputs), form.grouping.columns(output));
        let new = |len: usize, dtype: DType| allocate(x, &[len], dtype, Storage::RowMajor);
        let partial = coefficients.map(|_| new(2 * columns.partial_sums(), DType::F32));
        let choices = (!form.is_tiling()).then(|| new(output.iter().product(), DType::U32));

        if partial.is_some() || choices.is_some() {
            // With four channels, following a window's maximum as well takes so many registers that some spill.
            let width = if form.window == Window::NONE || !input[1].is_multiple_of(2) {
                input[1]
            } else {
                2
            };
            let views = Views::new(Storage::ChannelsLast, width, &inputs);
            let (blocks, threads, matrices) = columns.grid(&views);
            kernels::lean_fused_sums::launch(
                &views.client,
                blocks,
                threads,
                views.address_type,
                views.vector_size,
                views.of(x),
                views.of(gradient),
                views.of_all(coefficients),
                views.of_all(&partial),
                views.of_all(&choices),
                extent(input),
                extent(output),
                matrices,
                columns.lanes,
                form,
                element_type(x),
            );
        }
        let (mut of_weights, mut means) = (Vec::new(), None);
        if let Some((coefficients, partial)) = coefficients.zip(partial.as_ref()) {
            let (len, group) = (columns.sets * columns.width, form.grouping.channels);
            let [of_gamma, of_beta, found] = [len, len, 2 * len].map(|len| new(len, DType::F32));
            let teams = Teams::new(&[len, columns.splits * group]);
            let (blocks, threads) = teams.grid(&views, len);
            kernels::lean_merge_sums::launch(
                &views.client,
                blocks,
                threads,
                views.address_type,
                views.of(partial),
                views.of(coefficients),
                views.of(&of_gamma),
                views.of(&of_beta),
                views.of(&found),
                columns.splits,
                group,
                (form.grouping.columns(input).rows * group) as f32,
                teams.threads_per_team,
            );
            (of_weights, means) = (vec![of_gamma, of_beta], form.uses_input.then_some(found));
        }

        // A thread has one input position, or all those of one window. Windows that stick out cover what the pool left over.
        let mut cells = input;
        if form.is_tiling() {
            (0..3).for_each(|axis| {
                cells[2 + axis] = input[2 + axis].div_ceil(form.window.kernel[axis])
            });
        }
        let len: usize = cells.iter().product();
        let (blocks, threads) = views.grid(len);
        kernels::lean_fused_backward::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of(gradient),
            views.of_all(coefficients),
            views.of_all(&means),
            views.of_all(&choices),
            views.of_target(&of_x),
            extent(input),
            extent(output),
            extent(cells),
            len / views.vector_size,
            input[1] / views.vector_size,
            form,
            element_type(x),
        );
        [vec![of_x.tensor], of_weights].concat()
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::activation::gpu::slope_at_input;
    use crate::device::gpu::columns::{Matrices, column_sum, shared_sums};
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::teams::{team_index, team_sum};
    use crate::device::gpu::windows::{Extent, over_tap, under_tap};
    use crate::fused::gpu::form::{Affine, Form, affine, choose};

    /// The gradient before the activation, whose input was `value`.
    #[cube]
    fn gated<N: Size>(
        gradient: Vector<f32, N>,
        value: Vector<f32, N>,
        #[comptime] form: Form,
    ) -> Vector<f32, N> {
        if comptime!(form.activation.is_some()) {
            gradient * slope_at_input(value, comptime!(form.activation.expect("it is checked")))
        } else {
            gradient
        }
    }

    /// Writes each block's `Σ g · n` and then its `Σ g`, and the tap of each window's maximum.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_fused_sums<F: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        gradient: LinearView<'_, Vector<F, N>>,
        coefficients: Sequence<LinearView<'_, Vector<f32, N>>>,
        mut partial: Sequence<LinearViewMut<'_, Vector<f32, N>>>,
        mut choices: Sequence<LinearViewMut<'_, Vector<u32, N>>>,
        input: Extent,
        output: Extent,
        matrices: Matrices,
        #[comptime] lanes: usize,
        #[comptime] form: Form,
        #[define(F)] _dtype: ElemType,
    ) {
        let (share, vectors) = (matrices.share(), matrices.vectors);
        let norm = affine(&coefficients, share.set * vectors + min(share.column, vectors - 1));
        let mut aligned = Vector::<f32, N>::zeroed();
        let mut plain = Vector::<f32, N>::zeroed();
        for own_row in range_stepped(share.first_row, share.end, share.step) {
            let row = share.set * matrices.rows + own_row;
            let choice =
                choose(&x, &norm, &input, &output.position(row), vectors, share.column, form);
            let at = row * vectors + share.column;
            let incoming =
                gated(Vector::<f32, N>::cast_from(gradient.read(at)), choice.value, form);
            aligned += incoming * choice.normalised;
            plain += incoming;
            if comptime!(choices.len() > 0) {
                choices.index_mut(0).write(at, choice.tap);
            }
        }
        if comptime!(partial.len() > 0) {
            let mut sums = shared_sums::<N>();
            aligned = column_sum(&mut sums, aligned, lanes);
            plain = column_sum(&mut sums, plain, lanes);
            if share.writes {
                partial.index_mut(0).write(share.place, aligned);
                partial.index_mut(0).write(matrices.partial_sums() + share.place, plain);
            }
        }
    }

    /// A team adds up one channel's sums, and finds the two means of its group, which has `count` values.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_merge_sums(
        partial: LinearView<'_, f32>,
        coefficients: LinearView<'_, f32>,
        mut of_gamma: LinearViewMut<'_, f32>,
        mut of_beta: LinearViewMut<'_, f32>,
        mut means: LinearViewMut<'_, f32>,
        splits: usize,
        group: usize,
        count: f32,
        #[comptime] threads_per_team: usize,
    ) {
        let (at, len) = (team_index(), of_gamma.shape());
        let (first, parts) = (at - at % group, select(at < len, splits * group, 0));
        let mut aligned = 0.0f32;
        let mut plain = 0.0f32;
        let mut group_aligned = 0.0f32;
        let mut group_plain = 0.0f32;
        for part in range_stepped(UNIT_POS_X as usize, parts, threads_per_team) {
            let channel = first + part % group;
            let (place, gamma) =
                (part / group * len + channel, coefficients.read(2 * len + channel));
            let (own_aligned, own_plain) =
                (partial.read(place), partial.read(splits * len + place));
            aligned += select(channel == at, own_aligned, 0.0f32);
            plain += select(channel == at, own_plain, 0.0f32);
            group_aligned += own_aligned * gamma;
            group_plain += own_plain * gamma;
        }
        aligned = team_sum(aligned, threads_per_team);
        plain = team_sum(plain, threads_per_team);
        group_aligned = team_sum(group_aligned, threads_per_team);
        group_plain = team_sum(group_plain, threads_per_team);
        if at < len && UNIT_POS_X == 0 {
            of_gamma.write(at, aligned);
            of_beta.write(at, plain);
            means.write(at, group_aligned / count);
            means.write(len + at, group_plain / count);
        }
    }

    #[cube]
    fn input_gradient<N: Size>(
        incoming: Vector<f32, N>,
        normalised: Vector<f32, N>,
        norm: &Affine<N>,
        means: &Sequence<LinearView<'_, Vector<f32, N>>>,
        channel: usize,
    ) -> Vector<f32, N> {
        let mut result = incoming * norm.gamma;
        if comptime!(means.len() > 0) {
            result -=
                means[0].read(means[0].shape() / 2 + channel) + normalised * means[0].read(channel);
        }
        result * norm.inverse
    }

    #[cube(launch, address_type = "dynamic")]
    pub fn lean_fused_backward<F: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        gradient: LinearView<'_, Vector<F, N>>,
        coefficients: Sequence<LinearView<'_, Vector<f32, N>>>,
        means: Sequence<LinearView<'_, Vector<f32, N>>>,
        choices: Sequence<LinearView<'_, Vector<u32, N>>>,
        mut of_x: LinearViewMut<'_, Vector<F, N>>,
        input: Extent,
        output: Extent,
        cells: Extent,
        len: usize,
        vectors: usize,
        #[comptime] form: Form,
        #[define(F)] _dtype: ElemType,
    ) {
        if ABSOLUTE_POS >= len {
            terminate!();
        }
        let (cell, column) = (cells.position(ABSOLUTE_POS / vectors), ABSOLUTE_POS % vectors);
        let channel = if comptime!(form.grouping.is_per_sample) {
            cell.sample * vectors + column
        } else {
            column
        };
        let norm = affine(&coefficients, channel);
        let taps = comptime!(form.taps());
        let are_few = comptime!(taps.are_few());
        let zero = Vector::<f32, N>::zeroed();
        let mut incoming = zero;
        if comptime!(form.is_tiling()) {
            let choice = choose(&x, &norm, &input, &cell, vectors, column, form);
            let (is_window, window) = output.row(&cell);
            if is_window {
                incoming = gated(
                    Vector::<f32, N>::cast_from(gradient.read(window * vectors + column)),
                    choice.value,
                    form,
                );
            }
            #[unroll(are_few)]
            for tap in 0..comptime!(taps.count()) {
                let (is_inside, row) = under_tap(&input, &cell, tap, taps);
                if is_inside {
                    let at = row * vectors + column;
                    let normalised =
                        (Vector::<f32, N>::cast_from(x.read(at)) - norm.mean) * norm.inverse;
                    let own = select_many(
                        choice.tap.equal(&Vector::new(u32::cast_from(tap))),
                        incoming,
                        zero,
                    );
                    of_x.write(
                        at,
                        Vector::cast_from(input_gradient(own, normalised, &norm, &means, channel)),
                    );
                }
            }
        } else {
            #[unroll(are_few)]
            for tap in 0..comptime!(taps.count()) {
                let (is_window, window) = over_tap(&output, &cell, tap, taps);
                if is_window {
                    let at = window * vectors + column;
                    let was_chosen = choices[0].read(at).equal(&Vector::new(u32::cast_from(tap)));
                    incoming += select_many(
                        was_chosen,
                        Vector::<f32, N>::cast_from(gradient.read(at)),
                        zero,
                    );
                }
            }
            let normalised =
                (Vector::<f32, N>::cast_from(x.read(ABSOLUTE_POS)) - norm.mean) * norm.inverse;
            let own = gated(incoming, normalised * norm.gamma + norm.beta, form);
            of_x.write(
                ABSOLUTE_POS,
                Vector::cast_from(input_gradient(own, normalised, &norm, &means, channel)),
            );
        }
    }
}
