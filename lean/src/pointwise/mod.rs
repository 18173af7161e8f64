//! Losses that are a mean over all values, and compute their gradient with their value.

mod cpu;

use crate::cpu::halves;
use crate::device::{self, takes};
use crate::graph;
use crate::linear::scaled;
use crate::raw::{any_rank, reshaped};
use burn::nn::loss::BinaryCrossEntropyLossConfig;
use burn::tensor::{Int, Tensor};
use cpu::Loss;

/// The mean squared error. On the CPU it keeps one tensor, which takes the place of `output`.
///
/// ```
/// use burn::prelude::*;
///
/// let [output, target] = [[1.0, 2.0], [1.0, 4.0]].map(|values| Tensor::<1>::from_floats(values, &Device::flex()));
/// assert_eq!(burn_lean::mse(output, target).into_scalar::<f32>(), 2.0);
/// ```
///
/// # Panics
///
/// If the shapes differ.
pub fn mse<const D: usize>(output: Tensor<D>, target: Tensor<D>) -> Tensor<1> {
    assert!(
        output.dims() == target.dims(),
        "the output {:?} does not fit the target {:?}",
        output.dims(),
        target.dims()
    );
    let [output, target] = [output, target].map(|tensor| any_rank(tensor.into_dispatch()));
    if !takes(&output) || target.is_tracked() {
        return burns_mean((output - target).square());
    }
    tuned(output, Loss::Squared(device::inner(target)))
}

/// The mean binary cross entropy of logits, for labels of 0 and 1. On the CPU it keeps one tensor,
/// which takes the place of `logits`.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::flex();
/// let loss = burn_lean::binary_cross_entropy(Tensor::zeros([2], &device), Tensor::from_ints([0, 1], &device));
/// assert!((loss.into_scalar::<f32>() - 2f32.ln()).abs() < 1e-6);
/// ```
///
/// # Panics
///
/// If the shapes differ, or a label is neither 0 nor 1.
pub fn binary_cross_entropy(logits: Tensor<1>, labels: Tensor<1, Int>) -> Tensor<1> {
    assert!(
        logits.dims() == labels.dims(),
        "there are {} labels for {} logits",
        labels.dims()[0],
        logits.dims()[0]
    );
    if !takes(&logits) {
        return BinaryCrossEntropyLossConfig::new()
            .with_logits(true)
            .init(&logits.device())
            .forward(logits, labels);
    }
    tuned(logits, Loss::Logistic(labels.inner()))
}

/// `x.mean()`, whose gradient is stored as `x` is. For burn-repro's own loop.
#[doc(hidden)]
pub fn mean(x: Tensor<1>) -> Tensor<1> {
    if takes(&x) && x.is_tracked() { tuned(x, Loss::Mean) } else { burns_mean(x) }
}

/// On a GPU, Burn's `mean` is wrong for a channels-last tensor with a spatial axis of size 1.
fn burns_mean(x: Tensor<1>) -> Tensor<1> {
    let shape = x.shape();
    if shape.iter().skip(2).any(|size| *size == 1) {
        reshaped::<1>(x.into_dispatch(), &[shape.num_elements()])
    } else {
        x
    }
    .mean()
}

fn tuned(x: Tensor<1>, loss: Loss) -> Tensor<1> {
    let ((x, source), headroom) = (graph::split(x), loss.headroom());
    let [gradient, value] = loss.of(x);
    graph::attach(vec![source], any_rank(value), move |factor| {
        vec![Some(match halves::takes(&factor) {
            true => {
                let len = any_rank(gradient.clone()).shape().num_elements();
                scaled(gradient, &(halves::widened(factor) * (f64::from(headroom) / len as f64)))
            }
            false => scaled(gradient, &factor),
        })]
    })
}
