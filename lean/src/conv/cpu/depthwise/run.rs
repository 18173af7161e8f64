//! The vector loops over neighbouring positions of a line that meet the same taps.
//!
//! Invariant: `Run::check` has held the farthest float of each slice before a loop uses a pointer.

use crate::cpu::tasks::Shared;
use crate::cpu::vector::{padded, prefetch, vectorized, write_first};
use pulp::Simd;

/// Positions in one sum of a weight's gradient. Their inputs stay in the first-level cache meanwhile.
pub(super) const SUMMED: usize = 16;

pub(super) struct Run<'a> {
    pub input: &'a [f32],
    /// For each tap: where the first position's input is, and where its row of weights is.
    pub taps: &'a [[usize; 2]],
    /// The inputs of those taps that no earlier position has read.
    pub fresh: &'a [usize],
    pub count: usize,
    /// Positions between a prefetch and its use.
    pub ahead: usize,
    pub channels: usize,
    /// From one position to the next, in the input and in the output.
    pub steps: [usize; 2],
}

impl Run<'_> {
    /// Gives the floats that it spans in the output.
    #[inline(always)]
    fn check(&self, weights: &[f32]) -> usize {
        let span = |side: usize| (self.count - 1) * self.steps[side] + self.channels;
        for [input, weight] in self.taps {
            assert!(
                input + span(0) <= self.input.len()
                    && weight + padded(self.channels) <= weights.len()
            );
        }
        span(1)
    }
}

/// One vector of channels. `WHOLE` is false for a last one that the channels do not fill.
#[derive(Clone, Copy)]
struct Lanes<S: Simd, const WHOLE: bool> {
    simd: S,
    first: usize,
    len: usize,
}

impl<S: Simd, const WHOLE: bool> Lanes<S, WHOLE> {
    #[inline(always)]
    unsafe fn whole(self, row: *const f32) -> S::f32s {
        unsafe { row.add(self.first).cast::<S::f32s>().read_unaligned() }
    }

    /// A masked load is slow, so a last vector reads on into what follows it in `all`. Those lanes are never used.
    #[inline(always)]
    unsafe fn read(self, row: *const f32, all: &[f32]) -> S::f32s {
        if WHOLE || row.wrapping_add(self.first + S::F32_LANES) <= all.as_ptr_range().end {
            return unsafe { self.whole(row) };
        }
        let mask = self.simd.mask_between_m32s(0, self.len as u32);
        unsafe { self.simd.mask_load_ptr_f32s(mask, row.add(self.first)) }
    }

    /// The loops go across the channels and the positions at once, which hides from the processor what comes next.
    #[inline(always)]
    fn look_ahead(self, run: &Run, at: usize, output: *const f32) {
        let at = at + run.ahead;
        for offset in run.fresh {
            prefetch(run.input.as_ptr().wrapping_add(offset + at * run.steps[0] + self.first));
        }
        prefetch(output.wrapping_add(at * run.steps[1] + self.first));
    }

    /// `N` positions from `at` on.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds keep the sums in registers")]
    unsafe fn correlate<const N: usize>(
        self,
        run: &Run,
        at: usize,
        rows: [&[f32]; 2],
        out: *mut f32,
    ) {
        let ([weights, bias], [step, out_step]) = (rows, run.steps);
        let input = run.input.as_ptr().wrapping_add(at * step);
        let mut sums = [unsafe { self.whole(bias.as_ptr()) }; N];
        for &[offset, weight] in run.taps {
            let weight = unsafe { self.whole(weights.as_ptr().add(weight)) };
            for n in 0..N {
                let values = unsafe { self.read(input.add(offset + n * step), run.input) };
                sums[n] = self.simd.mul_add_e_f32s(weight, values, sums[n]);
            }
        }
        for n in 0..N {
            self.look_ahead(run, at + n, out);
            let target = out.wrapping_add((at + n) * out_step + self.first);
            match WHOLE {
                true => unsafe { target.cast::<S::f32s>().write_unaligned(sums[n]) },
                false => unsafe { write_first(self.simd, target, self.len, sums[n]) },
            }
        }
    }

