//! C3D with batch norm: eight 3×3×3 convolutions in five stages, then two linear layers.

use burn::nn::conv::{Conv3d, Conv3dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig3d};
use burn::{prelude::*, tensor::activation::relu};
use burn_meter::layer;
use burn_repro_model::max_pool3d;

pub const CLASSES: usize = 10;

#[derive(Module, Debug)]
pub struct Block {
    pub conv: Conv3d,
    pub norm: BatchNorm,
    /// The kernel and the stride of the max-pool that ends a stage.
    pub pool: Option<[usize; 3]>,
}

impl Block {
    fn new(channels: [usize; 2], pool: Option<[usize; 3]>, device: &Device) -> Self {
        let conv =
            Conv3dConfig::new(channels, [3; 3]).with_padding(PaddingConfig3d::Same).init(device);
        Self { conv, norm: BatchNormConfig::new(channels[1]).init(device), pool }
    }

    pub fn forward(&self, x: Tensor<5>) -> Tensor<5> {
        self.activate(layer("conv", x, |x| self.conv.forward(x)))
    }

    pub fn activate(&self, x: Tensor<5>) -> Tensor<5> {
        let mut x = layer("norm", x, |x| self.norm.forward(x));
        if let Some(kernel) = self.pool {
            x = layer("pool", x, |x| max_pool3d(x, kernel, kernel, [0; 3]));
        }
        layer("relu", x, relu)
    }
}

#[derive(Module, Debug)]
pub struct C3d {
    pub blocks: Vec<Block>,
    hidden: Linear,
    norm: BatchNorm,
    out: Linear,
}

impl C3d {
    /// `width` is the number of channels inside stage 5.
    pub fn new([batch, frames, side]: [usize; 3], width: usize, device: &Device) -> Self {
        let halve = Some([2, 2, 2]);
        // All that is left: (2, 7, 7) for the posted 16 frames of 112×112.
        let rest = Some([frames / 8, side / 16, side / 16]);
        let blocks = [
            ([3, 64], Some([1, 2, 2])),
            ([64, 128], halve),
            ([128, 256], None),
            ([256, 256], halve),
            ([256, 256], None),
            ([256, 256], halve),
            ([256, width], None),
            ([width, 512], rest),
        ];
        let mut norm = BatchNormConfig::new(128).init(device);
        // The statistics of a single sample would zero every gradient above this layer.
        norm.training = norm.training.with_value(batch > 1);
        Self {
            blocks: blocks
                .into_iter()
                .map(|(channels, pool)| Block::new(channels, pool, device))
                .collect(),
            hidden: LinearConfig::new(512, 128).init(device),
            norm,
            out: LinearConfig::new(128, CLASSES).init(device),
        }
    }

    /// # Shapes
    ///
    /// - clips: `[batch, 3, frames, side, side]`
    /// - output: `[batch, CLASSES]`
    pub fn forward(&self, clips: Tensor<5>) -> Tensor<2> {
        let mut x = clips;
        for (index, block) in self.blocks.iter().enumerate() {
            x = layer(format_args!("blocks.{index}"), x, |x| block.forward(x));
        }
        self.classify(x)
    }

    pub fn classify(&self, features: Tensor<5>) -> Tensor<2> {
        let x = layer("hidden", features.flatten::<2>(1, 4), |x| self.hidden.forward(x));
        let x = layer("norm", x, |x| relu(self.norm.forward(x)));
        layer("out", x, |x| self.out.forward(x))
    }
}
