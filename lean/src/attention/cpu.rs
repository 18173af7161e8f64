//! Attention on the micro-kernel. A task has one head of keys, and takes its queries in blocks whose
//! whole rows of scores stay in cache. So the backward pass needs nothing that the forward pass found.

use super::{Backward, Sizes};
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::math::{Mask, dot, exponentiate};
use crate::cpu::matrix::{Matrix, Packed, Target, packed_len};
use crate::cpu::product::Onto;
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::{LANES, padded, vectorized};
use crate::cpu::view::View;
use crate::device::{self, Access, Needs, Output, Storage};
use crate::raw::{Raw, any_rank};
use crate::shape::pieces;
use burn::tensor::Tensor;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Scores in a block, unless that would leave it too few queries.
const CACHED: usize = 96 << 10;

/// A tensor whose last axis is a stretch of memory, with the strides of batch, heads and tokens.
struct Heads {
    view: View,
    strides: [usize; 3],
    dims: [usize; 4],
}

impl Heads {
    fn new(raw: Raw, dims: [usize; 4], is_joined: bool) -> Self {
        let view = View::of_lines(any_rank(raw));
        let [batch, second, _, third, _] = view.strides;
        let strides = if is_joined { [batch, dims[3], second] } else { [batch, second, third] };
        Self {
            view,
            strides: std::array::from_fn(|axis| if dims[axis] == 1 { 0 } else { strides[axis] }),
            dims,
        }
    }

    fn from(&self, place: [usize; 3]) -> &[f32] {
        &self.view.values()[(0..3).map(|axis| place[axis] * self.strides[axis]).sum()..]
    }

    fn matrix(&self, sample: usize, head: usize) -> Matrix<'_> {
        Matrix::new(self.from([sample, head, 0]), [self.dims[2], self.dims[3]], self.strides[2])
    }
}

/// The queries, the keys, the values, and in the backward pass the output's gradient.
struct Pass {
    sizes: Sizes,
    inputs: Vec<Heads>,
    terms: Vec<Heads>,
    mask: Option<Mask>,
}

/// Some queries of one head, and the keys that they may see.
struct Block {
    sample: usize,
    head: usize,
    rows: Range<usize>,
    seen: usize,
}

impl Sizes {
    /// An odd number of cache lines, so that a column's values fall into different sets.
    fn step(&self) -> usize {
        padded(self.tokens[1]) | LANES
    }

    fn rows_at_once(&self) -> usize {
        let most = (CACHED / self.step() / 6 * 6).clamp(48, if self.is_causal { 48 } else { 96 });
        most.min(self.tokens[0])
    }

    fn workers(&self) -> usize {
        let scores = self.batch * self.heads[0] * self.tokens[0] * self.tokens[1];
        tasks::workers(scores.saturating_mul(4 + self.widths[0]) / LANES)
            .min(self.batch * self.heads[1])
    }

    /// The floats of a worker's buffers, in the order in which the passes name them.
    fn lens(&self, is_backward: bool) -> [usize; 8] {
        let (seen, rows, [of_keys, of_values]) = (self.tokens[1], self.rows_at_once(), self.widths);
        let (scores, turned_keys) = (rows * self.step(), packed_len([of_keys, seen]));
        if !is_backward {
            return [scores, turned_keys, packed_len([seen, of_values]), 0, 0, 0, 0, 0];
        }
        let block = packed_len([rows, of_keys.max(of_values)]);
        let [turned_values, keys] = [[of_values, seen], [seen, of_keys]].map(packed_len);
        [scores, turned_keys, turned_values, keys, scores, block, seen * of_keys, seen * of_values]
    }

    fn needs(&self, outputs: Range<usize>, inputs: usize) -> Needs {
        let floats: usize = self.lens(outputs.start == 0).iter().sum();
        Needs {
            access: vec![Access::Lines; inputs],
            scratch: (self.workers() * floats * size_of::<f32>()) as u64,
            outputs: self.dims()[outputs]
                .iter()
                .map(|dims| Output::new(dims, Storage::RowMajor))
                .collect(),
            ..Default::default()
        }
    }

    /// One head of a row-major tensor, which is numbered as in `by_head`.
    fn target<'a>(
        &self,
        values: Shared<'a>,
        which: usize,
        sample: usize,
        head: usize,
    ) -> Target<'a> {
        let [_, heads, tokens, width] = self.by_head()[which];
        let (per_head, step) =
            if self.is_joined { (width, heads * width) } else { (tokens * width, width) };
        Target { values, start: sample * heads * tokens * width + head * per_head, step }
    }

    fn room(&self, which: usize) -> Unwritten {
        Unwritten::new(
            self.by_head()[which]
                .into_iter()
                .try_fold(1usize, usize::checked_mul)
                .expect("capacity overflow"),
        )
    }
}

