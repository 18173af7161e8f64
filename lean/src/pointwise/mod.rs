//! Losses that are a mean over all values, and compute their gradient with their value.

mod cpu;
mod gpu;
mod portable;

use crate::cpu::half;
use crate::cross_entropy::scaled;
use crate::device::{self, Call, CpuKernel, Implementation, Kernels, select};
use crate::graph;
use crate::raw::{DynTensor, Raw, any_rank, exactly};
use burn::tensor::{Int, Tensor};
use cpu::Loss;

const KERNELS: Kernels = Kernels::cpu_and_gpu("an element-wise loss");
const MEAN_KERNELS: Kernels = Kernels::cpu_only("a mean");

/// The mean squared error, `mean((output − target)²)`. It saves one tensor, and the gradient takes the place of `output`.
///
/// ```
/// use burn::prelude::*;
///
/// let [output, target] = [[1.0, 2.0], [1.0, 4.0]].map(|values| Tensor::<1>::from_floats(values, &Device::flex()));
/// assert_eq!(burn_lean::mse(output, target).into_scalar::<f32>(), 2.0);
/// ```
///
/// # Shapes
///
/// Both have the same shape, and the loss is `[1]`.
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
    match select(&KERNELS, Call::from(&output).unless(target.is_tracked(), "a target that trains"))
    {
        Implementation::Cpu => {
            on_cpu(Loss::Squared, output, Some(device::inner(target).into_dispatch()))
        }
        Implementation::Gpu => gpu::loss(false, output, device::inner(target).into_dispatch()),
        Implementation::Portable(_) => portable::mean((output - target).square()),
    }
}

/// The binary cross entropy of logits, `mean(softplus(logits) − labels · logits)`, for labels of 0 and 1.
/// It saves one tensor, and the gradient takes the place of `logits`.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::flex();
/// let loss = burn_lean::binary_cross_entropy(Tensor::zeros([2], &device), Tensor::from_ints([0, 1], &device));
/// assert!((loss.into_scalar::<f32>() - 2f32.ln()).abs() < 1e-6);
/// ```
///
/// # Shapes
///
/// Both are `[count]`, and the loss is `[1]`.
///
/// # Panics
///
/// If the shapes differ, or on the CPU if a label is neither 0 nor 1. A GPU gives a loss of NaN for that.
pub fn binary_cross_entropy(logits: Tensor<1>, labels: Tensor<1, Int>) -> Tensor<1> {
    assert!(
        logits.dims() == labels.dims(),
        "there are {} labels for {} logits",
        labels.dims()[0],
        logits.dims()[0]
    );
    match select(&KERNELS, &logits) {
        Implementation::Cpu => on_cpu(Loss::Logistic, logits, Some(labels.inner().into_dispatch())),
        Implementation::Gpu => gpu::loss(true, logits, labels.inner().into_dispatch()),
        Implementation::Portable(_) => portable::binary_cross_entropy(logits, labels),
    }
}

/// `x.mean()`, whose gradient is stored in the same order as `x`.
pub fn mean<const D: usize>(x: Tensor<D>) -> Tensor<1> {
    let x = crate::raw::any_rank(x.into_dispatch());
    match select(&MEAN_KERNELS, Call::from(&x).unless(!x.is_tracked(), "a mean with no gradient")) {
        Implementation::Cpu => on_cpu(Loss::Mean, x, None),
        _ => portable::mean(x),
    }
}

fn on_cpu(loss: Loss, x: DynTensor, targets: Option<Raw>) -> Tensor<1> {
    let (x, source) = graph::split(x);
    let [gradient, value] = exactly(loss.launch([x.into_dispatch()].into_iter().chain(targets)));
    graph::attach(vec![source], any_rank(value), move |factor| {
        vec![Some(match half::is_on_cpu(&factor) {
            true => {
                let len = any_rank(gradient.clone()).shape().num_elements();
                scaled(
                    gradient,
                    &(half::widened(factor) * (f64::from(loss.headroom()) / len as f64)),
                )
            }
            false => scaled(gradient, &factor),
        })]
    })
}
