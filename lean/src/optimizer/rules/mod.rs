//! The optimizers' mathematics: one file for each, with its CPU loop beside its portable form.

mod adam;
mod sgd;

pub(super) use adam::Adam;
pub(super) use sgd::Sgd;

use burn::tensor::{DType, Tensor};

#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    Sgd(Sgd),
    Adam(Adam),
}

impl Rule {
    pub fn formula(&self) -> &dyn Formula {
        match self {
            Self::Sgd(sgd) => sgd,
            Self::Adam(adam) => adam,
        }
    }

    pub fn can_split(&self) -> bool {
        self.formula().split().is_some() && self.with_8bit_state().is_none()
    }

    pub fn with_8bit_state(&self) -> Option<Adam> {
        if let Self::Adam(adam @ Adam { has_8bit_state: true, .. }) = self {
            Some(*adam)
        } else {
            None
        }
    }

    pub fn split_formula(&self) -> &dyn SplitFormula {
        self.formula().split().expect("only a rule that can split has its step split")
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    /// It is 1 in a weight's first step.
    pub number: i32,
    pub learning_rate: f64,
}

/// A step as the GPU kernel takes it. The first moment becomes `old · first + new · gradient`, and the second the same
/// with the gradient's square. Then `weight = shrink · weight − rate · direction`, where the direction is the gradient with no
/// moment, the first moment with one, and `first / (sqrt(second) + epsilon)` with two.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Factors {
    /// `old` and `new` for each moment.
    pub moments: [[f64; 2]; 2],
    pub shrink: f64,
    pub rate: f64,
    pub epsilon: f64,
    /// If set, the second moment is stored as its square root, and as no less than this.
    pub least_root: Option<f32>,
}

/// How one step changes a weight and its moments. All tensors are flat.
pub(super) trait Formula: Sync {
    /// How many tensors of the weight's size the state has: at most two.
    fn moments(&self) -> usize;

    /// Updates a piece of the weight and of two moments. A moment that the rule does not have is empty.
    /// `dtype` is the type in which they are stored.
    fn on_cpu(&self, step: Step, dtype: DType, gradient: &[f32], state: [&mut [f32]; 3]);

    /// Takes the weight and then its moments, and gives them back updated.
    fn portable(&self, step: Step, gradient: Tensor<1>, state: Vec<Tensor<1>>) -> Vec<Tensor<1>>;

    /// `None` if the GPU kernel cannot express the rule, which then runs [`Self::portable`] there.
    fn on_gpu(&self, step: Step, dtype: DType) -> Option<Factors>;

    /// `None` if the weight's update needs the gradient itself, and not only the moments.
    fn split(&self) -> Option<&dyn SplitFormula>;
}

/// A step in two parts: the gradient goes into the moments, and later the weight follows from the moments.
pub(super) trait SplitFormula: Sync {
    /// For each moment, the factors of its old value, of the gradient, and of the gradient's square.
    fn moment_factors(&self) -> Vec<[f64; 3]>;

    /// A rule with one moment gets it twice.
    fn finish_on_cpu(&self, step: Step, weight: &mut [f32], moments: [&[f32]; 2]);

    fn finish_portable(&self, step: Step, weight: Tensor<1>, moments: &[Tensor<1>]) -> Tensor<1>;
}