vectorized! {
    /// Turns a block's products into its weights.
    fn softmax<'a, S>(simd, pass: &'a Pass, block: &'a Block, scores: &'a mut [f32]) {
        let scale = pass.sizes.scale as f32;
        for (query, row) in block.rows.clone().zip(scores.chunks_mut(pass.sizes.step())) {
            let (row, later) = row[..block.seen].split_at_mut(if pass.sizes.is_causal { query + 1 } else { block.seen });
            later.fill(0.0);
            for score in row.iter_mut() {
                *score *= scale;
            }
            for term in &pass.terms {
                let values = term.from([block.sample, block.head, query]);
                if term.dims[3] == 1 {
                    row.iter_mut().for_each(|score| *score += values[0]);
                    continue;
                }
                for (score, value) in row.iter_mut().zip(values) {
                    *score += value;
                }
            }
            let inverse = exponentiate(simd, row).1.clamp(f32::MIN_POSITIVE, f32::INFINITY).recip();
            for weight in row {
                *weight *= inverse;
            }
        }
    }
}

vectorized! {
    fn drop_out<'a, S>(_simd, pass: &'a Pass, block: &'a Block, values: &'a mut [f32]) {
        let (Some(mask), sizes) = (pass.mask, &pass.sizes) else { return };
        let first = (block.sample * sizes.heads[0] + block.head) * sizes.tokens[0];
        for (query, row) in block.rows.clone().zip(values.chunks_mut(sizes.step())) {
            mask.apply(first + query, &mut row[..block.seen]);
        }
    }
}

vectorized! {
    /// Turns the gradient of a block's weights into that of its products.
    fn through_softmax<'a, S>(simd, sizes: &'a Sizes, block: &'a Block, weights: &'a [f32], gradient: &'a mut [f32]) {
        let (rows, scale) = (gradient.chunks_mut(sizes.step()).zip(weights.chunks(sizes.step())), sizes.scale as f32);
        for (gradient, weights) in rows.take(block.rows.len()) {
            let mean = dot(simd, &weights[..block.seen], gradient);
            for (gradient, weight) in gradient[..block.seen].iter_mut().zip(weights) {
                *gradient = (*gradient - mean) * weight * scale;
            }
        }
    }
}

impl Pass {
    fn new(sizes: Sizes, mask: Option<Mask>, mut inputs: Vec<Raw>, count: usize) -> Self {
        let term = |raw: Raw| {
            let dims = Tensor::<4>::from_dispatch(raw.clone()).dims();
            Heads::new(raw, dims, false)
        };
        let terms = inputs.drain(count..).map(term).collect();
        let inputs = inputs
            .into_iter()
            .zip(sizes.by_head())
            .map(|(raw, dims)| Heads::new(raw, dims, sizes.is_joined));
        Self { sizes, inputs: inputs.collect(), terms, mask }
    }

    /// Runs `task` for each sample and each head of keys.
    fn each_head(&self, task: impl Fn(&mut [Buffer; 8], usize, usize) + Sync) {
        let (sizes, shared) = (&self.sizes, self.sizes.heads[1]);
        let buffers = |_| sizes.lens(self.inputs.len() > 3).map(Buffer::scratch);
        let mut scratch = Vec::from_iter((0..sizes.workers()).map(buffers));
        tasks::with_scratch(&mut scratch, 0..sizes.batch * shared, |scratch, at| {
            task(scratch, at / shared, at % shared)
        });
    }

    fn blocks(&self, sample: usize, shared: usize) -> impl Iterator<Item = Block> {
        let Sizes { heads, tokens, is_causal, .. } = self.sizes;
        let (group, at_once) = (heads[0] / heads[1], self.sizes.rows_at_once());
        (shared * group..(shared + 1) * group).flat_map(move |head| {
            pieces(tokens[0], at_once).map(move |rows| Block {
                sample,
                head,
                seen: if is_causal { rows.end } else { tokens[1] },
                rows,
            })
        })
    }

