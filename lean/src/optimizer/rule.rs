//! The mathematics of each optimizer.

use burn::tensor::DType;

#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    Sgd { momentum: f64 },
    Adam { betas: [f64; 2], epsilon: f64, weight_decay: f64 },
}

/// One step's arithmetic, with the bias corrections folded in.
#[derive(Clone, Copy, Debug)]
pub(super) enum Update {
    Sgd { rate: f64, momentum: f64 },
    Adam { rate: f64, betas: [f64; 2], epsilon: f64, shrink: f64 },
}

impl Rule {
    pub fn moments(self) -> usize {
        match self {
            Self::Sgd { momentum } => usize::from(momentum != 0.0),
            Self::Adam { .. } => 2,
        }
    }

    pub fn at(self, steps: i32, rate: f64) -> Update {
        match self {
            Self::Sgd { momentum } => Update::Sgd { rate, momentum },
            Self::Adam { betas, epsilon, weight_decay } => {
                let [first, second] = betas.map(|beta| 1.0 - beta.powi(steps));
                Update::Adam {
                    rate: rate * second.sqrt() / first,
                    betas,
                    epsilon: epsilon * second.sqrt(),
                    shrink: 1.0 - rate * weight_decay,
                }
            }
        }
    }
}

/// Epsilon and a squared gradient are 0 in `f16`. So half precision computes in `f32`, and stores
/// the root of Adam's second moment, which has the gradient's own range. This is the least that it
/// stores: a root that rounds to 0 beside a first moment that does not would make a huge step.
pub(super) fn least_root(dtype: DType) -> Option<f32> {
    let least = if dtype == DType::F16 { 2f32.powi(-24) } else { 0.0 };
    (dtype.size() < size_of::<f32>()).then_some(least)
}
