//! The activations and their slopes, on vectors.

use super::Activation;
use crate::cpu::flat::{Flat, PIECE, rewriting};
use crate::cpu::math::{clamp, exp, polynomial};
use crate::cpu::vector::{load, store, vectorized};
use crate::device::{Access, CpuKernel, Needs};
use crate::raw::{Raw, exactly};
use burn::backend::TensorMetadata;
use pulp::Simd;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// GELU's approximation is `x · sigmoid(x · (A + B x²))`.
const A: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const B: f32 = A * 0.044715;

#[inline(always)]
fn sigmoid<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let (one, tail) = (simd.splat_f32s(1.0), exp(simd, simd.neg_f32s(simd.abs_f32s(x))));
    let is_negative = simd.less_than_f32s(x, simd.splat_f32s(0.0));
    simd.div_f32s(simd.select_f32s(is_negative, tail, one), simd.add_f32s(one, tail))
}

#[inline(always)]
fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Near 0, the difference would lose its digits.
    let terms = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let near = simd.mul_f32s(x, polynomial(simd, simd.mul_f32s(x, x), terms));
    let far = polynomial(simd, sigmoid(simd, simd.add_f32s(x, x)), [2.0, -1.0]);
    simd.select_f32s(simd.less_than_f32s(simd.abs_f32s(x), simd.splat_f32s(0.3)), near, far)
}

/// The normal distribution's share below `x`, within 1e-7 (Abramowitz and Stegun, 7.1.26), and its density.
#[inline(always)]
fn normal<S: Simd>(simd: S, x: S::f32s) -> (S::f32s, S::f32s) {
    let one = simd.splat_f32s(1.0);
    let bell = exp(simd, simd.mul_f32s(simd.mul_f32s(x, x), simd.splat_f32s(-0.5)));
    let t =
        simd.div_f32s(one, polynomial(simd, simd.abs_f32s(x), [0.327_591_1 * FRAC_1_SQRT_2, 1.0]));
    let terms = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8, 0.0];
    let tail = simd.mul_f32s(polynomial(simd, t, terms), bell);
    let is_negative = simd.less_than_f32s(x, simd.splat_f32s(0.0));
    let density = simd.mul_f32s(bell, simd.splat_f32s(0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2));
    (simd.select_f32s(is_negative, tail, simd.sub_f32s(one, tail)), density)
}

/// `inside` where `x` lies between the bounds, and else `below` or `above`.
#[inline(always)]
fn between<S: Simd>(
    simd: S,
    x: S::f32s,
    bounds: [f32; 2],
    [below, inside, above]: [S::f32s; 3],
) -> S::f32s {
    let upper = simd.select_f32s(
        simd.greater_than_or_equal_f32s(x, simd.splat_f32s(bounds[1])),
        above,
        inside,
    );
    simd.select_f32s(simd.less_than_or_equal_f32s(x, simd.splat_f32s(bounds[0])), below, upper)
}

impl Activation {
    #[inline(always)]
    pub(crate) fn value<S: Simd>(self, simd: S, x: S::f32s) -> S::f32s {
        let gate = match self {
            Self::Relu => return clamp(simd, x, 0.0, f32::INFINITY),
            Self::Relu6 => return clamp(simd, x, 0.0, 6.0),
            Self::Sigmoid => return sigmoid(simd, x),
            Self::Tanh => return tanh(simd, x),
            Self::Gelu => normal(simd, x).0,
            Self::GeluTanh => {
                sigmoid(simd, simd.mul_f32s(x, polynomial(simd, simd.mul_f32s(x, x), [B, A])))
            }
            Self::Silu => sigmoid(simd, x),
            Self::HardSwish => clamp(simd, polynomial(simd, x, [1.0 / 6.0, 0.5]), 0.0, 1.0),
        };
        simd.mul_f32s(x, gate)
    }

