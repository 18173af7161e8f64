//! The activations and their derivatives, from Burn's own ops.

use super::Activation;
use crate::formula;
use crate::raw::{DynTensor, any_rank, widened};
use burn::tensor::{Tensor, activation};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

impl Activation {
    pub(crate) fn with_burns_ops<const D: usize>(self, x: Tensor<D>) -> Tensor<D> {
        let function: fn(DynTensor) -> DynTensor = match self {
            Self::Relu => activation::relu,
            Self::Relu6 => activation::relu6,
            Self::Gelu => activation::gelu,
            Self::GeluTanh => activation::gelu_approximate,
            Self::Silu => activation::silu,
            Self::Sigmoid => activation::sigmoid,
            Self::Tanh => activation::tanh,
            Self::HardSwish => activation::hard_swish,
        };
        Tensor::from_dispatch(function(any_rank(x.into_dispatch())).into_dispatch())
    }
}

pub(super) fn backward(activation: Activation, saved: DynTensor, gradient: DynTensor) -> DynTensor {
    match activation {
        Activation::Relu => gradient.mask_fill(saved.lower_equal_elem(0.0), 0.0),
        Activation::Relu6 => {
            let below = gradient.mask_fill(saved.clone().greater_equal_elem(6.0), 0.0);
            below.mask_fill(saved.lower_equal_elem(0.0), 0.0)
        }
        Activation::Sigmoid => gradient * saved.clone() * (saved.neg() + 1.0),
        Activation::Tanh => gradient * (saved.square().neg() + 1.0),
        // On every backend but flex, Burn differentiates the tanh approximation instead.
        Activation::Gelu => {
            let (dtype, x) = (saved.dtype(), widened(saved));
            let density =
                (x.clone().square() * -0.5).exp() * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            let slope = density * x.clone() + ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5;
            gradient * slope.cast(dtype)
        }
        _ => formula::of_each_value(saved, gradient, |x| activation.with_burns_ops(x)),
    }
}
