//! Dropout that saves no mask of floats.

mod cpu;
mod gpu;
mod portable;

use crate::device::{Implementation, Kernels, select};
use crate::graph;
use crate::raw::{DynTensor, any_rank};
use burn::nn::Dropout;
use burn::tensor::Tensor;

const KERNELS: Kernels = Kernels::cpu_and_gpu("dropout");

/// Applies one mask to a tensor: to the input in the forward pass, and to the gradient in the backward pass.
type ApplyMask = Box<dyn Fn(DynTensor) -> DynTensor + Send>;

/// `layer.forward(x)` with other random numbers: each element becomes 0 with probability `p`, and is
/// otherwise divided by `1 − p`. The backward pass computes the mask again from a seed.
///
/// # Shapes
///
/// Any shape; the output has the same.
///
/// ```
/// use burn::{nn::DropoutConfig, prelude::*};
///
/// let x = Tensor::<1>::ones([10_000], &Device::flex().autodiff());
/// let y = burn_lean::dropout(&DropoutConfig::new(0.25).init(), x);
/// assert!((y.mean().into_scalar::<f32>() - 1.0).abs() < 0.05);
/// ```
pub fn dropout<const D: usize>(layer: &Dropout, x: Tensor<D>) -> Tensor<D> {
    if !layer.training.is_enabled() || !x.is_autodiff() || layer.prob == 0.0 {
        return x;
    }
    Tensor::from_dispatch(of_any_rank(layer.prob, any_rank(x.into_dispatch())).into_dispatch())
}

fn of_any_rank(rate: f64, x: DynTensor) -> DynTensor {
    let (x, source) = graph::split(x);
    let apply = match select(&KERNELS, &x) {
        Implementation::Cpu => cpu::draw_mask(rate, &x),
        Implementation::Gpu => gpu::draw_mask(rate, &x),
        Implementation::Portable(_) => portable::draw_mask(rate, &x),
    };
    graph::attach(vec![source], apply(x), move |gradient| {
        vec![Some(apply(gradient).into_dispatch())]
    })
}
