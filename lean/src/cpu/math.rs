//! Functions of a vector, within a few units in the last place, and a generator that needs no state.

use super::vector::{load, store};
use pulp::Simd;
use std::f32::consts::LOG2_E;

/// Below this `exp` gives 0, so that products with it are never subnormal, which is slow.
const LEAST_EXPONENT: f32 = -60.0;
const MOST_EXPONENT: f32 = 88.0;

/// The highest power comes first.
#[inline(always)]
pub(crate) fn polynomial<S: Simd, const N: usize>(simd: S, x: S::f32s, terms: [f32; N]) -> S::f32s {
    let mut sum = simd.splat_f32s(terms[0]);
    for term in &terms[1..] {
        sum = simd.mul_add_e_f32s(sum, x, simd.splat_f32s(*term));
    }
    sum
}

/// A NaN stays one.
#[inline(always)]
pub(crate) fn clamp<S: Simd>(simd: S, x: S::f32s, least: f32, most: f32) -> S::f32s {
    let (least, most) = (simd.splat_f32s(least), simd.splat_f32s(most));
    let x = simd.select_f32s(simd.less_than_f32s(x, least), least, x);
    simd.select_f32s(simd.greater_than_f32s(x, most), most, x)
}

/// `2ⁿ · eʳ`, with `r` within half of `ln 2`.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Adding it rounds to an integer, and leaves that with the exponent's bias in the lowest bits.
    let rounder = simd.splat_f32s(12_582_912.0 + 127.0);
    let is_zero = simd.less_than_f32s(x, simd.splat_f32s(LEAST_EXPONENT));
    let x = clamp(simd, x, LEAST_EXPONENT, MOST_EXPONENT);
    let biased = simd.mul_add_e_f32s(x, simd.splat_f32s(LOG2_E), rounder);
    let n = simd.sub_f32s(biased, rounder);
    // `ln 2` in two parts, of which the first has exact multiples.
    let r = simd.mul_add_e_f32s(n, simd.splat_f32s(-355.0 / 512.0), x);
    let r = simd.mul_add_e_f32s(n, simd.splat_f32s(2.121_944_4e-4), r);
    let series =
        polynomial(simd, r, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(biased), simd.splat_u32s(23));
    let value = simd.mul_f32s(series, simd.transmute_f32s_u32s(power));
    simd.select_f32s(is_zero, simd.splat_f32s(0.0), value)
}

#[inline(always)]
pub(crate) fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let mut sum = simd.splat_f32s(0.0);
    for at in (0..left.len()).step_by(S::F32_LANES) {
        sum = simd.mul_add_e_f32s(load(simd, &left[at..]), load(simd, &right[at..left.len()]), sum);
    }
    simd.reduce_sum_f32s(sum)
}

/// Replaces each value by `exp(value − highest)`, and gives the highest and the sum of the results.
/// A row of nothing but −∞ becomes zeros.
#[inline(always)]
pub(crate) fn exponentiate<S: Simd>(simd: S, row: &mut [f32]) -> (f32, f32) {
    let (whole, rest) = row.split_at_mut(row.len() / S::F32_LANES * S::F32_LANES);
    let mut lanes = [f32::NEG_INFINITY; super::vector::LANES];
    lanes[..rest.len()].copy_from_slice(rest);
    let last = load(simd, &lanes);
    let mut highest = simd.max_f32s(last, simd.splat_f32s(f32::MIN));
    for values in whole.chunks_exact(S::F32_LANES) {
        highest = simd.max_f32s(load(simd, values), highest);
    }
    let highest = simd.reduce_max_f32s(highest);
    let shift = simd.splat_f32s(highest);
    let mut sum = exp(simd, simd.sub_f32s(last, shift));
    store(simd, rest, sum);
    for values in whole.chunks_exact_mut(S::F32_LANES) {
        let value = exp(simd, simd.sub_f32s(load(simd, values), shift));
        sum = simd.add_f32s(sum, value);
        store(simd, values, value);
    }
    (highest, simd.reduce_sum_f32s(sum))
}

/// Dropout's mask as a function of the place, so that a seed is all that is kept of it.
#[derive(Clone, Copy)]
pub(crate) struct Mask {
    pub seed: u64,
    pub rate: f64,
}

impl Mask {
    /// Zeroes or scales `values`, which are the stretch of this number.
    #[inline(always)]
    pub fn apply(self, stretch: usize, values: &mut [f32]) {
        let mut key = self.seed.wrapping_add((stretch as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        for factor in [0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb] {
            key = (key ^ (key >> 29)).wrapping_mul(factor);
        }
        let (first, second) = ((key >> 32) as u32, (key >> 7) as u32);
        let (least, scale) = ((self.rate * 2f64.powi(32)) as u32, (1.0 - self.rate).recip() as f32);
        for (at, value) in values.iter_mut().enumerate() {
            let mut bits = (at as u32).wrapping_add(first).wrapping_mul(0x9e37_79b1);
            bits = (bits ^ (bits >> 16) ^ second).wrapping_mul(0x85eb_ca6b);
            bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
            *value *= if bits ^ (bits >> 16) >= least { scale } else { 0.0 };
        }
    }
}

/// Values in a piece that is short enough for an `f32` sum.
pub(crate) const SUMMED: usize = 1 << 12;

#[inline(always)]
pub(crate) fn sum<S: Simd>(simd: S, row: &[f32]) -> f32 {
    let mut total = 0.0;
    for piece in row.chunks(SUMMED) {
        let mut sum = simd.splat_f32s(0.0);
        for values in piece.chunks(S::F32_LANES) {
            sum = simd.add_f32s(sum, load(simd, values));
        }
        total += simd.reduce_sum_f32s(sum);
    }
    total
}
