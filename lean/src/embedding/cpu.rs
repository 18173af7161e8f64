//! The CPU kernel of an embedding's gradient.

use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::{flat::Flat, indices::Indices, tasks};
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use crate::shape::pieces;
use burn::backend::TensorMetadata;
use burn::tensor::DType;
use std::ops::Range;

/// Takes the output's gradient and the tokens. For each row of the table in `block`, it sums the
/// gradients of the tokens that looked that row up.
pub(super) struct SumRows {
    pub block: Range<usize>,
    pub table_rows: usize,
}

impl CpuKernel for SumRows {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let dims = [self.block.len(), inputs[0].shape()[1]];
        let sums = Output { dtype: Some(DType::F32), ..Output::new(&dims, Storage::RowMajor) };
        Needs { access: vec![Access::RowMajor], ..sums.into() }
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let ([gradient, tokens], block) = (exactly(inputs), self.block);
        let (width, tokens) = (gradient.shape()[1], Indices::of(tokens));
        let (gradient, mut sums) = (Flat::row_major(gradient), Buffer::zeroed(block.len() * width));
        // Each thread has some of the table's rows, and goes through all the tokens.
        let work = gradient.len() / self.table_rows.div_ceil(block.len());
        let share = block.len().div_ceil(tasks::workers(work));
        let shares = block.clone().step_by(share).zip(sums.chunks_mut(share * width));
        tasks::each(work, shares, |(first, sums)| {
            let table_rows = first..first + sums.len() / width;
            let (all, mut widened) = (gradient.all(), Unwritten::new(width));
            let rows = tokens.all().map(|token| token as usize).zip(pieces(all.len(), width));
            for (token, row) in rows.filter(|(token, _)| table_rows.contains(token)) {
                sums[(token - first) * width..]
                    .iter_mut()
                    .zip(all.at(row).wide(widened.slots()))
                    .for_each(|(sum, value)| *sum += value);
            }
        });
        vec![sums.into_raw(&[block.len(), width], Storage::RowMajor)]
    }
}