    fn of_block(&self, which: usize, block: &Block) -> Matrix<'_> {
        self.inputs[which].matrix(block.sample, block.head).of_rows(&block.rows)
    }

    fn weigh(&self, block: &Block, turned_keys: &Packed, scores: &mut [f32]) {
        turned_keys.write(
            self.of_block(0, block),
            block.seen,
            Onto::Zero,
            scores,
            self.sizes.step(),
        );
        softmax(self, block, scores);
    }

    fn scores<'a>(&self, block: &Block, values: &'a [f32]) -> Matrix<'a> {
        Matrix::new(values, [block.rows.len(), block.seen], self.sizes.step())
    }

    fn forward(&self) -> Raw {
        let (sizes, mut y) = (&self.sizes, self.sizes.room(3));
        let out = y.shared();
        self.each_head(|[scores, turned_keys, values, ..], sample, shared| {
            let turned_keys =
                self.inputs[1].matrix(sample, shared).transposed().packed(turned_keys);
            let values = self.inputs[2].matrix(sample, shared).packed(values);
            for block in self.blocks(sample, shared) {
                self.weigh(&block, &turned_keys, scores);
                drop_out(self, &block, scores);
                let target = sizes.target(out, 3, sample, block.head).at(block.rows.start, 0);
                // SAFETY: each task has its own heads.
                unsafe {
                    values.multiply(
                        self.scores(&block, scores),
                        &mut [],
                        sizes.widths[1],
                        Onto::Zero,
                        target,
                    )
                };
            }
        });
        // SAFETY: the blocks cover it.
        unsafe { y.written() }.into_raw(&sizes.dims()[3], Storage::RowMajor)
    }

    fn backward(&self) -> Vec<Raw> {
        let (sizes, [key_width, value_width]) = (&self.sizes, self.sizes.widths);
        let mut found = [0, 1, 2].map(|which| sizes.room(which));
        let out = found.each_mut().map(Unwritten::shared);
        self.each_head(
            |[weights, turned_keys, turned_values, keys, of_scores, room, of_keys, of_values],
             sample,
             shared| {
                let [own_keys, own_values] =
                    [1, 2].map(|which| self.inputs[which].matrix(sample, shared));
                let (turned_keys, keys) =
                    (own_keys.transposed().packed(turned_keys), own_keys.packed(keys));
                let turned_values = own_values.transposed().packed(turned_values);
                of_keys.fill(0.0);
                of_values.fill(0.0);
                for block in self.blocks(sample, shared) {
                    let gradient = self.of_block(3, &block);
                    self.weigh(&block, &turned_keys, weights);
                    turned_values.write(gradient, block.seen, Onto::Zero, of_scores, sizes.step());
                    drop_out(self, &block, of_scores);
                    through_softmax(sizes, &block, weights, of_scores);
                    drop_out(self, &block, weights);
                    let [weights, of_scores] =
                        [&*weights, &*of_scores].map(|values| self.scores(&block, values));
                    gradient.packed(room).write(
                        weights.transposed(),
                        value_width,
                        Onto::Output,
                        of_values,
                        value_width,
                    );
                    self.of_block(0, &block).packed(room).write(
                        of_scores.transposed(),
                        key_width,
                        Onto::Output,
                        of_keys,
                        key_width,
                    );
                    let target =
                        sizes.target(out[0], 0, sample, block.head).at(block.rows.start, 0);
                    // SAFETY: each task has its own heads.
                    unsafe { keys.multiply(of_scores, &mut [], key_width, Onto::Zero, target) };
                }
                for (which, sums, width) in
                    [(1, &*of_keys, key_width), (2, &*of_values, value_width)]
                {
                    let target = sizes.target(out[which], which, sample, shared);
                    for (token, row) in sums.chunks(width).enumerate() {
                        // SAFETY: each task has its own heads.
                        let slots: &mut [MaybeUninit<f32>] =
                            unsafe { target.values.part(target.at(token, 0).start, width) };
                        slots.write_copy_of_slice(row);
                    }
                }
            },
        );
        // SAFETY: the tasks cover all three.
        found
            .into_iter()
            .zip(sizes.dims())
            .map(|(room, dims)| unsafe { room.written() }.into_raw(&dims, Storage::RowMajor))
            .collect()
    }
}

pub(super) fn forward(
    sizes: Sizes,
    inputs: Vec<Tensor<1>>,
    terms: Vec<Tensor<4>>,
) -> (Raw, Backward) {
    let mask = (sizes.dropout > 0.0)
        .then(|| Mask { seed: device::draw_seed(&inputs[0].device()), rate: sizes.dropout });
    let inputs = inputs.into_iter().map(Tensor::into_dispatch);
    let mut all = Vec::from_iter(inputs.chain(terms.into_iter().map(Tensor::into_dispatch)));
    let count = all.len();
    let kernel = |inputs| vec![Pass::new(sizes, mask, inputs, 3).forward()];
    let y = device::launch_many(all.clone(), || sizes.needs(3..4, count), kernel).remove(0);
    let backward = move |gradient: Tensor<1>| {
        all.insert(3, gradient.into_dispatch());
        device::launch_many(
            all,
            || sizes.needs(0..3, count + 1),
            |inputs| Pass::new(sizes, mask, inputs, 4).backward(),
        )
    };
    (y, Box::new(backward))
}
