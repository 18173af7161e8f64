//! For many weights and few patches. The transformed weights are four times the weights, so they are
//! made a block at a time in a core's own cache, and never stored.

use super::{CELLS, Patches, Weights, planes};
use crate::conv::cpu::tiles::{Tiling, dense_strides};
use crate::cpu::buffer::Buffer;
use crate::cpu::matmul::{Matmul, Onto, PANEL};
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::padded;
use crate::cpu::view::View;
use crate::shape::{offsets, pieces};

/// Outputs of one task.
const WIDTH: usize = PANEL / 2;
/// Patches that meet each block of weights.
const PATCHES: usize = 72;

pub(super) struct Stream {
    workers: usize,
    pub tiling: Tiling,
    /// Input channels in a block.
    block: usize,
    /// Of a block's transformed inputs.
    per_block: usize,
    /// Of one patch, a block's weights, and a task's products.
    lens: [usize; 3],
}

impl Stream {
    /// `None` where storing the transformed weights is the better.
    pub fn new(patches: &Patches, workspace: usize) -> Option<Self> {
        let weights = patches.kernel_depth * patches.inputs * patches.dims[1];
        if weights < 1 << 16 || patches.count() > 6 * PATCHES {
            return None;
        }
        let block = if patches.kernel_depth == 1 { 2 * WIDTH } else { WIDTH };
        let with = |tiling: Tiling| Self {
            workers: patches.workers(),
            tiling,
            block,
            per_block: planes(patches.reach(tiling.extent).iter().product::<usize>() * block),
            lens: [
                CELLS * block,
                planes(patches.kernel_depth * block * WIDTH),
                planes(tiling.cells() * WIDTH),
            ],
        };
        let fits = |own: &Self| own.scratch(patches) <= workspace;
        let tiling = Tiling::new(patches.grid(), PATCHES, |extent| {
            fits(&with(Tiling::new(extent, usize::MAX, |_| true)))
        });
        Some(with(tiling)).filter(fits)
    }

    pub fn scratch(&self, patches: &Patches) -> usize {
        self.workers * self.lens.iter().sum::<usize>()
            + patches.inputs.div_ceil(self.block) * self.per_block
    }

    /// Writes all of `target`.
    pub fn run(&self, patches: &Patches, source: &View, weights: &Weights, target: Shared) {
        let blocks = pieces(patches.inputs, self.block);
        let mut factors = Buffer::scratch(blocks.clone().count() * self.per_block);
        let mut scratch =
            Vec::from_iter((0..self.workers).map(|_| (self.lens.map(Buffer::scratch), Vec::new())));
        let out_rows = Vec::from_iter((0..self.tiling.cells()).map(|patch| patch * WIDTH));
        for tile in (0..self.tiling.count()).map(|index| self.tiling.tile(index)) {
            let tasks = blocks.clone().zip(factors.chunks_mut(self.per_block));
            tasks::with_scratch(&mut scratch, tasks, |([patch, ..], _), (from, factors)| {
                patches.input(source, &tile, from, patch, factors)
            });
            let panels = pieces(patches.dims[1], WIDTH);
            tasks::with_scratch(
                &mut scratch,
                panels,
                |([patch, packed, products], left_rows), to| {
                    let [per_factor, per_weight, per_product] =
                        [self.per_block, packed.len(), products.len()].map(|len| len / CELLS);
                    for (from, factors) in blocks.clone().zip(factors.chunks(self.per_block)) {
                        let inputs = padded(from.len());
                        let own = from.start..from.start + inputs;
                        // SAFETY: the borrow is exclusive.
                        unsafe {
                            weights.transform(
                                own,
                                &to,
                                (Shared::new(packed), 0),
                                [per_weight, inputs * WIDTH, WIDTH],
                            )
                        };
                        offsets(
                            left_rows,
                            tile.extent,
                            dense_strides(patches.reach(tile.extent), inputs),
                        );
                        for cell in 0..CELLS {
                            let product = Matmul {
                                left: &factors[cell * per_factor..],
                                left_rows,
                                segments: &[0],
                                len: patches.kernel_depth * inputs,
                                left_step: 1,
                                right: &packed[cell * per_weight..],
                                right_step: WIDTH,
                                columns: padded(to.len()),
                                onto: if from.start == 0 { Onto::Zero } else { Onto::Output },
                                out_rows: &out_rows[..left_rows.len()],
                            };
                            product.write(&mut products[cell * per_product..]);
                        }
                    }
                    // SAFETY: each task has its own channels.
                    unsafe {
                        patches.output(&tile, &to, (products, WIDTH), weights.bias, patch, target)
                    };
                },
            );
        }
    }
}
