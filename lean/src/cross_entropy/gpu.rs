//! The GPU kernel of the cross entropy. Each function handles some of the rows of a mean.

use super::settings::{Form, Targets};
#[cfg(feature = "cubecl")]
use crate::device::gpu::prelude::{CubeTensor, Target, Views, allocate, element_type};
use crate::device::gpu::teams::Teams;
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, any_rank, exactly, widened};
use burn::backend::TensorMetadata;
use burn::tensor::Tensor;

pub(super) fn share_of_loss(logits: Tensor<2>, targets: Targets) -> Tensor<1> {
    let kernel = CrossEntropy { form: targets.form, wants_gradient: false, has_factor: false };
    any_rank(kernel.launch_one([logits.into_dispatch()].into_iter().chain(targets.into_inputs())))
        .sum()
}

pub(super) fn gradient_and_loss(
    logits: Tensor<2>,
    targets: Targets,
    factor: Option<&Tensor<1>>,
) -> (Tensor<2>, Tensor<1>) {
    let kernel =
        CrossEntropy { form: targets.form, wants_gradient: true, has_factor: factor.is_some() };
    let factor = factor.map(|factor| widened(factor.clone()).into_dispatch());
    let inputs = [logits.into_dispatch()].into_iter().chain(factor).chain(targets.into_inputs());
    let [losses, gradient] = exactly(kernel.launch(inputs));
    (Tensor::from_dispatch(gradient), any_rank(losses).sum())
}

/// Takes the logits, perhaps a factor for the gradient, and the targets. It gives each row's share of the loss and, over the
/// logits, their gradient. It reads the logits twice and writes once.
#[derive(Clone, Copy, Debug)]
struct CrossEntropy {
    form: Form,
    wants_gradient: bool,
    has_factor: bool,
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
        let (factor, targets) = inputs[1..].split_at(self.has_factor.into());
        let (logits, labels, teams) = (&inputs[0], &targets[0], Teams::new(&inputs[0].shape()));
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
            views.of_all(factor),
            views.of_all(targets.get(1)),
            views.of_all(targets.get(2)),
            views.of(&losses),
            gradient.iter().map(|gradient| views.of_target(gradient)).collect(),
            teams.width,
            self.form.rows as f32,
            self.form.smoothing,
            f32::NAN,
            self.form.smoothing > 0.0,
            teams.threads_per_team,
            [logits, labels].map(element_type),
        );
        [losses].into_iter().chain(gradient.map(|gradient| gradient.tensor)).collect()
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::cross_entropy::settings::IGNORED;
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::teams::{team_index, team_max, team_sum};

    #[cube]
    fn class_weight(class_weights: &Sequence<LinearView<'_, f32>>, class: usize) -> f32 {
        let mut weight = 1.0f32;
        if comptime!(class_weights.len() > 0) {
            weight = class_weights[0].read(class);
        }
        weight
    }

    /// `not_a_number` is an argument because WGSL has no such literal.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_cross_entropy<F: Float, I: Int, N: Size>(
        logits: LinearView<'_, Vector<F, N>>,
        labels: LinearView<'_, I>,
        factor: Sequence<LinearView<'_, f32>>,
        total: Sequence<LinearView<'_, f32>>,
        class_weights: Sequence<LinearView<'_, f32>>,
        mut losses: LinearViewMut<'_, f32>,
        mut gradient: Sequence<LinearViewMut<'_, Vector<F, N>>>,
        classes: usize,
        batch_rows: f32,
        smoothing: f32,
        not_a_number: f32,
        #[comptime] is_smoothed: bool,
        #[comptime] threads_per_team: usize,
        #[define(F, I)] _dtypes: [ElemType; 2],
    ) {
        let (row, rows, vectors) = (team_index(), losses.shape(), classes / N::value());
        let (start, len) = (row * vectors, select(row < rows, vectors, 0));
        let given = labels.read(min(row, rows - 1));
        let label = usize::cast_from(given);
        let is_class = label < classes && I::cast_from(label) == given;
        let has_total = comptime!(total.len() > 0);
        let is_ignored = has_total && given == I::from_int(IGNORED);
        let divisor = if has_total { total[0].read(0) } else { batch_rows };

        // One read finds the maximum and the sum of the exponentials, which is rescaled whenever the maximum rises.
        let mut highest = f32::min_value();
        let mut sum = 0.0f32;
        let mut of_label = 0.0f32;
        let mut weighted_logits = 0.0f32;
        let mut weight_sum = 0.0f32;
        for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
            let values = Vector::<f32, N>::cast_from(logits.read(start + column));
            let before = highest;
            #[unroll]
            for lane in 0..N::value() {
                highest = max(highest, values.extract(lane));
                of_label =
                    select(column * N::value() + lane == label, values.extract(lane), of_label);
                if is_smoothed {
                    let weight = class_weight(&class_weights, column * N::value() + lane);
                    weighted_logits += weight * values.extract(lane);
                    weight_sum += weight;
                }
            }
            sum = sum * (before - highest).exp()
                + Vector::vector_sum((values - Vector::new(highest)).exp());
        }
        let top = team_max(highest, threads_per_team);
        sum = team_sum(sum * (highest - top).exp(), threads_per_team);
        of_label = team_sum(of_label, threads_per_team);
        if is_smoothed {
            weighted_logits = team_sum(weighted_logits, threads_per_team);
            weight_sum = team_sum(weight_sum, threads_per_team);
        }

        // The target is `on_label` at the label, plus `spread` times each class's weight.
        let on_label = (1.0 - smoothing) * class_weight(&class_weights, min(label, classes - 1));
        let spread = smoothing / f32::cast_from(classes);
        if row < rows && UNIT_POS_X == 0 {
            let of_all = weight_sum * (top + sum.ln()) - weighted_logits;
            let loss = (on_label * (top - of_label + sum.ln()) + spread * of_all) / divisor;
            let is_defined = (is_class || is_ignored) && divisor > 0.0;
            losses.write(row, select(is_defined, select(is_ignored, 0.0f32, loss), not_a_number));
        }

        if comptime!(gradient.len() > 0) {
            let mut scale = 1.0 / divisor;
            if comptime!(factor.len() > 0) {
                scale *= factor[0].read(0);
            }
            let mass = on_label + spread * weight_sum;
            for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
                let values = Vector::<f32, N>::cast_from(logits.read(start + column));
                let mut result = (values - Vector::new(top)).exp() / Vector::new(sum);
                #[unroll]
                for lane in 0..N::value() {
                    let class = column * N::value() + lane;
                    let mut target = select(class == label, on_label, 0.0f32);
                    if is_smoothed {
                        target += spread * class_weight(&class_weights, class);
                    }
                    let own = (result.extract(lane) * mass - target) * scale;
                    result.insert(lane, select(is_ignored, 0.0f32, own));
                }
                gradient.index_mut(0).write(start + column, Vector::cast_from(result));
            }
        }
    }
}
