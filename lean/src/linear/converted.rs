//! A matmul with a frozen matrix that is quantized or has another type, which is converted a block at a time.

use super::{Operand, matmul_of_one_type, matmul_onto};
use crate::device;
use crate::weight::{Converted, Rows};
use burn::tensor::Tensor;

pub(super) fn matmul(
    x: Tensor<2>,
    (weight, is_transposed): Operand,
    bias: Option<Tensor<1>>,
) -> Tensor<2> {
    let ([rows, _], [stored_rows, width], dtype) = (x.dims(), weight.dims(), x.dtype());
    let (weight, mut y) = (Converted::new(weight, dtype), None);
    for range in weight.blocks(rows * if is_transposed { stored_rows } else { width }) {
        let block = weight.rows(Rows::Between(range.clone()));
        y = Some(if is_transposed {
            // Each block of the matrix gives some columns of the result.
            let bias = bias.clone().map(|bias| bias.slice(range.clone()));
            let columns = matmul_of_one_type((x.clone(), false), (block, true), bias);
            let empty = || Tensor::empty([rows, stored_rows], (&x.device(), dtype));
            match y {
                None if range.len() == stored_rows => columns,
                y => y
                    .unwrap_or_else(|| device::once_allocated(empty()))
                    .slice_assign([0..rows, range], columns),
            }
        } else {
            // Each block of the matrix gives some terms of every sum.
            let terms = x.clone().slice_dim(1, range);
            match y {
                Some(sums) => matmul_onto(sums, terms, block),
                None => matmul_of_one_type((terms, false), (block, false), bias.clone()),
            }
        });
    }
    y.expect("the matrix has a row")
}
