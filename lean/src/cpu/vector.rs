//! Conveniences over `pulp`'s portable vectors.
//!
//! Vector code must be inlined all the way up to `with_simd`, where the instruction set is enabled.
//! So it is all `#[inline(always)]`, and uses plain loops in place of closures.

use pulp::Simd;
use std::mem::MaybeUninit;

/// Floats in the widest vector. Padding to this lets kernels read whole vectors on any machine.
pub(crate) const LANES: usize = 16;

pub(crate) fn padded(len: usize) -> usize {
    len.next_multiple_of(LANES)
}

/// The vector at the start of `values`, filled with zeros if they run out.
#[inline(always)]
pub(crate) fn load<S: Simd>(simd: S, values: &[f32]) -> S::f32s {
    match values.get(..S::F32_LANES) {
        Some(whole) => bytemuck::pod_read_unaligned(bytemuck::cast_slice(whole)),
        None => simd.partial_load_f32s(values),
    }
}

/// Stores as many lanes as fit.
#[inline(always)]
pub(crate) fn store<S: Simd>(simd: S, values: &mut [f32], vector: S::f32s) {
    match values.get_mut(..S::F32_LANES) {
        Some(whole) => whole.copy_from_slice(bytemuck::cast_slice(&[vector])),
        // SAFETY: it writes only what lies in `values`.
        None => unsafe { write_first(simd, values.as_mut_ptr(), values.len(), vector) },
    }
}

/// [`store`], into memory that may not have been written yet.
#[inline(always)]
pub(crate) fn fill<S: Simd>(simd: S, slots: &mut [MaybeUninit<f32>], vector: S::f32s) {
    let start = slots.as_mut_ptr().cast::<f32>();
    // SAFETY: only the lanes that lie in `slots` are written.
    unsafe {
        match slots.len() {
            len if len >= S::F32_LANES => start.cast::<S::f32s>().write_unaligned(vector),
            len => write_first(simd, start, len, vector),
        }
    }
}

/// Only AVX-512's masked stores are quick on every maker's processors.
///
/// # Safety
///
/// `target` must be valid for `len` floats, which are no more than the lanes.
#[inline(always)]
pub(crate) unsafe fn write_first<S: Simd>(simd: S, target: *mut f32, len: usize, vector: S::f32s) {
    if S::F32_LANES == LANES {
        return unsafe {
            simd.mask_store_ptr_f32s(simd.mask_between_m32s(0, len as u32), target, vector)
        };
    }
    let (lanes, mut done) = (std::ptr::from_ref(&vector).cast::<f32>(), 0);
    for part in [8, 4, 2, 1] {
        if part <= S::F32_LANES && len & part != 0 {
            unsafe { target.add(done).copy_from_nonoverlapping(lanes.add(done), part) };
            done += part;
        }
    }
}

/// Defines a function whose body is compiled for each instruction set, with `simd` in scope.
macro_rules! vectorized {
    ($(#[$meta:meta])* $vis:vis fn $($rest:tt)*) => {
        vectorized!(@function [$(#[$meta])* $vis] $($rest)*);
    };
    ($(#[$meta:meta])* $vis:vis unsafe fn $($rest:tt)*) => {
        vectorized!(@function [$(#[$meta])* $vis unsafe] $($rest)*);
    };
    (@function [$($head:tt)*] $name:ident<$life:lifetime, $s:ident>($simd:ident, $($arg:ident: $ty:ty),* $(,)?) $(-> $out:ty)? $body:block) => {
        $($head)* fn $name<$life>($($arg: $ty),*) $(-> $out)? {
            struct Call<$life> { $($arg: $ty),* }
            impl<$life> pulp::WithSimd for Call<$life> {
                type Output = vectorized!(@output $($out)?);

                #[inline(always)]
                fn with_simd<$s: pulp::Simd>(self, $simd: $s) -> Self::Output {
                    let Self { $($arg),* } = self;
                    $body
                }
            }
            $crate::cpu::vector::arch().dispatch(Call { $($arg),* })
        }
    };
    (@output) => { () };
    (@output $out:ty) => { $out };
}
pub(crate) use vectorized;

/// The best instruction set here. `BURN_LEAN_SIMD=avx2` or `none` picks a lesser one, so that one
/// machine can test them all.
pub(crate) fn arch() -> pulp::Arch {
    static ARCH: std::sync::LazyLock<pulp::Arch> =
        std::sync::LazyLock::new(|| match std::env::var("BURN_LEAN_SIMD").as_deref() {
            Ok("none") => pulp::Arch::Scalar,
            #[cfg(target_arch = "x86_64")]
            Ok("avx2") => pulp::x86::V3::try_new().map_or(pulp::Arch::Scalar, pulp::Arch::V3),
            _ => pulp::Arch::new(),
        });
    *ARCH
}

/// The name of the instruction set that the CPU kernels use.
pub fn instruction_set() -> &'static str {
    match arch() {
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V4(_) => "avx512",
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V3(_) => "avx2",
        #[cfg(target_arch = "aarch64")]
        pulp::Arch::Neon(_) => "neon",
        _ => "none",
    }
}

vectorized! {
    fn lanes_of<'a, S>(_simd, _unused: &'a ()) -> usize {
        S::F32_LANES
    }
}

/// Floats in a vector here.
pub(crate) fn lanes() -> usize {
    lanes_of(&())
}

/// How far ahead of a loop its prefetches go, in floats: about what it reads while memory answers.
pub(crate) const AHEAD: usize = 1024;

/// Asks for a cache line ahead of its use. Any address will do.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn prefetch(address: *const f32) {
    // SAFETY: every x86-64 has SSE, and a prefetch accesses nothing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast())
    };
}