    /// Adds the gradients of the first `N` of `taps`, and gives the others.
    #[inline(always)]
    unsafe fn sum<'t, const N: usize>(
        self,
        (run, start): (&Run, usize),
        taps: &'t [[usize; 2]],
        gradient: &[f32],
        totals: *mut f32,
    ) -> &'t [[usize; 2]] {
        let (own, mut sums) = (&taps[..N], [self.simd.splat_f32s(0.0); N]);
        for at in start..run.count.min(start + SUMMED) {
            self.look_ahead(run, at, gradient.as_ptr());
            let factor = unsafe { self.read(gradient.as_ptr().add(at * run.steps[1]), gradient) };
            let input = run.input.as_ptr().wrapping_add(at * run.steps[0]);
            for n in 0..N {
                let values = unsafe { self.read(input.add(own[n][0]), run.input) };
                sums[n] = self.simd.mul_add_e_f32s(factor, values, sums[n]);
            }
        }
        for n in 0..N {
            let total = totals.wrapping_add(own[n][1] + self.first).cast::<S::f32s>();
            unsafe { total.write_unaligned(self.simd.add_f32s(total.read_unaligned(), sums[n])) };
        }
        &taps[N..]
    }

    #[inline(always)]
    unsafe fn sum_all(self, part: (&Run, usize), gradient: &[f32], totals: *mut f32) {
        let mut taps = part.0.taps;
        while !taps.is_empty() {
            taps = unsafe {
                match taps.len() {
                    9.. => self.sum::<9>(part, taps, gradient, totals),
                    6.. => self.sum::<6>(part, taps, gradient, totals),
                    3.. => self.sum::<3>(part, taps, gradient, totals),
                    _ => self.sum::<1>(part, taps, gradient, totals),
                }
            };
        }
    }
}

/// Calls a method of [`Lanes`] for each vector of a run's channels.
macro_rules! each_vector {
    ($simd:ident, $run:ident, $($call:tt)*) => {{
        let mut first = 0;
        while first + S::F32_LANES <= $run.channels {
            // SAFETY: by the invariant.
            unsafe { Lanes::<S, true> { simd: $simd, first, len: S::F32_LANES }.$($call)* };
            first += S::F32_LANES;
        }
        if first < $run.channels {
            // SAFETY: by the invariant.
            unsafe { Lanes::<S, false> { simd: $simd, first, len: $run.channels - first }.$($call)* };
        }
    }};
}

vectorized! {
    /// `rows` are the weights and the bias.
    ///
    /// # Safety
    ///
    /// Nothing else may touch the run's channels in `target` during the call.
    pub(super) unsafe fn correlate<'a, S>(simd, run: &'a Run<'a>, rows: [&'a [f32]; 2], target: Shared<'a>, start: usize) {
        assert!(padded(run.channels) <= rows[1].len());
        let (out, mut at) = (target.pointer(start, run.check(rows[0])), 0);
        while at < run.count {
            at += match run.count - at {
                6.. => { each_vector!(simd, run, correlate::<6>(run, at, rows, out)); 6 }
                3.. => { each_vector!(simd, run, correlate::<3>(run, at, rows, out)); 3 }
                _ => { each_vector!(simd, run, correlate::<1>(run, at, rows, out)); 1 }
            };
        }
    }
}

vectorized! {
    /// Adds to `sums`, which lie as the weights do.
    pub(super) fn add_weight_gradient<'a, S>(simd, run: &'a Run<'a>, gradient: &'a [f32], sums: &'a mut [f32]) {
        assert!(run.check(sums) <= gradient.len());
        for start in (0..run.count).step_by(SUMMED) {
            each_vector!(simd, run, sum_all((run, start), gradient, sums.as_mut_ptr()));
        }
    }
}
