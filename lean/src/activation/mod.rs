//! Functions of each value, which keep one tensor.

mod cpu;

pub(crate) use cpu::apply;

use crate::raw::{Raw, any_rank, widened};
use crate::{device, formula, graph};
use burn::tensor::{Tensor, activation};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// A function of each value that keeps one tensor for the backward pass, where Burn's keep up to four.
///
/// ```
/// use burn::{prelude::*, tensor::activation::silu};
///
/// let x = Tensor::<1>::from_floats([-1.0, 0.5, 2.0], &Device::flex());
/// assert!(burn_lean::Activation::Silu.forward(x.clone()).all_close(silu(x), None, Some(1e-6)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// Burn's `relu`.
    Relu,
    /// Burn's `relu6`.
    Relu6,
    /// Burn's `gelu`.
    Gelu,
    /// Burn's `gelu_approximate`.
    GeluTanh,
    /// Burn's `silu`.
    Silu,
    /// Burn's `sigmoid`.
    Sigmoid,
    /// Burn's `tanh`.
    Tanh,
    /// Burn's `hard_swish`.
    HardSwish,
}

impl Activation {
    /// Applies it.
    pub fn forward<const D: usize>(self, x: Tensor<D>) -> Tensor<D> {
        Tensor::from_dispatch(self.of_any_rank(any_rank(x.into_dispatch())).into_dispatch())
    }

    /// Whether what it keeps is its output, which the next layer probably keeps anyway, and not its input.
    pub fn keeps_output(self) -> bool {
        matches!(self, Self::Relu | Self::Relu6 | Self::Sigmoid | Self::Tanh)
    }

    fn of_any_rank(self, x: Tensor<1>) -> Tensor<1> {
        let (x, source) = graph::split(x);
        let input = (source.is_tracked() && !self.keeps_output()).then(|| x.clone());
        let y = if device::takes(&x) { cpu::forward(self, x) } else { self.stock(x) };
        let kept = input.unwrap_or_else(|| y.clone());
        graph::attach(vec![source], y, move |gradient| vec![Some(self.backward(kept, gradient))])
    }

    pub(crate) fn stock<const D: usize>(self, x: Tensor<D>) -> Tensor<D> {
        let function: fn(Tensor<1>) -> Tensor<1> = match self {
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

    pub(crate) fn backward(self, kept: Tensor<1>, gradient: Tensor<1>) -> Raw {
        match self {
            _ if device::takes(&kept) => cpu::backward(self, kept, gradient),
            Self::Relu => gradient.mask_fill(kept.lower_equal_elem(0.0), 0.0),
            Self::Relu6 => {
                let below = gradient.mask_fill(kept.clone().greater_equal_elem(6.0), 0.0);
                below.mask_fill(kept.lower_equal_elem(0.0), 0.0)
            }
            Self::Sigmoid => gradient * kept.clone() * (kept.neg() + 1.0),
            Self::Tanh => gradient * (kept.square().neg() + 1.0),
            // Burn's own is that of the approximation, on every backend but flex.
            Self::Gelu => {
                let (dtype, x) = (kept.dtype(), widened(kept));
                let density =
                    (x.clone().square() * -0.5).exp() * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
                let slope = density * x.clone() + ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5;
                gradient * slope.cast(dtype)
            }
            _ => formula::of_each_value(kept, gradient, |x| self.stock(x)),
        }
        .into_dispatch()
    }
}
