//! The CPU kernel of the element-wise losses. Each vector function returns the sum of its values' losses,
//! and overwrites the values with `share` times their derivatives.

use crate::cpu::buffer::Buffer;
use crate::cpu::flat::{Flat, PIECE, rewriting};
use crate::cpu::half;
use crate::cpu::indices::Indices;
use crate::cpu::math::{exp, polynomial};
use crate::cpu::vector::{load, store, vectorized};
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use burn::backend::TensorMetadata;
use burn::tensor::DType;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Values in one `f32` sum.
const SUMMED: usize = 512;

/// Takes the values and, but for `Mean`, the targets or labels. It gives the gradient and the loss.
///
/// In half precision the gradient is that of the sum, which does not underflow, divided by the
/// [headroom](Self::headroom).
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Loss {
    Mean,
    Squared,
    Logistic,
}

vectorized! {
    fn mean<'a, S>(simd, values: &'a mut [f32], share: f32) -> f32 {
        let mut sum = simd.splat_f32s(0.0);
        for values in values.chunks_mut(S::F32_LANES) {
            sum = simd.add_f32s(sum, load(simd, values));
            store(simd, values, simd.splat_f32s(share));
        }
        simd.reduce_sum_f32s(sum)
    }
}

vectorized! {
    fn squared<'a, S>(simd, values: &'a mut [f32], targets: &'a [f32], share: f32) -> f32 {
        let mut sum = simd.splat_f32s(0.0);
        for (values, targets) in values.chunks_mut(S::F32_LANES).zip(targets.chunks(S::F32_LANES)) {
            let error = simd.sub_f32s(load(simd, values), load(simd, targets));
            sum = simd.mul_add_e_f32s(error, error, sum);
            store(simd, values, simd.mul_f32s(error, simd.splat_f32s(2.0 * share)));
        }
        simd.reduce_sum_f32s(sum)
    }
}

vectorized! {
    /// `signs` are 1 for a label of 0, and else −1. The loss is the softplus of the logit times that.
    fn logistic<'a, S>(simd, values: &'a mut [f32], signs: &'a [f32], share: f32) -> f32 {
        let (zero, one) = (simd.splat_f32s(0.0), simd.splat_f32s(1.0));
        let mut sum = zero;
        for (values, signs) in values.chunks_mut(S::F32_LANES).zip(signs.chunks(S::F32_LANES)) {
            let sign = load(simd, signs);
            let x = simd.mul_f32s(load(simd, values), sign);
            let (tail, is_negative) = (exp(simd, simd.neg_f32s(simd.abs_f32s(x))), simd.less_than_f32s(x, zero));
            // `ln(1 + tail)` is twice the inverse hyperbolic tangent of this.
            let ratio = simd.div_f32s(tail, simd.add_f32s(tail, simd.splat_f32s(2.0)));
            let terms = [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
            let series = polynomial(simd, simd.mul_f32s(ratio, ratio), terms);
            let loss = simd.mul_add_e_f32s(ratio, series, simd.select_f32s(is_negative, zero, x));
            // Lanes beyond the end have a sign of 0.
            sum = simd.mul_add_e_f32s(loss, simd.abs_f32s(sign), sum);
            let slope = simd.div_f32s(simd.select_f32s(is_negative, tail, one), simd.add_f32s(one, tail));
            store(simd, values, simd.mul_f32s(slope, simd.mul_f32s(sign, simd.splat_f32s(share))));
        }
        simd.reduce_sum_f32s(sum)
    }
}

impl Loss {
    /// What a gradient in half precision is divided by while it is saved: twice an error may overflow f16.
    pub fn headroom(self) -> f32 {
        if self == Self::Squared { 2.0 } else { 1.0 }
    }
}

impl CpuKernel for Loss {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let access: &[Access] = if *self == Self::Squared {
            &[Access::Packed, Access::AsFirst]
        } else {
            &[Access::Packed]
        };
        let mut needs = rewriting(0, &inputs[0].shape(), access, inputs[0].dtype());
        needs.outputs.push(Output::new(&[1], Storage::RowMajor));
        needs
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let (len, dtype) = (inputs[0].shape().num_elements(), inputs[0].dtype());
        let share = if dtype == DType::F32 { len as f32 } else { self.headroom() }.recip();
        let labels = inputs.pop_if(|_| self == Self::Logistic).map(Indices::of);
        let of_run = |start: usize, values: &mut [f32], targets: &[f32]| match &labels {
            _ if self == Self::Squared => squared(values, &targets[..values.len()], share),
            Some(labels) => {
                let signs = &mut [0.0; SUMMED][..values.len()];
                let mut all = 0;
                labels.read(start, signs, |label| {
                    all |= label;
                    (1 - 2 * (label & 1)) as f32
                });
                assert!(all & !1 == 0, "a label is neither 0 nor 1, among those from {start} on");
                logistic(values, signs, share)
            }
            None => mean(values, share),
        };
        let sums = Vec::from_iter((0..len.div_ceil(PIECE)).map(|_| AtomicU32::new(0)));
        let of_piece = |piece: usize, values: &mut [f32], targets: &[f32]| {
            let runs = (0..).step_by(SUMMED).zip(values.chunks_mut(SUMMED));
            let sum: f32 = runs
                .map(|(at, values)| {
                    of_run(piece * PIECE + at, values, &targets[at.min(targets.len())..])
                })
                .sum();
            sums[piece].store(sum.to_bits(), Relaxed);
        };
        let x = Flat::packed(inputs.remove(0));
        let target = inputs.pop().map(|target| x.alike(target));
        let gradient = x.rewrite(PIECE, |start, values| match &target {
            Some(all) => all.read(start, values.len(), |own| of_piece(start / PIECE, values, own)),
            None => of_piece(start / PIECE, values, &[]),
        });
        let sum: f64 =
            sums.into_iter().map(|bits| f64::from(f32::from_bits(bits.into_inner()))).sum();
        let loss = Buffer::vector([sum / len as f64].into_iter());
        vec![gradient, half::cast(loss, dtype).into_dispatch()]
    }
}
