//! A cross entropy that computes its gradient with its value.

mod cpu;
mod gpu;
mod head;
mod portable;
mod settings;

pub use settings::CrossEntropy;

use crate::cpu::half;
use crate::device::{CpuKernel, Implementation, Kernels, select};
use crate::graph;
use crate::raw::{Raw, any_rank, exactly};
use burn::tensor::{DType, Int, Tensor};
use settings::Targets;

const KERNELS: Kernels = Kernels::cpu_and_gpu("a cross entropy");

/// The mean of `−log(softmax(logits)[label])` over the rows whose label is not −100. [`CrossEntropy`] has
/// further settings, and can be made from Burn's loss.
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
/// In the same cases as [`CrossEntropy::forward`].
pub fn cross_entropy(logits: Tensor<2>, labels: Tensor<1, Int>) -> Tensor<1> {
    CrossEntropy::new().forward(logits, labels)
}

impl CrossEntropy {
    /// Computes the loss. It saves one tensor of the logits' size, which overwrites the logits. On the CPU that
    /// tensor is in `f32` for f16 and bf16 too.
    ///
    /// # Shapes
    ///
    /// - logits: `[rows, classes]`
    /// - labels: `[rows]`
    /// - output: `[1]`
    ///
    /// # Panics
    ///
    /// If an axis is empty, or there are not as many labels as rows or class weights as classes. On the CPU, also if a
    /// label is neither a class nor ignored; a GPU gives a loss of NaN for that.
    pub fn forward(&self, logits: Tensor<2>, labels: Tensor<1, Int>) -> Tensor<1> {
        let dims = logits.dims();
        assert!(!dims.contains(&0), "the logits {dims:?} are empty");
        if self.needs_autodiff() {
            return portable::tracked(self, logits, labels);
        }
        let (implementation, dtype) = (select(&KERNELS, &logits), logits.dtype());
        if implementation == Implementation::Cpu && dtype != DType::F32 {
            return half::cast(self.forward(half::widened(logits), labels), dtype);
        }
        let (targets, (logits, source)) = (self.targets(labels, dims, dtype), graph::split(logits));
        if waits_for_scale(&logits) {
            let loss = share_of_loss(logits.clone(), targets.clone()).cast(dtype);
            return graph::attach(vec![source], loss, move |factor| {
                vec![Some(gradient_and_loss(logits, targets, Some(&factor)).0.into_dispatch())]
            });
        }
        let (gradient, loss) = gradient_and_loss(logits, targets, None);
        graph::attach(vec![source], loss.cast(dtype), move |factor| {
            vec![Some(scaled(gradient.into_dispatch(), &factor))]
        })
    }
}

/// Whether the gradient has to wait for the backward pass. In f16, a probability divided by the number of
/// rows underflows unless the loss is scaled, and only the backward pass knows the scale.
fn waits_for_scale<const D: usize>(x: &Tensor<D>) -> bool {
    x.dtype() == DType::F16
}

/// [`gradient_and_loss`] on the CPU kernel, with the gradient in `f32` whatever the logits' type.
fn on_cpu(logits: Tensor<2>, targets: Targets) -> [Raw; 2] {
    let (kernel, logits) = (cpu::CrossEntropy(targets.form), half::widened(logits));
    exactly(kernel.launch([logits.into_dispatch()].into_iter().chain(targets.into_inputs())))
}

/// What these rows add to the whole batch's loss, in full precision.
fn share_of_loss(logits: Tensor<2>, targets: Targets) -> Tensor<1> {
    match select(&KERNELS, &logits) {
        Implementation::Cpu => {
            let [_, loss] = on_cpu(logits, targets);
            any_rank(loss)
        }
        Implementation::Gpu => gpu::share_of_loss(logits, targets),
        Implementation::Portable(_) => portable::share_of_loss(logits, targets),
    }
}

/// These rows' gradient times `factor`, and their [share of the loss](share_of_loss).
fn gradient_and_loss(
    logits: Tensor<2>,
    targets: Targets,
    factor: Option<&Tensor<1>>,
) -> (Tensor<2>, Tensor<1>) {
    match select(&KERNELS, &logits) {
        Implementation::Cpu => {
            let dtype = logits.dtype();
            let [gradient, loss] = on_cpu(logits, targets);
            let gradient = factor.into_iter().fold(gradient, scaled);
            (half::cast(Tensor::from_dispatch(gradient), dtype), any_rank(loss))
        }
        Implementation::Gpu => gpu::gradient_and_loss(logits, targets, factor),
        Implementation::Portable(_) => portable::gradient_and_loss(logits, targets, factor),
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
