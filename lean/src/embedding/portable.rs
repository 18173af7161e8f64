//! An embedding's gradient from Burn's own ops.

use crate::device;
use burn::tensor::{IndexingUpdateOp, Int, Tensor};
use std::ops::Range;

/// For each row of the table in `block`, the sum of the gradients of the tokens that looked it up.
pub(super) fn sum_rows(
    gradient: Tensor<2>,
    tokens: Tensor<1, Int>,
    block: Range<usize>,
    table_rows: usize,
) -> Tensor<2> {
    // Tokens outside the block go to an extra row before it or after it.
    let margin = usize::from(block.len() < table_rows);
    let places =
        (tokens - (block.start as i64 - margin as i64)).clamp(0, (block.len() + margin) as i64);
    let dims = [block.len() + 2 * margin, gradient.dims()[1]];
    let zeros = device::once_allocated(Tensor::zeros(dims, (&gradient.device(), gradient.dtype())));
    let sums = zeros.select_assign(0, places, gradient, IndexingUpdateOp::Add);
    if margin == 0 { sums } else { sums.narrow(0, margin, block.len()) }
}
