//! A cross entropy that computes its gradient with its value.

use super::cpu;
use crate::cpu::halves;
use crate::raw::{Raw, any_rank, reshaped, widened};
use crate::{device, graph};
use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor, activation::log_softmax};

/// The mean cross entropy of rows of logits. It keeps one tensor of their size, which on the CPU takes their place.
/// There it is in `f32` for f16 and bf16 too.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::flex();
/// let loss = burn_lean::cross_entropy(Tensor::zeros([2, 4], &device), Tensor::from_ints([0, 3], &device));
/// assert!((loss.into_scalar::<f32>() - 4f32.ln()).abs() < 1e-6);
/// ```
///
/// # Panics
///
/// If an axis is empty, or there are not as many labels as rows. On the CPU, also if a label is not a class.
pub fn cross_entropy(logits: Tensor<2>, labels: Tensor<1, Int>) -> Tensor<1> {
    let dims @ [rows, _] = logits.dims();
    assert!(!dims.contains(&0), "the logits {dims:?} are empty");
    if halves::takes(&logits) {
        let dtype = logits.dtype();
        return halves::cast(cross_entropy(halves::widened(logits), labels), dtype);
    }
    let (labels, (logits, source)) = (checked(labels, rows), graph::split(logits));
    if waits_for_scale(&logits) {
        let loss = share_of_loss(logits.clone(), labels.clone(), rows).cast(logits.dtype());
        return graph::attach(vec![source], loss, move |factor| {
            vec![Some(share(logits, labels, rows, Some(&factor)).0.into_dispatch())]
        });
    }
    let (gradient, loss) = if device::takes(&logits) {
        let mut found = cpu::cross_entropy(logits, labels);
        (found.remove(0), any_rank(found.remove(0)))
    } else {
        let dtype = logits.dtype();
        let (gradient, loss) = share(logits, labels, rows, None);
        (gradient.into_dispatch(), loss.cast(dtype))
    };
    graph::attach(vec![source], loss, move |factor| vec![Some(scaled(gradient, &factor))])
}

/// Off the autodiff device.
pub(super) fn checked(labels: Tensor<1, Int>, rows: usize) -> Tensor<1, Int> {
    assert!(labels.dims() == [rows], "there are {} labels for {rows} rows", labels.dims()[0]);
    labels.inner()
}

/// A probability over the count of rows underflows in f16 unless the loss is scaled, and only the
/// backward pass knows by what.
pub(super) fn waits_for_scale<const D: usize>(x: &Tensor<D>) -> bool {
    x.dtype() == DType::F16
}

/// What these rows add to the mean loss of `count` rows, in full precision.
pub(super) fn share_of_loss(logits: Tensor<2>, labels: Tensor<1, Int>, count: usize) -> Tensor<1> {
    if halves::takes(&logits) {
        return in_f32(logits, labels, count, None).1;
    }
    log_softmax(widened(logits), 1).gather(1, labels.unsqueeze_dim(1)).sum() / -(count as f64)
}

/// [`share`] on the CPU's kernel, with the gradient still in `f32`.
fn in_f32(
    logits: Tensor<2>,
    labels: Tensor<1, Int>,
    count: usize,
    factor: Option<&Tensor<1>>,
) -> (Tensor<2>, Tensor<1>) {
    let part = logits.dims()[0] as f64 / count as f64;
    let mut found = cpu::cross_entropy(halves::widened(logits), labels);
    let (gradient, loss) = (found.remove(0), any_rank(found.remove(0)));
    let factor = factor.map_or_else(|| loss.ones_like(), |factor| widened(factor.clone()));
    (Tensor::from_dispatch(scaled(gradient, &(factor * part))), loss * part)
}

/// The rows' gradient times `factor`, and their [share of the loss](share_of_loss).
pub(super) fn share(
    logits: Tensor<2>,
    labels: Tensor<1, Int>,
    count: usize,
    factor: Option<&Tensor<1>>,
) -> (Tensor<2>, Tensor<1>) {
    let dtype = logits.dtype();
    if halves::takes(&logits) {
        let (gradient, loss) = in_f32(logits, labels, count, factor);
        return (halves::cast(gradient, dtype), loss);
    }
    let labels = labels.unsqueeze_dim::<2>(1);
    let logarithms = log_softmax(widened(logits), 1);
    let own = logarithms.clone().gather(1, labels.clone());
    let gradient = logarithms.exp().scatter(1, labels, own.full_like(-1.0), IndexingUpdateOp::Add);
    let gradient = match factor {
        Some(factor) => gradient * (widened(factor.clone()) / count as f64).unsqueeze(),
        None => gradient / count as f64,
    };
    (gradient.cast(dtype), own.sum() / -(count as f64))
}

/// A gradient of the loss itself, times the gradient that reaches the loss.
pub(crate) fn scaled(gradient: Raw, factor: &Tensor<1>) -> Raw {
    let gradient = any_rank(gradient);
    if device::takes(&gradient) {
        return cpu::scaled(gradient, factor.clone());
    }
    let factor = reshaped::<1>(factor.clone().into_dispatch(), &vec![1; gradient.shape().len()]);
    (gradient * factor).into_dispatch()
}
