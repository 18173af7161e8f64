//! A candidate that keeps two tensors per block.

use crate::stock::Candidate;
use burn::prelude::*;
use burn_lean::{Fused, conv, global_avg_pool};
use burn_meter::layer;

impl Candidate {
    pub fn forward_lean(&self, images: Tensor<4>) -> Tensor<2> {
        let mut x = images;
        for (index, block) in self.blocks.iter().enumerate() {
            let pool = block.pool.as_ref().map_or([1, 1], |pool| pool.kernel_size);
            let activate = Fused::new().norm(&block.norm).max_pool(pool).relu();
            x = layer(format_args!("blocks.{index}.conv"), x, |x| conv(&block.conv, x));
            x = layer(format_args!("blocks.{index}.norm"), x, |x| activate.forward(x));
        }
        layer("out", x, |x| self.out.forward(global_avg_pool(x)))
    }
}
