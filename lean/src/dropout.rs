//! Dropout that keeps no mask of floats.

use crate::cpu::flat::{Flat, PIECE, rewriting};
use crate::cpu::math::Mask;
use crate::cpu::vector::vectorized;
use crate::cpu::view::channels_last;
use crate::device::{self, Access};
use crate::graph;
use crate::raw::any_rank;
use burn::nn::Dropout;
use burn::tensor::{Distribution, Tensor};

/// `layer.forward(x)` with other random numbers. It keeps a seed on the CPU, and elsewhere a flag for each value.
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

fn of_any_rank(rate: f64, x: Tensor<1>) -> Tensor<1> {
    let (x, source) = graph::split(x);
    let apply: Box<dyn Fn(Tensor<1>) -> Tensor<1> + Send> = if device::takes(&x) {
        let mask = Mask { seed: device::draw_seed(&x.device()), rate };
        Box::new(move |values| masked(mask, values))
    } else {
        let is_dropped = x.random_like(Distribution::Bernoulli(rate)).greater_elem(0.5);
        Box::new(move |values| values.mask_fill(is_dropped.clone(), 0.0) / (1.0 - rate))
    };
    graph::attach(vec![source], apply(x), move |gradient| {
        vec![Some(apply(gradient).into_dispatch())]
    })
}

vectorized! {
    fn apply_mask<'a, S>(_simd, mask: Mask, stretch: usize, values: &'a mut [f32]) {
        mask.apply(stretch, values);
    }
}

/// The mask follows the order of storage, so both passes must have the same: that of a convolution's output for images.
fn masked(mask: Mask, values: Tensor<1>) -> Tensor<1> {
    let (shape, dtype) = (values.shape(), values.dtype());
    let (values, access, flat): (_, _, fn(_) -> Flat) = match shape.len() {
        4 | 5 => (channels_last(values), Access::Packed, Flat::packed),
        _ => (values, Access::RowMajor, Flat::row_major),
    };
    any_rank(device::launch_one(
        [values.into_dispatch()],
        || rewriting(0, &shape, &[access], dtype),
        |[values]| {
            flat(values).rewrite(PIECE, |start, values| apply_mask(mask, start / PIECE, values))
        },
    ))
}
