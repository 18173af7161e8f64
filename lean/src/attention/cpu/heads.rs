//! Reads and writes one head of a CPU tensor, in `f32` or in half precision.

use crate::attention::Sizes;
use crate::cpu::buffer::Unwritten;
use crate::cpu::matrix::Matrix;
use crate::cpu::values::{Slots, Values};
use crate::cpu::view::{any_primitive, with_lines};
use crate::cpu::widening::Operand;
use crate::raw::Raw;
use burn::backend::flex::FlexTensor;
use burn::tensor::DType;
use std::ops::Range;

/// A tensor whose last axis is a stretch of memory, with the strides of batch, heads and tokens.
pub(super) struct Heads {
    tensor: FlexTensor,
    strides: [usize; 3],
    pub dims: [usize; 4],
}

impl Heads {
    pub fn new(raw: Raw, dims: [usize; 4], is_joined: bool) -> Self {
        let tensor = with_lines(any_primitive(raw));
        let own = [0, 1, 2].map(|axis| tensor.layout().strides()[axis] as usize);
        let strides = if is_joined { [own[0], dims[3], own[1]] } else { own };
        let strides = std::array::from_fn(|axis| if dims[axis] == 1 { 0 } else { strides[axis] });
        Self { tensor, strides, dims }
    }

    pub fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    pub fn from(&self, place: [usize; 3]) -> Values<'_> {
        let all = Values::of(&self.tensor);
        all.at((0..3).map(|axis| place[axis] * self.strides[axis]).sum()..all.len())
    }

    /// Half-precision values are widened into `scratch`.
    pub fn matrix<'a>(
        &'a self,
        [sample, head]: [usize; 2],
        tokens: &Range<usize>,
        scratch: &'a mut Unwritten,
    ) -> Matrix<'a> {
        let ([_, _, count, width], step) = (self.dims, self.strides[2]);
        match self.from([sample, head, 0]) {
            Values::Full(values) => Matrix::new(values, [count, width], step).of_rows(tokens),
            values => Operand { values, stored: [count, step], is_transposed: false }
                .block([tokens, &(0..width)], scratch.slots()),
        }
    }
}

impl Sizes {
    /// Writes `rows` from a place on, in a row-major tensor that is numbered as in `by_head`.
    ///
    /// # Safety
    ///
    /// No other thread may touch that head.
    pub(super) unsafe fn write(&self, out: Slots, which: usize, place: [usize; 3], rows: &[f32]) {
        let ([_, heads, tokens, width], [sample, head, token]) = (self.by_head()[which], place);
        let (per_head, step) =
            if self.is_joined { (width, heads * width) } else { (tokens * width, width) };
        let start = sample * heads * tokens * width + head * per_head + token * step;
        let stretch = if step == width { rows.len() } else { width };
        for (start, values) in (start..).step_by(step).zip(rows.chunks(stretch)) {
            unsafe { out.write(start, values) };
        }
    }
}
