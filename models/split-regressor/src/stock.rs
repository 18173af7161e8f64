//! A conv1d stack reads each pixel's time series, and a conv2d stack smooths the features.

use burn::nn::conv::{Conv1d, Conv1dConfig, Conv2d, Conv2dConfig};
use burn::nn::pool::{MaxPool1d, MaxPool1dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, PaddingConfig1d, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_meter::layer;

pub const FEATURES: usize = 32;

#[derive(Module, Debug)]
pub struct Temporal {
    pub conv1: Conv1d,
    pub conv2: Conv1d,
    pub conv3: Conv1d,
    pool: MaxPool1d,
}

impl Temporal {
    fn new(device: &Device) -> Self {
        let conv = |inputs, outputs, kernel| {
            Conv1dConfig::new(inputs, outputs, kernel)
                .with_padding(PaddingConfig1d::Same)
                .init(device)
        };
        Self {
            conv1: conv(1, 16, 5),
            conv2: conv(16, 32, 5),
            conv3: conv(32, FEATURES, 3),
            pool: MaxPool1dConfig::new(2).init(),
        }
    }

    /// # Shapes
    ///
    /// - signals: `[signals, 1, time]`
    /// - output: `[signals, FEATURES]`
    pub fn forward(&self, signals: Tensor<3>) -> Tensor<2> {
        let x = layer("conv1", signals, |x| self.conv1.forward(x));
        let x = layer("pool1", x, |x| self.pool.forward(relu(x)));
        let x = layer("conv2", x, |x| self.conv2.forward(x));
        let x = layer("pool2", x, |x| self.pool.forward(relu(x)));
        let x = layer("conv3", x, |x| self.conv3.forward(x));
        layer("mean", x, |x| relu(x).mean_dim(2).squeeze_dim(2))
    }
}

#[derive(Module, Debug)]
pub struct Spatial {
    pub conv1: Conv2d,
    pub norm1: BatchNorm,
    pub conv2: Conv2d,
    pub norm2: BatchNorm,
    pub out: Conv2d,
}

impl Spatial {
    fn new(device: &Device) -> Self {
        let conv = |channels, kernel| {
            Conv2dConfig::new(channels, [kernel; 2])
                .with_padding(PaddingConfig2d::Same)
                .init(device)
        };
        Self {
            conv1: conv([FEATURES, 32], 3),
            norm1: BatchNormConfig::new(32).init(device),
            conv2: conv([32, 16], 3),
            norm2: BatchNormConfig::new(16).init(device),
            out: conv([16, 1], 1),
        }
    }

    pub fn forward(&self, features: Tensor<4>) -> Tensor<4> {
        let x = layer("conv1", features, |x| self.conv1.forward(x));
        let x = layer("norm1", x, |x| relu(self.norm1.forward(x)));
        let x = layer("conv2", x, |x| self.conv2.forward(x));
        let x = layer("norm2", x, |x| relu(self.norm2.forward(x)));
        layer("out", x, |x| self.out.forward(x))
    }
}

#[derive(Module, Debug)]
pub struct SplitRegressor {
    pub temporal: Temporal,
    pub spatial: Spatial,
}

impl SplitRegressor {
    pub fn new(device: &Device) -> Self {
        Self { temporal: Temporal::new(device), spatial: Spatial::new(device) }
    }

    /// # Shapes
    ///
    /// - frames: `[batch, width, height, time]`
    /// - output: `[batch, 1, width, height]`
    pub fn forward(&self, frames: Tensor<4>) -> Tensor<4> {
        let [batch, width, height, time] = frames.dims();
        let signals = frames.reshape([batch * width * height, 1, time]);
        let features = layer("temporal", signals, |x| self.temporal.forward(x));
        layer("spatial", as_images(features, [batch, width, height]), |x| self.spatial.forward(x))
    }
}

/// Puts each pixel's features back in its place, as channels.
pub fn as_images(features: Tensor<2>, [batch, width, height]: [usize; 3]) -> Tensor<4> {
    features.reshape([batch, width, height, FEATURES]).permute([0, 3, 1, 2])
}
