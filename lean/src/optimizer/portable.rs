//! An update on any backend: Burn's own ops, on a block of the weight at a time.

use super::rules::{Rule, Step};
use crate::device::default_workspace;
use burn::tensor::{DType, Device, Tensor};

/// Temporaries of a block's size that the portable update makes.
pub(super) const BLOCK_COPIES: usize = 6;

/// A round number, since a GPU slices without copying only at aligned offsets.
pub(super) fn block_len(device: &Device, dtype: DType, len: usize) -> usize {
    let within_workspace = default_workspace(device) / (BLOCK_COPIES * size_of::<f32>());
    // Half precision is updated in `f32`, and those copies must not outweigh Burn's own temporaries.
    let most = if dtype.size() < size_of::<f32>() { (len / 12).max(1 << 14) } else { usize::MAX };
    within_workspace.min(most).next_multiple_of(1 << 10)
}

/// Updates the weight and its moments, in that order in `tensors`, from `offset` on.
pub(super) fn update(
    rule: Rule,
    step: Step,
    mut tensors: Vec<Tensor<1>>,
    offset: usize,
    gradient: Tensor<1>,
) -> Vec<Tensor<1>> {
    let ([len], block) =
        (gradient.dims(), block_len(&gradient.device(), gradient.dtype(), tensors[0].dims()[0]));
    if len <= block && tensors[0].dims() == [len] {
        return rule.formula().portable(step, gradient, tensors);
    }
    let handles = std::iter::repeat_n(gradient, len.div_ceil(block));
    for (start, gradient) in (0..len).step_by(block).zip(handles) {
        let size = block.min(len - start);
        let range = offset + start..offset + start + size;
        // On a backend that slices without copying, a view would keep its base from being written in place.
        let copy = |whole: &Tensor<1>| whole.clone().slice(range.clone()).mul_scalar(1.0);
        let parts = tensors.iter().map(copy).collect();
        let parts = rule.formula().portable(step, gradient.narrow(0, start, size), parts);
        let assign = |(whole, part): (Tensor<1>, _)| whole.slice_assign(range.clone(), part);
        tensors = tensors.into_iter().zip(parts).map(assign).collect();
    }
    tensors
}
