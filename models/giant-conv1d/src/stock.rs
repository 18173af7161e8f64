//! One conv1d filter, whose output is a logit.

use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::prelude::*;
use burn_meter::layer;

pub const STRIDE: usize = 10;

#[derive(Module, Debug)]
pub struct GiantFilter {
    pub conv: Conv1d,
}

impl GiantFilter {
    pub fn new(channels: usize, kernel: usize, device: &Device) -> Self {
        Self { conv: Conv1dConfig::new(channels, 1, kernel).with_stride(STRIDE).init(device) }
    }

    /// # Shapes
    ///
    /// - signal: `[1, channels, length]`
    /// - output: `[1, 1, positions]`
    pub fn forward(&self, signal: Tensor<3>) -> Tensor<3> {
        layer("conv", signal, |x| self.conv.forward(x))
    }
}
