//! The network computed in the least memory, and in about the most.

use crate::stock::{Block, C3d};
use burn::nn::conv::Conv3d;
use burn::prelude::*;
use burn::tensor::ops::PadMode;
use burn_lean::{Conv, Fused, Recompute, checkpoint};
use burn_meter::layer;

impl C3d {
    /// The first `checkpoints` blocks are recomputed.
    pub fn forward_lean(&self, clips: Tensor<5>, conv: Conv, checkpoints: usize) -> Tensor<2> {
        self.forward_with(clips, |index, block, x| match index < checkpoints {
            true => block.forward_recomputed(conv, x),
            false => block.forward_lean(conv, x),
        })
    }

    pub fn forward_im2col(&self, clips: Tensor<5>) -> Tensor<2> {
        self.forward_with(clips, |_, block, x| block.forward_im2col(x))
    }

    fn forward_with(
        &self,
        mut x: Tensor<5>,
        run: impl Fn(usize, &Block, Tensor<5>) -> Tensor<5>,
    ) -> Tensor<2> {
        for (index, block) in self.blocks.iter().enumerate() {
            x = layer(format_args!("blocks.{index}"), x, |x| run(index, block, x));
        }
        self.classify(x)
    }
}

impl Block {
    fn forward_lean(&self, conv: Conv, x: Tensor<5>) -> Tensor<5> {
        let x = layer("conv", x, |x| conv.forward(&self.conv, x));
        let activate = Fused::new().norm(&self.norm).max_pool(self.pool.unwrap_or([1; 3])).relu();
        layer("norm", x, |x| activate.forward(x))
    }

    fn forward_recomputed(&self, conv: Conv, x: Tensor<5>) -> Tensor<5> {
        Recompute::new()
            .only_lean_dropout()
            .checkpoint(self, x, move |block, x| block.forward_lean(conv, x))
            .expect("nothing is captured")
    }

    /// The checkpoint makes the unfolded matrix scratch, as a library's workspace is, and not
    /// something kept from the forward to the backward pass.
    fn forward_im2col(&self, x: Tensor<5>) -> Tensor<5> {
        self.activate(layer("conv", x, |x| {
            checkpoint(&self.conv, x, unfolded).expect("nothing is captured")
        }))
    }
}

/// A 3×3×3 convolution with padding 1, through its whole unfolded matrix.
fn unfolded(conv: &Conv3d, x: Tensor<5>) -> Tensor<5> {
    let ([batch, inputs, depth, height, width], outputs) = (x.dims(), conv.weight.dims()[0]);
    let padded = x.pad([(1, 1); 3], PadMode::Constant(0.0));
    let shifted = |tap: usize| {
        padded.clone().narrow(2, tap / 9, depth).narrow(3, tap / 3 % 3, height).narrow(
            4,
            tap % 3,
            width,
        )
    };
    let matrix = Tensor::stack::<6>((0..27).map(shifted).collect(), 2).reshape([
        batch,
        27 * inputs,
        depth * height * width,
    ]);
    let product = conv.weight.val().reshape([1, outputs, 27 * inputs]).matmul(matrix);
    let bias = conv.bias.iter().map(|bias| bias.val().reshape([1, outputs, 1]));
    bias.fold(product, Tensor::add).reshape([batch, outputs, depth, height, width])
}
