//! Adam, with decoupled weight decay.

use super::{Factors, Formula, SplitFormula, Step};
use crate::cpu::math::clamp;
use crate::cpu::vector::{load, store, vectorized};
use crate::raw::exactly;
use burn::tensor::{DType, Tensor};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Adam {
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    pub has_8bit_state: bool,
}

/// One step's constants, with the bias corrections folded in:
/// `weight = shrink · weight − rate · first / (sqrt(second) + epsilon)`.
#[derive(Clone, Copy)]
struct Corrected {
    rate: f64,
    betas: [f64; 2],
    epsilon: f64,
    shrink: f64,
}

impl Adam {
    fn corrected(&self, Step { number, learning_rate }: Step) -> Corrected {
        let [first, second] = self.betas.map(|beta| 1.0 - beta.powi(number));
        Corrected {
            rate: learning_rate * second.sqrt() / first,
            betas: self.betas,
            epsilon: self.epsilon * second.sqrt(),
            shrink: 1.0 - learning_rate * self.weight_decay,
        }
    }
}

/// Epsilon and a squared gradient are 0 in `f16`. So half precision computes in `f32`, and stores the square
/// root of the second moment, which has the gradient's own range. This is the least root that it stores: a
/// root that rounds to 0 beside a first moment that does not would make a huge step.
fn least_root(dtype: DType) -> Option<f32> {
    let least = if dtype == DType::F16 { 2f32.powi(-24) } else { 0.0 };
    (dtype.size() < size_of::<f32>()).then_some(least)
}

vectorized! {
    /// With a `least_root`, the second moment is stored as its square root.
    fn update<'a, S>(simd, step: Corrected, least_root: Option<f32>, gradient: &'a [f32], state: [&'a mut [f32]; 3]) {
        let ([weight, first, second], Corrected { rate, betas: [b1, b2], epsilon, shrink }) = (state, step);
        let (keep_first, take_first) = (simd.splat_f32s(b1 as f32), simd.splat_f32s((1.0 - b1) as f32));
        let (keep_second, take_second) = (simd.splat_f32s(b2 as f32), simd.splat_f32s((1.0 - b2) as f32));
        let (rate, epsilon) = (simd.splat_f32s(-rate as f32), simd.splat_f32s(epsilon as f32));
        let shrink = simd.splat_f32s(shrink as f32);
        for at in (0..gradient.len()).step_by(S::F32_LANES) {
            let g = load(simd, &gradient[at..]);
            let m = simd.mul_add_e_f32s(keep_first, load(simd, &first[at..]), simd.mul_f32s(take_first, g));
            let squared = simd.mul_f32s(take_second, simd.mul_f32s(g, g));
            let old = load(simd, &second[at..]);
            let old = if least_root.is_some() { simd.mul_f32s(old, old) } else { old };
            let v = simd.mul_add_e_f32s(keep_second, old, squared);
            let root = simd.sqrt_f32s(v);
            let direction = simd.div_f32s(m, simd.add_f32s(root, epsilon));
            let v = match least_root {
                Some(least) => clamp(simd, root, least, f32::INFINITY),
                None => v,
            };
            let w = simd.mul_add_e_f32s(rate, direction, simd.mul_f32s(shrink, load(simd, &weight[at..])));
            store(simd, &mut first[at..], m);
            store(simd, &mut second[at..], v);
            store(simd, &mut weight[at..], w);
        }
    }
}

vectorized! {
    fn follow_moments<'a, S>(_simd, step: Corrected, weight: &'a mut [f32], moments: [&'a [f32]; 2]) {
        let [rate, epsilon, shrink] = [step.rate, step.epsilon, step.shrink].map(|value| value as f32);
        for ((weight, first), second) in weight.iter_mut().zip(moments[0]).zip(moments[1]) {
            *weight = shrink * *weight - rate * (first / (second.sqrt() + epsilon));
        }
    }
}

fn with_burns_ops(step: Corrected, gradient: Tensor<1>, state: [Tensor<1>; 3]) -> [Tensor<1>; 3] {
    let ([weight, first, second], Corrected { rate, betas: [b1, b2], epsilon, shrink }) =
        (state, step);
    let first = first * b1 + gradient.clone() * (1.0 - b1);
    let second = second * b2 + gradient.square() * (1.0 - b2);
    let change = first.clone() * rate / (second.clone().sqrt() + epsilon);
    [weight * shrink - change, first, second]
}

impl Formula for Adam {
    fn moments(&self) -> usize {
        2
    }

    fn on_cpu(&self, step: Step, dtype: DType, gradient: &[f32], state: [&mut [f32]; 3]) {
        update(self.corrected(step), least_root(dtype), gradient, state);
    }

    fn portable(&self, step: Step, gradient: Tensor<1>, state: Vec<Tensor<1>>) -> Vec<Tensor<1>> {
        let (step, dtype, state) = (self.corrected(step), gradient.dtype(), exactly(state));
        let Some(least) = least_root(dtype) else {
            return with_burns_ops(step, gradient, state).into();
        };
        let [weight, first, root] = state.map(|tensor| tensor.cast(DType::F32));
        let state = [weight, first, root.square()];
        let [weight, first, second] = with_burns_ops(step, gradient.cast(DType::F32), state);
        [weight, first, second.sqrt().clamp_min(least)].map(|tensor| tensor.cast(dtype)).into()
    }

    fn on_gpu(&self, step: Step, dtype: DType) -> Option<Factors> {
        let Corrected { rate, betas, epsilon, shrink } = self.corrected(step);
        let moments = betas.map(|beta| [beta, 1.0 - beta]);
        Some(Factors { moments, shrink, rate, epsilon, least_root: least_root(dtype) })
    }

    fn split(&self) -> Option<&dyn SplitFormula> {
        Some(self)
    }
}

impl SplitFormula for Adam {
    fn moment_factors(&self) -> Vec<[f64; 3]> {
        let [b1, b2] = self.betas;
        vec![[b1, 1.0 - b1, 0.0], [b2, 0.0, 1.0 - b2]]
    }

    fn finish_on_cpu(&self, step: Step, weight: &mut [f32], moments: [&[f32]; 2]) {
        follow_moments(self.corrected(step), weight, moments);
    }

    fn finish_portable(&self, step: Step, weight: Tensor<1>, moments: &[Tensor<1>]) -> Tensor<1> {
        let Corrected { rate, epsilon, shrink, .. } = self.corrected(step);
        weight * shrink
            - ((moments[1].clone().sqrt() + epsilon).recip() * rate) * moments[0].clone()
    }
}
