//! One call of the fused op, with its values taken off the graph.

use super::window::Window;
use burn::tensor::Tensor;

/// A batch norm's values, off the graph.
#[derive(Clone)]
pub(super) struct Norm {
    pub gamma: Tensor<1>,
    pub beta: Tensor<1>,
    pub epsilon: f64,
    /// The running mean and variance, if they are used in place of the batch's.
    pub fixed: Option<[Tensor<1>; 2]>,
}

#[derive(Clone)]
pub(super) struct Stage {
    pub norm: Option<Norm>,
    pub window: Window,
    pub relu: bool,
}

/// The mean and variance that a forward pass normalised with.
pub(super) type Statistics = Option<[Tensor<1>; 2]>;

impl Stage {
    pub fn uses_batch(&self) -> bool {
        self.norm.as_ref().is_some_and(|norm| norm.fixed.is_none())
    }

    pub fn is_lone_relu(&self) -> bool {
        self.norm.is_none() && self.window == Window::NONE
    }
}
