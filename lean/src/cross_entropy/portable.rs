//! The cross entropy from Burn's own ops. Each function handles some of the `count` rows of a mean.

use crate::raw::{DynTensor, Raw, reshaped, widened};
use burn::tensor::{IndexingUpdateOp, Int, Tensor, activation::log_softmax};

pub(super) fn share_of_loss(logits: Tensor<2>, labels: Tensor<1, Int>, count: usize) -> Tensor<1> {
    log_softmax(widened(logits), 1).gather(1, labels.unsqueeze_dim(1)).sum() / -(count as f64)
}

pub(super) fn gradient_and_loss(
    logits: Tensor<2>,
    labels: Tensor<1, Int>,
    count: usize,
    factor: Option<&Tensor<1>>,
) -> (Tensor<2>, Tensor<1>) {
    let (dtype, labels) = (logits.dtype(), labels.unsqueeze_dim::<2>(1));
    let logarithms = log_softmax(widened(logits), 1);
    let of_labels = logarithms.clone().gather(1, labels.clone());
    let gradient =
        logarithms.exp().scatter(1, labels, of_labels.full_like(-1.0), IndexingUpdateOp::Add);
    let gradient = match factor {
        Some(factor) => gradient * (widened(factor.clone()) / count as f64).unsqueeze(),
        None => gradient / count as f64,
    };
    (gradient.cast(dtype), of_labels.sum() / -(count as f64))
}

pub(super) fn scaled(gradient: DynTensor, factor: Tensor<1>) -> Raw {
    let factor = reshaped::<1>(factor.into_dispatch(), &vec![1; gradient.shape().len()]);
    (gradient * factor).into_dispatch()
}
