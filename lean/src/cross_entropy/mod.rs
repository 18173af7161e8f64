//! A cross entropy that computes its gradient with its value.

mod cpu;
mod gpu;
mod head;
mod portable;

use crate::cpu::half;
use crate::device::{CpuKernel, Implementation, Kernels, select};
use crate::graph;
use crate::raw::{Raw, any_rank, exactly, widened};
use burn::tensor::{DType, Int, Tensor};

const KERNELS: Kernels = Kernels::cpu_and_gpu("a cross entropy");

/// The mean over the rows of `−log(softmax(logits)[label])`. It saves one tensor of the logits' size, which
/// overwrites the logits. On the CPU that tensor is in `f32` for f16 and bf16 too.
///
/// # Shapes
///
/// - logits: `[rows, classes]`
/// - labels: `[rows]`
/// - output: `[1]`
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
/// If an axis is empty, or there are not as many labels as rows. On the CPU, also if a label is not a class;
/// a GPU gives a loss of NaN for that.
pub fn cross_entropy(logits: Tensor<2>, labels: Tensor<1, Int>) -> Tensor<1> {
    let dims @ [rows, _] = logits.dims();
    assert!(!dims.contains(&0), "the logits {dims:?} are empty");
    let (implementation, dtype) = (select(&KERNELS, &logits), logits.dtype());
    if implementation == Implementation::Cpu && dtype != DType::F32 {
        return half::cast(cross_entropy(half::widened(logits), labels), dtype);
    }
    let (labels, (logits, source)) = (checked(labels, rows), graph::split(logits));
    if waits_for_scale(&logits) {
        let loss = share_of_loss(logits.clone(), labels.clone(), rows).cast(dtype);
        return graph::attach(vec![source], loss, move |factor| {
            vec![Some(gradient_and_loss(logits, labels, rows, Some(&factor)).0.into_dispatch())]
        });
    }
    let (gradient, loss) = match implementation {
        Implementation::Cpu => on_cpu(logits, labels),
        _ => {
            let (gradient, loss) = gradient_and_loss(logits, labels, rows, None);
            (gradient, loss.cast(dtype))
        }
    };
    graph::attach(vec![source], loss, move |factor| {
        vec![Some(scaled(gradient.into_dispatch(), &factor))]
    })
}

/// Checks the number of labels, and takes them off the autodiff device.
fn checked(labels: Tensor<1, Int>, rows: usize) -> Tensor<1, Int> {
    assert!(labels.dims() == [rows], "there are {} labels for {rows} rows", labels.dims()[0]);
    labels.inner()
}

/// Whether the gradient has to wait for the backward pass. In f16, a probability divided by the number of
/// rows underflows unless the loss is scaled, and only the backward pass knows the scale.
fn waits_for_scale<const D: usize>(x: &Tensor<D>) -> bool {
    x.dtype() == DType::F16
}

/// The gradient of the rows' mean loss, and that loss. The logits are in `f32`.
fn on_cpu(logits: Tensor<2>, labels: Tensor<1, Int>) -> (Tensor<2>, Tensor<1>) {
    let [gradient, loss] =
        exactly(cpu::CrossEntropy.launch([logits.into_dispatch(), labels.into_dispatch()]));
    (Tensor::from_dispatch(gradient), Tensor::from_dispatch(loss))
}

/// [`gradient_and_loss`] on the CPU kernel, with the gradient in `f32` whatever the logits' type.
fn part_on_cpu(
    logits: Tensor<2>,
    labels: Tensor<1, Int>,
    count: usize,
    factor: Option<&Tensor<1>>,
) -> (Tensor<2>, Tensor<1>) {
    let part = logits.dims()[0] as f64 / count as f64;
    let (gradient, loss) = on_cpu(half::widened(logits), labels);
    let factor = factor.map_or_else(|| loss.ones_like(), |factor| widened(factor.clone()));
    (Tensor::from_dispatch(scaled(gradient.into_dispatch(), &(factor * part))), loss * part)
}

/// What these rows add to the mean loss of `count` rows, in full precision.
fn share_of_loss(logits: Tensor<2>, labels: Tensor<1, Int>, count: usize) -> Tensor<1> {
    match select(&KERNELS, &logits) {
        Implementation::Cpu => part_on_cpu(logits, labels, count, None).1,
        Implementation::Gpu => gpu::share_of_loss(logits, labels, count),
        Implementation::Portable(_) => portable::share_of_loss(logits, labels, count),
    }
}

/// These rows' gradient times `factor`, and their [share of the loss](share_of_loss).
fn gradient_and_loss(
    logits: Tensor<2>,
    labels: Tensor<1, Int>,
    count: usize,
    factor: Option<&Tensor<1>>,
) -> (Tensor<2>, Tensor<1>) {
    match select(&KERNELS, &logits) {
        Implementation::Cpu => {
            let dtype = logits.dtype();
            let (gradient, loss) = part_on_cpu(logits, labels, count, factor);
            (half::cast(gradient, dtype), loss)
        }
        Implementation::Gpu => gpu::gradient_and_loss(logits, labels, count, factor),
        Implementation::Portable(_) => portable::gradient_and_loss(logits, labels, count, factor),
    }
}

/// A gradient that was computed with the loss, times the gradient that later reaches the loss.
pub(crate) fn scaled(gradient: Raw, factor: &Tensor<1>) -> Raw {
    let gradient = any_rank(gradient);
    match select(&KERNELS, &gradient) {
        Implementation::Cpu => {
            cpu::Scale.launch_one([gradient, factor.clone()].map(Tensor::into_dispatch))
        }
        _ => portable::scaled(gradient, factor.clone()),
    }
}
