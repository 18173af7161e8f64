//! An embedding whose gradient is stored as the rows that were looked up.

mod cpu;
mod gpu;
mod portable;

use crate::cpu::{half, view::in_rows};
use crate::deferral::{self, Factored};
use crate::device::{self, CpuKernel, GpuKernel, Implementation, Kernels, Storage, select};
use crate::graph;
use crate::linear::Projection;
use crate::raw::{Raw, any_rank, reshaped};
use crate::shape::pieces;
use crate::weight::{self, Adapter, Converted, Matrix, is_quantized};
use burn::nn::Embedding;
use burn::tensor::{DType, Int, Tensor};
use std::ops::Range;

const KERNELS: Kernels = Kernels::cpu_and_gpu("an embedding's gradient");

/// Elements of a block that stays in a CPU's cache until the optimizer has read it.
const CACHED_BLOCK: usize = 1 << 18;
/// Elements of a block that is worth its launches.
const GPU_BLOCK: usize = 1 << 20;

/// `table.forward(tokens)`, which is `weight[tokens]`. With [`backward`](crate::backward), a gradient that
/// touches few of the table's rows never takes the table's size. [`Projection`](crate::Projection) has an example.
/// A quantized table is dequantized only where it is read, and a LoRA adapter is applied as its two factors.
///
/// # Shapes
///
/// - tokens: `[batch, length]`
/// - output: `[batch, length, width]`
///
/// # Panics
///
/// On the CPU, if a token is not a row of the table.
pub fn embedding(table: &Embedding, tokens: Tensor<2, Int>) -> Tensor<3> {
    let Matrix { base, adapter } = Matrix::of(&table.weight);
    let Some(Adapter { down, up, scale }) = adapter else {
        let usual = base.device().settings().float_dtype.into();
        let dtype = if is_quantized(&base) { usual } else { base.dtype() };
        return look_up(base, tokens, dtype);
    };
    let dtype = down.dtype();
    let narrow = look_up(down, tokens.clone(), dtype) * scale;
    look_up(base, tokens, dtype) + Projection::by(up, false).forward(narrow)
}

/// Only a frozen table may be stored in another type than `dtype`.
fn look_up(table: Tensor<2>, tokens: Tensor<2, Int>, dtype: DType) -> Tensor<3> {
    let ((weight, source), tokens) = (graph::split(table), tokens.inner());
    let ([count, width], [batch, length], id) = (weight.dims(), tokens.dims(), source.id());
    let y = match weight.dtype() == dtype {
        true => burn::tensor::module::embedding(weight, tokens.clone()),
        false => Converted::new(weight, dtype)
            .rows(weight::Rows::Listed(tokens.clone().reshape([batch * length])))
            .reshape([batch, length, width]),
    };
    graph::attach(vec![source], y, move |gradient| {
        let len = tokens.shape().num_elements();
        let gradient =
            reshaped(in_rows(any_rank(gradient.into_dispatch())).into_dispatch(), &[len, width]);
        let implementation = select(&KERNELS, &gradient);
        let rows = Rows { tokens: tokens.reshape([len]), gradient, count, implementation };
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
    /// The number of rows in the table.
    count: usize,
    implementation: Implementation,
}

impl Rows {
    /// The gradient of these rows of the table. The CPU kernel gives it in `f32`, whatever the table's type.
    fn of_block(&self, block: Range<usize>) -> Tensor<2> {
        let (gradient, tokens) = (self.gradient.clone(), self.tokens.clone());
        match self.implementation {
            Implementation::Cpu => Tensor::from_dispatch(
                cpu::SumRows { block, table_rows: self.count }
                    .launch_one([gradient.into_dispatch(), tokens.into_dispatch()]),
            ),
            Implementation::Gpu => Tensor::from_dispatch(
                gpu::SumRows { first: block.start, count: block.len() }
                    .launch_one([gradient.into_dispatch(), tokens.into_dispatch()]),
            ),
            Implementation::Portable(_) => portable::sum_rows(gradient, tokens, block, self.count),
        }
    }

    fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        // Each block goes through all the tokens, so the number of blocks is bounded.
        let (most, least) = match self.implementation {
            Implementation::Cpu => (128, CACHED_BLOCK),
            _ => (8, GPU_BLOCK),
        };
        let size = (least / self.gradient.dims()[1].max(1)).max(self.count.div_ceil(most));
        device::rounds(&self.gradient.device(), pieces(self.count, size))
    }
}

impl Factored for Rows {
    fn factors(&self) -> Vec<Raw> {
        vec![self.gradient.clone().into_dispatch()]
    }

    fn whole(&self) -> Raw {
        if !half::is_on_cpu(&self.gradient) {
            return self.of_block(0..self.count).into_dispatch();
        }
        let dims @ [_, width] = [self.count, self.gradient.dims()[1]];
        let parts = self.ranges().map(|rows| (vec![rows.clone(), 0..width], self.of_block(rows)));
        half::assembled(&self.gradient, (&dims, Storage::RowMajor), parts).into_dispatch()
    }

    fn blocks(&self) -> Box<dyn Iterator<Item = Tensor<1>> + '_> {
        let typed = |rows| half::cast(self.of_block(rows), self.gradient.dtype());
        Box::new(self.ranges().map(move |rows| typed(rows).reshape([-1])))
    }
}
