//! SGD: `velocity = momentum · velocity + gradient`, and `weight −= rate · velocity`.

use super::{Factors, Formula, SplitFormula, Step};
use crate::cpu::vector::vectorized;
use burn::tensor::{DType, Tensor};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sgd {
    pub momentum: f64,
}

vectorized! {
    fn descend<'a, S>(_simd, rate: f32, weight: &'a mut [f32], direction: &'a [f32]) {
        for (weight, direction) in weight.iter_mut().zip(direction) {
            *weight -= rate * direction;
        }
    }
}

vectorized! {
    fn with_momentum<'a, S>(_simd, rate: f32, momentum: f32, gradient: &'a [f32], weight: &'a mut [f32], velocity: &'a mut [f32]) {
        for ((weight, velocity), gradient) in weight.iter_mut().zip(velocity).zip(gradient) {
            *velocity = momentum * *velocity + gradient;
            *weight -= rate * *velocity;
        }
    }
}

impl Formula for Sgd {
    fn moments(&self) -> usize {
        usize::from(self.momentum != 0.0)
    }

    fn on_cpu(
        &self,
        step: Step,
        _: DType,
        gradient: &[f32],
        [weight, velocity, _]: [&mut [f32]; 3],
    ) {
        match self.moments() {
            0 => descend(step.learning_rate as f32, weight, gradient),
            _ => with_momentum(
                step.learning_rate as f32,
                self.momentum as f32,
                gradient,
                weight,
                velocity,
            ),
        }
    }

    fn portable(
        &self,
        step: Step,
        gradient: Tensor<1>,
        mut state: Vec<Tensor<1>>,
    ) -> Vec<Tensor<1>> {
        let weight = state.remove(0);
        let Some(velocity) = state.pop() else {
            return vec![weight - gradient * step.learning_rate];
        };
        let velocity = velocity * self.momentum + gradient;
        vec![weight - velocity.clone() * step.learning_rate, velocity]
    }

    fn on_gpu(&self, step: Step, _: DType) -> Option<Factors> {
        let moments = [[self.momentum, 1.0], [0.0; 2]];
        Some(Factors { moments, shrink: 1.0, rate: step.learning_rate, ..Default::default() })
    }

    fn split(&self) -> Option<&dyn SplitFormula> {
        (self.moments() > 0).then_some(self)
    }
}

impl SplitFormula for Sgd {
    fn moment_factors(&self) -> Vec<[f64; 3]> {
        vec![[self.momentum, 1.0, 0.0]]
    }

    fn finish_on_cpu(&self, step: Step, weight: &mut [f32], [velocity, _]: [&[f32]; 2]) {
        descend(step.learning_rate as f32, weight, velocity);
    }

    fn finish_portable(&self, step: Step, weight: Tensor<1>, moments: &[Tensor<1>]) -> Tensor<1> {
        weight - moments[0].clone() * step.learning_rate
    }
}
