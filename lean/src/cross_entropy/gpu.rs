//! The GPU kernel of the cross entropy. Each function handles some of the `count` rows of a mean.

#[cfg(feature = "cubecl")]
use crate::device::gpu::prelude::{CubeTensor, Target, Views, allocate, element_type};
use crate::device::gpu::teams::Teams;
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, any_rank, exactly, widened};
use burn::backend::TensorMetadata;
use burn::tensor::{Int, Tensor};

pub(super) fn share_of_loss(logits: Tensor<2>, labels: Tensor<1, Int>, count: usize) -> Tensor<1> {
    let kernel = CrossEntropy { count, wants_gradient: false };
    any_rank(kernel.launch_one([logits.into_dispatch(), labels.into_dispatch()])).sum()
}

pub(super) fn gradient_and_loss(
    logits: Tensor<2>,
    labels: Tensor<1, Int>,
    count: usize,
    factor: Option<&Tensor<1>>,
) -> (Tensor<2>, Tensor<1>) {
    let factor = factor.map(|factor| widened(factor.clone()).into_dispatch());
    let inputs = [logits.into_dispatch(), labels.into_dispatch()].into_iter().chain(factor);
    let [losses, gradient] = exactly(CrossEntropy { count, wants_gradient: true }.launch(inputs));
    (Tensor::from_dispatch(gradient), any_rank(losses).sum())
}

/// Takes the logits, the labels, and perhaps a factor for the gradient. It gives each row's share of the loss and, over the
/// logits, their gradient. It reads the logits twice and writes once.
#[derive(Clone, Copy, Debug)]
struct CrossEntropy {
    count: usize,
    wants_gradient: bool,
}

impl GpuKernel for CrossEntropy {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let shape = inputs[0].shape();
        let gradient = Output { overwrites: vec![0], ..Output::new(&shape, Storage::RowMajor) };
        let outputs = [Output::floats(Teams::new(&shape).rows)]
            .into_iter()
            .chain(self.wants_gradient.then_some(gradient));
        Needs { outputs: outputs.collect(), ..Default::default() }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (logits, labels, teams) = (&inputs[0], &inputs[1], Teams::new(&inputs[0].shape()));
        let losses = allocate(logits, &[teams.rows], burn::tensor::DType::F32, Storage::RowMajor);
        let gradient = self.wants_gradient.then(|| Target::over(&[logits], 0, Storage::RowMajor));
        let views = Views::new(Storage::RowMajor, teams.width, [logits]);
        let (blocks, threads) = teams.grid(&views, teams.rows);
        kernels::lean_cross_entropy::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(logits),
            views.of(labels),
            views.of_all(inputs.get(2)),
            views.of(&losses),
            gradient.iter().map(|gradient| views.of_target(gradient)).collect(),
            teams.width,
            (self.count as f32).recip(),
            f32::NAN,
            teams.threads_per_team,
            [logits, labels].map(element_type),
        );
        [losses].into_iter().chain(gradient.map(|gradient| gradient.tensor)).collect()
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::teams::{team_index, team_max, team_sum};

    /// `not_a_number` is an argument because WGSL has no such literal.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_cross_entropy<F: Float, I: Int, N: Size>(
        logits: LinearView<'_, Vector<F, N>>,
        labels: LinearView<'_, I>,
        factor: Sequence<LinearView<'_, f32>>,
        mut losses: LinearViewMut<'_, f32>,
        mut gradient: Sequence<LinearViewMut<'_, Vector<F, N>>>,
        classes: usize,
        share: f32,
        not_a_number: f32,
        #[comptime] threads_per_team: usize,
        #[define(F, I)] _dtypes: [ElemType; 2],
    ) {
        let (row, rows, vectors) = (team_index(), losses.shape(), classes / N::value());
        let (start, len) = (row * vectors, select(row < rows, vectors, 0));
        let given = labels.read(min(row, rows - 1));
        let label = usize::cast_from(given);
        let is_class = label < classes && I::cast_from(label) == given;

        // One read finds the maximum and the sum of the exponentials, which is rescaled whenever the maximum rises.
        let mut highest = f32::min_value();
        let mut sum = 0.0f32;
        let mut of_label = 0.0f32;
        for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
            let values = Vector::<f32, N>::cast_from(logits.read(start + column));
            let before = highest;
            #[unroll]
            for lane in 0..N::value() {
                highest = max(highest, values.extract(lane));
                of_label =
                    select(column * N::value() + lane == label, values.extract(lane), of_label);
            }
            sum = sum * (before - highest).exp()
                + Vector::vector_sum((values - Vector::new(highest)).exp());
        }
        let top = team_max(highest, threads_per_team);
        sum = team_sum(sum * (highest - top).exp(), threads_per_team);
        of_label = team_sum(of_label, threads_per_team);
        if row < rows && UNIT_POS_X == 0 {
            losses.write(row, select(is_class, (top - of_label + sum.ln()) * share, not_a_number));
        }

        if comptime!(gradient.len() > 0) {
            let scale = if comptime!(factor.len() > 0) { share * factor[0].read(0) } else { share };
            for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
                let values = Vector::<f32, N>::cast_from(logits.read(start + column));
                let mut result = (values - Vector::new(top)).exp() / Vector::new(sum);
                #[unroll]
                for lane in 0..N::value() {
                    let target = select(column * N::value() + lane == label, 1.0f32, 0.0f32);
                    result.insert(lane, (result.extract(lane) - target) * scale);
                }
                gradient.index_mut(0).write(start + column, Vector::cast_from(result));
            }
        }
    }
}
