//! Each stage is recomputed in the backward pass, and pads one side only, so that nothing is cropped.

use crate::stock::{PixelCnn, Stacks, Stage};
use burn::prelude::*;
use burn::tensor::ops::ConvOptions;
use burn_lean::{Conv, Fused, Recompute, Tensors, conv};
use burn_meter::layer;

/// A stage keeps six tensors the size of a stack. While those fit in a megabyte, running it twice
/// costs a quarter more time and saves next to nothing.
pub const LEAST_RECOMPUTED_STACK: usize = (1 << 20) / 6 / size_of::<f32>();

impl PixelCnn {
    pub fn forward_lean(&self, volume: Tensor<5>) -> Tensor<5> {
        let is_large =
            volume.shape().num_elements() * self.norm.gamma.dims()[0] >= LEAST_RECOMPUTED_STACK;
        let (first, others) = self.blocks.split_at(self.blocks.len().min(1));
        // The stem's input is one channel, so the first checkpoint keeps next to nothing.
        let front = |(stem, first): &(Stage, Vec<Stage>), x| {
            first.iter().fold(stem.stem_lean(x), |stacks, block| block.block_lean(stacks))
        };
        let mut stacks = layer("stem", volume, |x| {
            recomputed_if(is_large, &(self.stem.clone(), first.to_vec()), x, front)
        });
        for (index, block) in (1..).zip(others) {
            stacks = layer(format_args!("blocks.{index}"), stacks, |stacks| {
                recomputed_if(is_large, block, stacks, Stage::block_lean)
            });
        }
        let [_, _, x] = { stacks };
        let x = layer("hidden", x, |x| conv(&self.hidden, x));
        let x = layer("norm", x, |x| Fused::new().norm(&self.norm).relu().forward(x));
        let x = layer("dropout", x, |x| self.dropout.forward(x));
        layer("logits", x, |x| conv(&self.logits, x))
    }
}

fn recomputed_if<M: Module + 'static, I: Tensors>(
    is_large: bool,
    module: &M,
    input: I,
    forward: fn(&M, I) -> Stacks,
) -> Stacks {
    match is_large {
        true => Recompute::new()
            .only_lean_dropout()
            .checkpoint(module, input, forward)
            .expect("a stage uses only its own weights"),
        false => forward(module, input),
    }
}

impl Stage {
    fn stem_lean(&self, x: Tensor<5>) -> Stacks {
        let side = x.dims()[2];
        let shifted = |axis: usize| {
            // Under autodiff, `pad` fills its whole result on the host, even on a GPU.
            let mut border = x.dims();
            border[axis] = 1;
            let zeros = Tensor::zeros(border, (&x.device(), x.dtype()));
            Tensor::cat(vec![zeros, x.clone()], axis).narrow(axis, 0, side)
        };
        self.stacks([shifted(2), shifted(3), x.clone()], self.masked_weight())
    }

    fn block_lean(&self, stacks: Stacks) -> Stacks {
        let residual = stacks[2].clone();
        let [depth, vertical, horizontal] = self.stacks(stacks, self.horizontal.weight.val());
        [depth, vertical, add(horizontal, residual)]
    }

    fn stacks(
        &self,
        [depth, vertical, horizontal]: Stacks,
        horizontal_weight: Tensor<5>,
    ) -> Stacks {
        let causal = |x, weight, padding| {
            Conv::new().apply(
                x,
                weight,
                None,
                ConvOptions::new_with_padding([1; 3], padding, [1; 3], 1),
            )
        };
        let relu = |x| Fused::new().relu().forward(x);
        let depth = causal(depth, self.depth.weight.val(), [(1, 0), (1, 1), (1, 1)]);
        let vertical = causal(vertical, self.vertical.weight.val(), [(0, 0), (1, 0), (1, 1)]);
        let vertical = add(vertical, conv(&self.depth_to_vertical, depth.clone()));
        let horizontal = causal(horizontal, horizontal_weight, [(0, 0), (0, 0), (1, 0)]);
        let horizontal = add(horizontal, conv(&self.depth_to_horizontal, depth.clone()));
        let horizontal = add(horizontal, conv(&self.vertical_to_horizontal, vertical.clone()));
        [relu(depth), relu(vertical), conv(&self.out, relu(horizontal))]
    }
}

/// The backend adds in place only along the axis that is last in memory.
fn add(a: Tensor<5>, b: Tensor<5>) -> Tensor<5> {
    (a.movedim(1, 4) + b.movedim(1, 4)).movedim(4, 1)
}
