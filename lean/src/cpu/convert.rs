//! Between `f32` and half precision, with vector instructions.
//!
//! The `half` crate's own slice conversions make a call for every eight values.

use super::vector::vectorized;
use burn::tensor::DType;
use burn_std::f16;
use std::mem::MaybeUninit;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Half {
    F16,
    Bf16,
}

impl Half {
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::Bf16),
            _ => None,
        }
    }

    /// Writes all of `wide`, which is as long as `bits`.
    pub fn widen<'a>(self, bits: &[u16], wide: &'a mut [MaybeUninit<f32>]) -> &'a mut [f32] {
        assert_eq!(bits.len(), wide.len());
        match self {
            Self::Bf16 => from_bf16(bits, wide),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the processor has the instructions.
            Self::F16 if has_f16c() => unsafe { f16c::widen(bits, wide) },
            Self::F16 => each(bits, wide, |bits| f16::from_bits(bits).to_f32()),
        }
        // SAFETY: each way writes a value for each that it reads.
        unsafe { wide.assume_init_mut() }
    }

    /// Writes all of `bits`, which is as long as `wide`. It rounds to the nearest, and ties to even.
    pub fn narrow(self, wide: &[f32], bits: &mut [MaybeUninit<u16>]) {
        assert_eq!(bits.len(), wide.len());
        match self {
            Self::Bf16 => to_bf16(wide, bits),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the processor has the instructions.
            Self::F16 if has_f16c() => unsafe { f16c::narrow(wide, bits) },
            Self::F16 => each(wide, bits, |value| f16::from_f32(value).to_bits()),
        }
    }
}

#[inline(always)]
fn each<S: Copy, T>(source: &[S], target: &mut [MaybeUninit<T>], convert: impl Fn(S) -> T) {
    for (slot, value) in target.iter_mut().zip(source) {
        slot.write(convert(*value));
    }
}

vectorized! {
    fn from_bf16<'a, S>(_simd, bits: &'a [u16], wide: &'a mut [MaybeUninit<f32>]) {
        each(bits, wide, |bits| f32::from_bits(u32::from(bits) << 16));
    }
}

vectorized! {
    fn to_bf16<'a, S>(_simd, wide: &'a [f32], bits: &'a mut [MaybeUninit<u16>]) {
        each(wide, bits, |value| {
            let bits = value.to_bits();
            // Rounding could carry a NaN over to an infinity or a zero.
            let rounded = if value.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) };
            (rounded >> 16) as u16
        });
    }
}

#[cfg(target_arch = "x86_64")]
fn has_f16c() -> bool {
    static IS_THERE: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        super::vector::lanes() >= 8 && is_x86_feature_detected!("f16c")
    });
    *IS_THERE
}

#[cfg(target_arch = "x86_64")]
mod f16c {
    use bytemuck::cast;
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};
    use std::mem::MaybeUninit;

    #[inline(always)]
    fn in_eights<S: Copy + Default, T: Copy>(
        source: &[S],
        target: &mut [MaybeUninit<T>],
        convert: impl Fn([S; 8]) -> [T; 8],
    ) {
        let ((whole, rest), (slots, last)) = (source.as_chunks::<8>(), target.as_chunks_mut::<8>());
        for (slots, values) in slots.iter_mut().zip(whole) {
            slots.write_copy_of_slice(&convert(*values));
        }
        if !rest.is_empty() {
            let padded = std::array::from_fn(|at| rest.get(at).copied().unwrap_or_default());
            last.write_copy_of_slice(&convert(padded)[..rest.len()]);
        }
    }

    #[target_feature(enable = "avx,f16c")]
    pub fn widen(bits: &[u16], wide: &mut [MaybeUninit<f32>]) {
        in_eights(bits, wide, |bits| cast(_mm256_cvtph_ps(cast(bits))));
    }

    #[target_feature(enable = "avx,f16c")]
    pub fn narrow(wide: &[f32], bits: &mut [MaybeUninit<u16>]) {
        in_eights(wide, bits, |wide| {
            cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(wide)))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use burn_std::bf16;

    #[test]
    fn every_half_and_every_tie_converts_as_the_half_crate_does() {
        let all = Vec::from_iter((0..=u16::MAX).chain(0..3));
        let is_same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        for half in [Half::F16, Half::Bf16] {
            let value = |bits| match half {
                Half::F16 => f16::from_bits(bits).to_f32(),
                Half::Bf16 => bf16::from_bits(bits).to_f32(),
            };
            let rounded = |wide| match half {
                Half::F16 => f16::from_f32(wide).to_f32(),
                Half::Bf16 => bf16::from_f32(wide).to_f32(),
            };
            let mut scratch = vec![MaybeUninit::uninit(); all.len()];
            let wide = half.widen(&all, &mut scratch);
            assert!(all.iter().zip(&*wide).all(|(bits, found)| is_same(value(*bits), *found)));

            let near = |value: &f32| {
                [0, 1, 0xfff, 0x1000, 0x1001, 0x7fff, 0x8000, 0x8001, 0xffff]
                    .map(|step| f32::from_bits(value.to_bits().wrapping_add(step)))
            };
            let wide = Vec::from_iter(wide.iter().flat_map(near));
            let mut scratch = vec![MaybeUninit::uninit(); wide.len()];
            half.narrow(&wide, &mut scratch);
            // SAFETY: `narrow` writes all of it.
            for (bits, wide) in unsafe { scratch.assume_init_ref() }.iter().zip(wide) {
                assert!(is_same(value(*bits), rounded(wide)), "{wide:e} in {half:?}");
            }
        }
    }
}
