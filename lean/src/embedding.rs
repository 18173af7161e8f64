//! An embedding whose gradient is kept as the rows that it has.

use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::{flat::Flat, halves, indices::Indices, tasks, view::in_rows};
use crate::deferral::{self, Factored};
use crate::device::{self, Access, Needs, Output, Storage};
use crate::graph;
use crate::raw::{Raw, any_rank, reshaped};
use crate::shape::pieces;
use burn::nn::Embedding;
use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor};
use std::ops::Range;

/// On the CPU, a block that stays in cache until the optimizer has read it.
const CACHED_BLOCK: usize = 1 << 18;

/// `table.forward(tokens)`. With [`backward`](crate::backward), a gradient that has few of the
/// table's rows never becomes a second table. [`Projection`](crate::Projection) has an example.
///
/// # Panics
///
/// Where Burn's own does.
pub fn embedding(table: &Embedding, tokens: Tensor<2, Int>) -> Tensor<3> {
    let ((weight, source), tokens) = (graph::split(table.weight.val()), tokens.inner());
    let ([count, width], id) = (weight.dims(), source.id());
    let y = burn::tensor::module::embedding(weight, tokens.clone());
    graph::attach(vec![source], y, move |gradient| {
        let len = tokens.shape().num_elements();
        let gradient =
            reshaped(in_rows(any_rank(gradient.into_dispatch())).into_dispatch(), &[len, width]);
        let rows = Rows { tokens: tokens.reshape([len]), gradient, count };
        let due = match id.filter(|_| 2 * len <= count) {
            Some(id) => deferral::offer(id, rows),
            None => Some(rows),
        };
        vec![due.map(|rows| rows.whole())]
    })
}

#[derive(Debug)]
struct Rows {
    tokens: Tensor<1, Int>,
    gradient: Tensor<2>,
    /// Of the table.
    count: usize,
}

impl Rows {
    /// On the CPU it is in `f32`, whatever the gradient's type.
    fn of_block(&self, block: Range<usize>) -> Tensor<2> {
        let (gradient, [_, width]) = (self.gradient.clone(), self.gradient.dims());
        if !device::takes(&gradient) {
            // Tokens outside the block go to a row before it and one after it.
            let margin = usize::from(block.len() < self.count);
            let places = (self.tokens.clone() - (block.start as i64 - margin as i64))
                .clamp(0, (block.len() + margin) as i64);
            let zeros = Tensor::zeros(
                [block.len() + 2 * margin, width],
                (&gradient.device(), gradient.dtype()),
            );
            let sums = device::once_allocated(zeros).select_assign(
                0,
                places,
                gradient,
                IndexingUpdateOp::Add,
            );
            return if margin == 0 { sums } else { sums.narrow(0, margin, block.len()) };
        }
        let dims = [block.len(), width];
        let needs = || Needs {
            access: vec![Access::RowMajor],
            ..Output { dtype: Some(DType::F32), ..Output::new(&dims, Storage::RowMajor) }.into()
        };
        Tensor::from_dispatch(device::launch_one(
            [gradient.into_dispatch()],
            needs,
            |[gradient]| {
                let tokens = Indices::of(self.tokens.clone());
                let (gradient, mut sums) =
                    (Flat::row_major(gradient), Buffer::zeroed(block.len() * width));
                // Each thread has some of the table's rows, and goes through all the tokens.
                let work = gradient.len() / self.count.div_ceil(block.len());
                let share = block.len().div_ceil(tasks::workers(work));
                let shares = block.clone().step_by(share).zip(sums.chunks_mut(share * width));
                tasks::each(work, shares, |(first, sums)| {
                    let own = first..first + sums.len() / width;
                    let (all, mut room) = (gradient.all(), Unwritten::new(width));
                    let rows =
                        tokens.all().map(|token| token as usize).zip(pieces(all.len(), width));
                    for (token, row) in rows.filter(|(token, _)| own.contains(token)) {
                        sums[(token - first) * width..]
                            .iter_mut()
                            .zip(all.at(row).wide(room.slots()))
                            .for_each(|(sum, value)| *sum += value);
                    }
                });
                sums.into_raw(&dims, Storage::RowMajor)
            },
        ))
    }

    fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        // Each block goes through all the tokens, so their number is bounded.
        let most = if device::takes(&self.gradient) { 128 } else { 16 };
        let size = (CACHED_BLOCK / self.gradient.dims()[1].max(1)).max(self.count.div_ceil(most));
        device::rounds(&self.gradient.device(), pieces(self.count, size))
    }
}

impl Factored for Rows {
    fn factors(&self) -> Vec<Raw> {
        vec![self.gradient.clone().into_dispatch()]
    }

    fn whole(&self) -> Raw {
        if !halves::takes(&self.gradient) {
            return self.of_block(0..self.count).into_dispatch();
        }
        let dims @ [_, width] = [self.count, self.gradient.dims()[1]];
        let parts = self.ranges().map(|rows| (vec![rows.clone(), 0..width], self.of_block(rows)));
        halves::assembled(&self.gradient, (&dims, Storage::RowMajor), parts).into_dispatch()
    }

    fn blocks(&self) -> Box<dyn Iterator<Item = Tensor<1>> + '_> {
        let typed = |rows| halves::cast(self.of_block(rows), self.gradient.dtype());
        Box::new(self.ranges().map(move |rows| typed(rows).reshape([-1])))
    }
}