    /// The gradient at the input `x`, from that at the output.
    #[inline(always)]
    pub(crate) fn passed<S: Simd>(self, simd: S, x: S::f32s, gradient: S::f32s) -> S::f32s {
        let saved = match self {
            Self::Sigmoid => sigmoid(simd, x),
            Self::Tanh => tanh(simd, x),
            _ => x,
        };
        self.passed_by_saved(simd, saved, gradient)
    }

    #[inline(always)]
    pub(crate) fn passed_by_saved<S: Simd>(
        self,
        simd: S,
        saved: S::f32s,
        gradient: S::f32s,
    ) -> S::f32s {
        let (zero, one) = (simd.splat_f32s(0.0), simd.splat_f32s(1.0));
        let slope = match self {
            Self::Relu => return between(simd, saved, [0.0, 0.0], [zero, gradient, gradient]),
            Self::Relu6 => return between(simd, saved, [0.0, 6.0], [zero, gradient, zero]),
            Self::Sigmoid => simd.mul_f32s(saved, simd.sub_f32s(one, saved)),
            Self::Tanh => simd.negate_mul_add_e_f32s(saved, saved, one),
            Self::HardSwish => between(
                simd,
                saved,
                [-3.0, 3.0],
                [zero, polynomial(simd, saved, [1.0 / 3.0, 0.5]), one],
            ),
            Self::Gelu => {
                let (share, density) = normal(simd, saved);
                simd.mul_add_e_f32s(saved, density, share)
            }
            Self::GeluTanh | Self::Silu => {
                let (mut inner, mut rise) = (saved, saved);
                if self == Self::GeluTanh {
                    let square = simd.mul_f32s(saved, saved);
                    inner = simd.mul_f32s(saved, polynomial(simd, square, [B, A]));
                    rise = simd.mul_f32s(saved, polynomial(simd, square, [3.0 * B, A]));
                }
                let gate = sigmoid(simd, inner);
                simd.mul_add_e_f32s(simd.mul_f32s(gate, simd.sub_f32s(one, gate)), rise, gate)
            }
        };
        simd.mul_f32s(slope, gradient)
    }
}

/// Gives ReLU a loop of its own, since choosing the activation takes as long as it does.
macro_rules! unswitched {
    ($activation:ident, $work:block) => {
        if $activation == Activation::Relu {
            let $activation = Activation::Relu;
            $work
        } else $work
    };
}

vectorized! {
    pub(crate) fn apply<'a, S>(simd, activation: Activation, values: &'a mut [f32]) {
        let (whole, rest) = S::as_mut_simd_f32s(values);
        unswitched!(activation, {
            for values in whole {
                *values = activation.value(simd, *values);
            }
        });
        if !rest.is_empty() {
            store(simd, rest, activation.value(simd, load(simd, rest)));
        }
    }
}

vectorized! {
    fn pass<'a, S>(simd, activation: Activation, saved: &'a [f32], gradient: &'a mut [f32]) {
        let (saved, last) = S::as_simd_f32s(&saved[..gradient.len()]);
        let (whole, rest) = S::as_mut_simd_f32s(gradient);
        unswitched!(activation, {
            for (gradient, saved) in whole.iter_mut().zip(saved) {
                *gradient = activation.passed_by_saved(simd, *saved, *gradient);
            }
        });
        if !rest.is_empty() {
            store(simd, rest, activation.passed_by_saved(simd, load(simd, last), load(simd, rest)));
        }
    }
}

pub(super) struct Forward(pub Activation);

impl CpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        rewriting(0, &inputs[0].shape(), &[Access::Packed], inputs[0].dtype())
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [x] = exactly(inputs);
        vec![Flat::packed(x).rewrite(PIECE, |_, values| apply(self.0, values))]
    }
}

/// Takes the saved tensor and the output's gradient.
pub(super) struct Backward(pub Activation);

impl CpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        rewriting(1, &inputs[0].shape(), &[Access::Packed, Access::AsFirst], inputs[0].dtype())
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [saved, gradient] = exactly(inputs);
        let saved = Flat::packed(saved);
        vec![saved.alike(gradient).rewrite(PIECE, |start, values| {
            saved.read(start, values.len(), |saved| pass(self.0, saved, values))
        })]
    }
}
