//! Attention on the micro-kernel. A task has one head of keys, and takes its queries in blocks whose
//! whole rows of scores stay in cache. So the backward pass needs nothing that the forward pass found.

mod heads;

use super::{Backward, Sizes};
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::math::{Mask, dot, exponentiate};
use crate::cpu::matmul::Onto;
use crate::cpu::matrix::{Matrix, Packed, packed_len};
use crate::cpu::tasks;
use crate::cpu::values::UninitOutput;
use crate::cpu::vector::{LANES, padded, vectorized};
use crate::device::{self, Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{DynTensor, Raw};
use crate::shape::pieces;
use burn::backend::TensorMetadata;
use burn::tensor::{DType, Tensor};
use heads::Heads;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Scores in a block, unless that would leave it too few queries.
const CACHED: usize = 96 << 10;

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

impl Block {
    fn start(&self) -> [usize; 3] {
        [self.sample, self.head, self.rows.start]
    }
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
    fn lens(&self, is_backward: bool) -> [usize; 9] {
        let (seen, rows, [of_keys, of_values]) = (self.tokens[1], self.rows_at_once(), self.widths);
        let (scores, turned_keys) = (rows * self.step(), packed_len([of_keys, seen]));
        if !is_backward {
            let values = packed_len([seen, of_values]);
            return [scores, turned_keys, values, rows * of_values, 0, 0, 0, 0, 0];
        }
        let block = packed_len([rows, of_keys.max(of_values)]);
        let [turned_values, keys] = [[of_values, seen], [seen, of_keys]].map(packed_len);
        let found = [rows * of_keys, seen * of_keys, seen * of_values];
        [scores, turned_keys, turned_values, keys, scores, block, found[0], found[1], found[2]]
    }

    /// The same for widened half-precision values: a head's keys or values, a block's queries, and their gradient.
    fn wide_lens(&self, dtype: DType) -> [usize; 3] {
        let (rows, [of_keys, of_values]) = (self.rows_at_once(), self.widths);
        let lens = [self.tokens[1] * of_keys.max(of_values), rows * of_keys, rows * of_values];
        if dtype == DType::F32 { [0; 3] } else { lens }
    }

    fn needs(&self, dtype: DType, outputs: Range<usize>, inputs: usize) -> Needs {
        let floats: usize =
            self.lens(outputs.start == 0).into_iter().chain(self.wide_lens(dtype)).sum();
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
}

vectorized! {
    /// Turns a block's products into its weights.
    fn softmax<'a, S>(simd, pass: &'a Pass, block: &'a Block, scores: &'a mut [f32]) {
        let (scale, mut workspace) = (pass.sizes.scale as f32, [MaybeUninit::uninit(); 256]);
        for (query, row) in block.rows.clone().zip(scores.chunks_mut(pass.sizes.step())) {
            let (row, later) = row[..block.seen].split_at_mut(if pass.sizes.is_causal { query + 1 } else { block.seen });
            later.fill(0.0);
            for score in row.iter_mut() {
                *score *= scale;
            }
            for term in &pass.terms {
                let values = term.from([block.sample, block.head, query]);
                if term.dims[3] == 1 {
                    let value = values.at(0..1).wide(&mut workspace)[0];
                    row.iter_mut().for_each(|score| *score += value);
                    continue;
                }
                for own in pieces(row.len(), workspace.len()) {
                    for (score, value) in row[own.start..].iter_mut().zip(values.at(own).wide(&mut workspace)) {
                        *score += value;
                    }
                }
            }
            let (earlier, row) = row.split_at_mut(pass.sizes.window.map_or(0, |keys| (query + 1).saturating_sub(keys)));
            earlier.fill(0.0);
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
        let pass = Self { sizes, inputs: inputs.collect(), terms, mask };
        let is_alike = |input: &Heads| input.dtype() == pass.dtype();
        assert!(pass.inputs.iter().all(is_alike), "tensors of one op must share a type");
        pass
    }

    fn dtype(&self) -> DType {
        self.inputs[0].dtype()
    }

    /// For a tensor that is numbered as in `by_head`.
    fn workspace(&self, which: usize) -> UninitOutput {
        let len = self.sizes.by_head()[which].into_iter().try_fold(1usize, usize::checked_mul);
        UninitOutput::new(len.expect("capacity overflow"), self.dtype())
    }

    /// Runs `task` for each sample and each head of keys.
    fn each_head(&self, task: impl Fn(&mut [Buffer; 9], &mut [Unwritten; 3], [usize; 2]) + Sync) {
        let (sizes, shared) = (&self.sizes, self.sizes.heads[1]);
        let buffers = |_| {
            let wide = sizes.wide_lens(self.dtype()).map(Unwritten::new);
            (sizes.lens(self.inputs.len() > 3).map(Buffer::scratch), wide)
        };
        let mut scratch = Vec::from_iter((0..sizes.workers()).map(buffers));
        tasks::with_scratch(&mut scratch, 0..sizes.batch * shared, |(buffers, wide), at| {
            task(buffers, wide, [at / shared, at % shared])
        });
    }

    fn blocks(&self, [sample, shared]: [usize; 2]) -> impl Iterator<Item = Block> {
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

    fn of_block<'a>(
        &'a self,
        which: usize,
        block: &Block,
        workspace: &'a mut Unwritten,
    ) -> Matrix<'a> {
        self.inputs[which].matrix([block.sample, block.head], &block.rows, workspace)
    }

    fn of_head<'a>(
        &'a self,
        which: usize,
        own: [usize; 2],
        workspace: &'a mut Unwritten,
    ) -> Matrix<'a> {
        self.inputs[which].matrix(own, &(0..self.sizes.tokens[1]), workspace)
    }

    fn weigh(&self, block: &Block, queries: Matrix, turned_keys: &Packed, scores: &mut [f32]) {
        turned_keys.write(queries, block.seen, Onto::Zero, scores, self.sizes.step());
        softmax(self, block, scores);
    }

    fn scores<'a>(&self, block: &Block, values: &'a [f32]) -> Matrix<'a> {
        Matrix::new(values, [block.rows.len(), block.seen], self.sizes.step())
    }

    fn forward(&self) -> Raw {
        let (sizes, width, mut y) = (&self.sizes, self.sizes.widths[1], self.workspace(3));
        let out = y.slots();
        self.each_head(|[scores, turned_keys, values, sums, ..], [wide, queries, _], own| {
            let turned_keys = self.of_head(1, own, wide).transposed().packed(turned_keys);
            let values = self.of_head(2, own, wide).packed(values);
            for block in self.blocks(own) {
                self.weigh(&block, self.of_block(0, &block, queries), &turned_keys, scores);
                drop_out(self, &block, scores);
                let sums = &mut sums[..block.rows.len() * width];
                values.write(self.scores(&block, scores), width, Onto::Zero, sums, width);
                // SAFETY: each task has its own heads.
                unsafe { sizes.write(out, 3, block.start(), sums) };
            }
        });
        // SAFETY: the blocks cover it.
        unsafe { y.into_raw(&sizes.dims()[3], Storage::RowMajor) }
    }

    fn backward(&self) -> Vec<Raw> {
        let (sizes, [key_width, value_width]) = (&self.sizes, self.sizes.widths);
        let mut found = [0, 1, 2].map(|which| self.workspace(which));
        let out = found.each_mut().map(UninitOutput::slots);
        self.each_head(|buffers, [wide, queries, gradient], own @ [sample, shared]| {
            let [weights, turned_keys, turned_values, keys, of_scores, workspace, of_inputs @ ..] =
                buffers;
            let [of_queries, of_keys, of_values] = of_inputs;
            let own_keys = self.of_head(1, own, wide);
            let (turned_keys, keys) =
                (own_keys.transposed().packed(turned_keys), own_keys.packed(keys));
            let turned_values = self.of_head(2, own, wide).transposed().packed(turned_values);
            of_keys.fill(0.0);
            of_values.fill(0.0);
            for block in self.blocks(own) {
                let (queries, gradient) =
                    (self.of_block(0, &block, queries), self.of_block(3, &block, gradient));
                self.weigh(&block, queries, &turned_keys, weights);
                turned_values.write(gradient, block.seen, Onto::Zero, of_scores, sizes.step());
                drop_out(self, &block, of_scores);
                through_softmax(sizes, &block, weights, of_scores);
                drop_out(self, &block, weights);
                let [weights, of_scores] =
                    [&*weights, &*of_scores].map(|values| self.scores(&block, values));
                for (factor, scores, sums, width) in [
                    (gradient, weights, &mut *of_values, value_width),
                    (queries, of_scores, &mut *of_keys, key_width),
                ] {
                    factor.packed(workspace).write(
                        scores.transposed(),
                        width,
                        Onto::Output,
                        sums,
                        width,
                    );
                }
                let of_queries = &mut of_queries[..block.rows.len() * key_width];
                keys.write(of_scores, key_width, Onto::Zero, of_queries, key_width);
                // SAFETY: each task has its own heads.
                unsafe { sizes.write(out[0], 0, block.start(), of_queries) };
            }
            for (which, sums) in [(1, of_keys), (2, of_values)] {
                // SAFETY: each task has its own heads.
                unsafe { sizes.write(out[which], which, [sample, shared, 0], sums) };
            }
        });
        // SAFETY: the tasks cover all three.
        let written = |(workspace, dims): (UninitOutput, Vec<_>)| unsafe {
            workspace.into_raw(&dims, Storage::RowMajor)
        };
        found.into_iter().zip(sizes.dims()).map(written).collect()
    }
}

