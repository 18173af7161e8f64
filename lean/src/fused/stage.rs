//! One call of the fused op.

use super::window::Window;
use crate::activation::Activation;
use burn::tensor::Tensor;
use std::ops::Range;

/// A batch norm's values.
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
    /// With a pool, none or ReLU.
    pub activation: Option<Activation>,
}

/// The mean and variance that a forward pass normalised with. The kernels give them in `f32`.
pub(super) type Statistics = Option<[Tensor<1>; 2]>;

impl Stage {
    pub fn of_channels(&self, channels: &Range<usize>) -> Self {
        let part = |values: &Tensor<1>| values.clone().slice(channels.clone());
        let norm = self.norm.as_ref().map(|norm| Norm {
            gamma: part(&norm.gamma),
            beta: part(&norm.beta),
            epsilon: norm.epsilon,
            fixed: norm.fixed.as_ref().map(|fixed| fixed.each_ref().map(part)),
        });
        Self { norm, ..*self }
    }

    pub fn uses_batch(&self) -> bool {
        self.norm.as_ref().is_some_and(|norm| norm.fixed.is_none())
    }
}
