//! The mathematics of each optimizer.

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
