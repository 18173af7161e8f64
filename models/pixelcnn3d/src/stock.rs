//! A PixelCNN on volumes. Three stacks see the planes before a voxel, the rows before it in its
//! plane, and the voxels before it in its row.

use burn::nn::conv::{Conv3d, Conv3dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, PaddingConfig3d};
use burn::prelude::*;
use burn::tensor::ops::{ConvOptions, PadMode};
use burn::tensor::{activation::relu, module::conv3d};
use burn_meter::layer;

pub const CLASSES: usize = 3;

/// Depth, vertical and horizontal, each `[batch, channels, side, side, side]`.
pub type Stacks = [Tensor<5>; 3];

/// The convolutions of the stem or of a block.
#[derive(Module, Debug)]
pub struct Stage {
    pub depth: Conv3d,
    pub vertical: Conv3d,
    pub horizontal: Conv3d,
    pub depth_to_vertical: Conv3d,
    pub depth_to_horizontal: Conv3d,
    pub vertical_to_horizontal: Conv3d,
    pub out: Conv3d,
}

impl Stage {
    /// `own_padding` is each stack's padding along the axis that it looks back on.
    fn new(inputs: usize, channels: usize, own_padding: usize, device: &Device) -> Self {
        let conv = |inputs, kernel, [depth, height, width]: [usize; 3]| {
            let padding = PaddingConfig3d::Explicit(depth, height, width);
            Conv3dConfig::new([inputs, channels], kernel)
                .with_padding(padding)
                .with_bias(false)
                .init(device)
        };
        let pointwise = || conv(channels, [1; 3], [0; 3]);
        Self {
            depth: conv(inputs, [2, 3, 3], [own_padding, 1, 1]),
            vertical: conv(inputs, [1, 2, 3], [0, own_padding, 1]),
            horizontal: conv(inputs, [1, 1, 2], [0, 0, own_padding]),
            depth_to_vertical: pointwise(),
            depth_to_horizontal: pointwise(),
            vertical_to_horizontal: pointwise(),
            out: pointwise(),
        }
    }

    /// The stem's horizontal filter, with the voxel's own tap zeroed.
    pub fn masked_weight(&self) -> Tensor<5> {
        let weight = self.horizontal.weight.val();
        let mask = Tensor::<1>::from_data([1.0, 0.0], (&weight.device(), weight.dtype()));
        weight * mask.unsqueeze()
    }

    pub fn stem(&self, x: Tensor<5>) -> Stacks {
        let side = x.dims()[2];
        // Shifts the volume along an axis, so that a kernel of 2 ends `gap` before its own voxel.
        let behind = |axis: usize, gap: usize| {
            let mut padding = [(0, 0); 5];
            padding[axis].0 = 1 + gap;
            x.clone().pad(padding, PadMode::Constant(0.0)).narrow(axis, 0, side + 1)
        };
        let depth = layer("depth", behind(2, 1), |x| self.depth.forward(x));
        let from_depth = self.for_vertical(&depth);
        let vertical = layer("vertical", behind(3, 1), |x| self.vertical.forward(x)) + from_depth;
        let from_others = self.for_horizontal(&depth, &vertical);
        let masked =
            |x| conv3d(x, self.masked_weight(), None, ConvOptions::new([1; 3], [0; 3], [1; 3], 1));
        let horizontal = layer("horizontal", behind(4, 0), masked) + from_others;
        self.activate([depth, vertical, horizontal])
    }

    pub fn block(&self, [depth, vertical, residual]: Stacks) -> Stacks {
        let side = depth.dims()[2];
        let depth = layer("depth", depth, |x| self.depth.forward(x)).narrow(2, 0, side);
        let vertical = layer("vertical", vertical, |x| self.vertical.forward(x)).narrow(3, 0, side);
        let vertical = vertical + self.for_vertical(&depth);
        let from_others = self.for_horizontal(&depth, &vertical);
        let horizontal = layer("horizontal", residual.clone(), |x| self.horizontal.forward(x));
        let horizontal = horizontal.narrow(4, 0, side) + from_others;
        let [depth, vertical, horizontal] = self.activate([depth, vertical, horizontal]);
        [depth, vertical, horizontal + residual]
    }

    /// What the depth stack adds to the vertical one.
    fn for_vertical(&self, depth: &Tensor<5>) -> Tensor<5> {
        layer("depth_to_vertical", depth.clone(), |x| self.depth_to_vertical.forward(x))
    }

    /// What both add to the horizontal one.
    fn for_horizontal(&self, depth: &Tensor<5>, vertical: &Tensor<5>) -> Tensor<5> {
        let from_depth =
            layer("depth_to_horizontal", depth.clone(), |x| self.depth_to_horizontal.forward(x));
        let from_vertical = layer("vertical_to_horizontal", vertical.clone(), |x| {
            self.vertical_to_horizontal.forward(x)
        });
        from_depth + from_vertical
    }

    fn activate(&self, [depth, vertical, horizontal]: Stacks) -> Stacks {
        let depth = layer("depth_relu", depth, relu);
        let vertical = layer("vertical_relu", vertical, relu);
        let horizontal = layer("horizontal_relu", horizontal, relu);
        [depth, vertical, layer("out", horizontal, |x| self.out.forward(x))]
    }
}

#[derive(Module, Debug)]
pub struct PixelCnn {
    pub stem: Stage,
    pub blocks: Vec<Stage>,
    pub hidden: Conv3d,
    pub norm: BatchNorm,
    pub dropout: Dropout,
    pub logits: Conv3d,
}

impl PixelCnn {
    pub fn new(channels: usize, blocks: usize, dropout: f64, device: &Device) -> Self {
        Self {
            stem: Stage::new(1, channels, 0, device),
            blocks: (0..blocks).map(|_| Stage::new(channels, channels, 1, device)).collect(),
            hidden: Conv3dConfig::new([channels; 2], [1; 3]).init(device),
            norm: BatchNormConfig::new(channels).init(device),
            dropout: DropoutConfig::new(dropout).init(),
            logits: Conv3dConfig::new([channels, CLASSES], [1; 3]).with_bias(false).init(device),
        }
    }

    /// # Shapes
    ///
    /// - volume: `[batch, 1, side, side, side]`
    /// - output: `[batch, CLASSES, side, side, side]`
    pub fn forward(&self, volume: Tensor<5>) -> Tensor<5> {
        let mut stacks = layer("stem", volume, |x| self.stem.stem(x));
        for (index, block) in self.blocks.iter().enumerate() {
            stacks = layer(format_args!("blocks.{index}"), stacks, |stacks| block.block(stacks));
        }
        let [_, _, x] = { stacks };
        let x = layer("hidden", x, |x| self.hidden.forward(x));
        let x = layer("norm", x, |x| self.norm.forward(x));
        let x = layer("relu", x, relu);
        let x = layer("dropout", x, |x| self.dropout.forward(x));
        layer("logits", x, |x| self.logits.forward(x))
    }
}
