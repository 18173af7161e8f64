//! One candidate of the search: convolution blocks, a global mean and a linear layer.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_meter::layer;

pub const CLASSES: usize = 10;
pub const IMAGE: [usize; 3] = [3, 32, 32];
const POOLED_BLOCKS: [usize; 4] = [1, 4, 7, 10];

/// Channels after this many blocks.
fn channels(blocks: usize) -> usize {
    blocks.checked_sub(1).map_or(IMAGE[0], |block| 32 << (block / 3).min(3))
}

#[derive(Module, Debug)]
pub struct Block {
    pub conv: Conv2d,
    pub norm: BatchNorm,
    pub pool: Option<MaxPool2d>,
}

impl Block {
    fn new(index: usize, device: &Device) -> Self {
        let conv = Conv2dConfig::new([channels(index), channels(index + 1)], [3, 3]);
        Self {
            conv: conv.with_padding(PaddingConfig2d::Same).init(device),
            norm: BatchNormConfig::new(channels(index + 1)).init(device),
            pool: POOLED_BLOCKS.contains(&index).then(|| MaxPool2dConfig::new([2, 2]).init()),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let x = layer("conv", x, |x| self.conv.forward(x));
        let x = layer("norm", x, |x| self.norm.forward(x));
        let x = layer("relu", x, relu);
        match &self.pool {
            Some(pool) => layer("pool", x, |x| pool.forward(x)),
            None => x,
        }
    }
}

#[derive(Module, Debug)]
pub struct Candidate {
    pub blocks: Vec<Block>,
    pub out: Linear,
}

impl Candidate {
    pub fn new(blocks: usize, device: &Device) -> Self {
        Self {
            blocks: (0..blocks).map(|index| Block::new(index, device)).collect(),
            out: LinearConfig::new(channels(blocks), CLASSES).init(device),
        }
    }

    /// # Shapes
    ///
    /// - images: `[batch, 3, 32, 32]`
    /// - output: `[batch, CLASSES]`
    pub fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let mut x = images;
        for (index, block) in self.blocks.iter().enumerate() {
            x = layer(format_args!("blocks.{index}"), x, |x| block.forward(x));
        }
        layer("out", x, |x| self.out.forward(x.mean_dims(&[2, 3]).flatten(1, 3)))
    }
}