/// Takes the queries, the keys and the values, then in the backward pass the output's gradient, and
/// then what is added to the scores.
#[derive(Clone, Copy)]
struct Kernel {
    sizes: Sizes,
    mask: Option<Mask>,
    is_backward: bool,
}

impl CpuKernel for Kernel {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let outputs = if self.is_backward { 0..3 } else { 3..4 };
        self.sizes.needs(inputs[0].dtype(), outputs, inputs.len())
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        match self.is_backward {
            false => vec![Pass::new(self.sizes, self.mask, inputs, 3).forward()],
            true => Pass::new(self.sizes, self.mask, inputs, 4).backward(),
        }
    }
}

pub(super) fn forward(
    sizes: Sizes,
    inputs: Vec<DynTensor>,
    terms: Vec<Tensor<4>>,
) -> (Raw, Backward) {
    let mask = (sizes.dropout > 0.0)
        .then(|| Mask { seed: device::draw_seed(&inputs[0].device()), rate: sizes.dropout });
    let inputs = inputs.into_iter().map(Tensor::into_dispatch);
    let mut saved = Vec::from_iter(inputs.chain(terms.into_iter().map(Tensor::into_dispatch)));
    let kernel = Kernel { sizes, mask, is_backward: false };
    let y = kernel.launch_one(saved.clone());
    let backward = move |gradient: DynTensor| {
        saved.insert(3, gradient.into_dispatch());
        Kernel { is_backward: true, ..kernel }.launch(saved)
    };
    (y, Box::new(backward))
}
