//! The element-wise losses from Burn's own ops.

use crate::raw::{DynTensor, reshaped};
use burn::nn::loss::BinaryCrossEntropyLossConfig;
use burn::tensor::{Int, Tensor};

/// On a GPU, Burn's `mean` is wrong for a channels-last tensor with a spatial axis of size 1.
pub(super) fn mean(x: DynTensor) -> Tensor<1> {
    let shape = x.shape();
    if shape.iter().skip(2).any(|size| *size == 1) {
        return reshaped::<1>(x.into_dispatch(), &[shape.num_elements()]).mean();
    }
    x.mean()
}

pub(super) fn binary_cross_entropy(logits: Tensor<1>, labels: Tensor<1, Int>) -> Tensor<1> {
    let loss = BinaryCrossEntropyLossConfig::new().with_logits(true).init(&logits.device());
    loss.forward(logits, labels)
}
