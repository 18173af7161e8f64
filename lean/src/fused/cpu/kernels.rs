//! The vector loops of the fused op.
//!
//! Input and output may be the same memory, so these work on pointers. `Pass` checks the length of
//! all that it is given against `windows`. The callers of its `unsafe` methods promise that no other
//! thread writes within the given windows.

use super::windows::{Run, Windows};
use crate::cpu::tasks::Shared;
use crate::cpu::vector::{load, store, vectorized, write_first};
use pulp::Simd;
use std::ops::Range;

/// A long sum of equal gradients, as a global pool gives, rounds the same way at every term, and the
/// layers before a batch norm magnify that bias.
const SUMMED_IN_TURN: usize = 16;

/// `(x − mean) · scale + shift`, per channel.
pub(super) struct Affine {
    pub mean: Vec<f32>,
    pub scale: Vec<f32>,
    pub shift: Vec<f32>,
}

pub(super) struct Pass<'a> {
    windows: &'a Windows,
    affine: &'a Affine,
    relu: bool,
    input: *const f32,
}

enum Job<'a> {
    Forward { output: *mut f32 },
    Sums { gradient: *const f32, sums: &'a mut [f32] },
    Backward { gradient: *const f32, dense: [&'a [f32]; 2], target: *mut f32 },
}

impl<'a> Pass<'a> {
    pub fn new(windows: &'a Windows, affine: &'a Affine, relu: bool, input: Shared<'a>) -> Self {
        let Affine { mean, scale, shift } = affine;
        assert_eq!([mean.len(), scale.len(), shift.len()], [windows.channels; 3]);
        Self { windows, affine, relu, input: input.pointer(0, windows.input_len()) }
    }

    pub unsafe fn forward(&self, range: Range<usize>, output: Shared) {
        walk(self, range, Job::Forward { output: output.pointer(0, self.windows.output_len()) });
    }

    /// Adds up, per channel, the gradient that reaches the maxima, and the same times `x − mean`.
    pub unsafe fn sums(&self, range: Range<usize>, gradient: Shared, sums: &mut [f32]) {
        walk(
            self,
            range,
            Job::Sums { gradient: gradient.pointer(0, self.windows.output_len()), sums },
        );
    }

    /// Writes `dense[0] · (x − mean) + dense[1]` everywhere, plus the scaled gradient at the maxima.
    pub unsafe fn backward(
        &self,
        range: Range<usize>,
        gradient: Shared,
        dense: [&[f32]; 2],
        target: Shared,
    ) {
        walk(
            self,
            range,
            Job::Backward {
                gradient: gradient.pointer(0, self.windows.output_len()),
                dense,
                target: target.pointer(0, self.windows.input_len()),
            },
        );
    }
}

/// One vector of channels. `WHOLE` is false for a last vector that the channels do not fill.
#[derive(Clone, Copy)]
struct Lanes<S: Simd, const WHOLE: bool> {
    simd: S,
    first: usize,
    len: usize,
    mask: pulp::MemMask<S::m32s>,
    mean: S::f32s,
    scale: S::f32s,
    shift: S::f32s,
}

/// A window's largest normalised value, its centred input, and its tap.
struct Maximum<S: Simd> {
    value: S::f32s,
    centred: S::f32s,
    tap: S::u32s,
}

impl<S: Simd, const WHOLE: bool> Lanes<S, WHOLE> {
    #[inline(always)]
    fn new(simd: S, affine: &Affine, first: usize) -> Self {
        let (mean, scale) = (load(simd, &affine.mean[first..]), load(simd, &affine.scale[first..]));
        let len = if WHOLE { S::F32_LANES } else { affine.mean.len() - first };
        let mask = simd.mask_between_m32s(0, len as u32);
        Self { simd, first, len, mask, mean, scale, shift: load(simd, &affine.shift[first..]) }
    }

    #[inline(always)]
    unsafe fn read(self, tensor: *const f32, at: usize) -> S::f32s {
        let start = tensor.wrapping_add(at + self.first);
        unsafe {
            if WHOLE {
                start.cast::<S::f32s>().read_unaligned()
            } else {
                self.simd.mask_load_ptr_f32s(self.mask, start)
            }
        }
    }

    #[inline(always)]
    unsafe fn write(self, tensor: *mut f32, at: usize, values: S::f32s) {
        let start = tensor.wrapping_add(at + self.first);
        unsafe {
            if WHOLE {
                start.cast::<S::f32s>().write_unaligned(values)
            } else {
                write_first(self.simd, start, self.len, values)
            }
        }
    }

    /// The first of equal values wins, and a NaN beats everything, as in Burn and PyTorch.
    #[inline(always)]
    unsafe fn maximum(self, input: *const f32, at: usize, taps: &[usize]) -> Maximum<S> {
        let simd = self.simd;
        let centred = simd.sub_f32s(unsafe { self.read(input, at) }, self.mean);
        let value = simd.mul_add_e_f32s(centred, self.scale, self.shift);
        let mut best = Maximum::<S> { value, centred, tap: simd.splat_u32s(0) };
        for (tap, offset) in taps.iter().enumerate().skip(1) {
            let centred = simd.sub_f32s(unsafe { self.read(input, at + offset) }, self.mean);
            let value = simd.mul_add_e_f32s(centred, self.scale, self.shift);
            let is_nan = simd.not_m32s(simd.equal_f32s(value, value));
            let wins = simd.or_m32s(simd.greater_than_f32s(value, best.value), is_nan);
            best.value = simd.select_f32s(wins, value, best.value);
            best.centred = simd.select_f32s(wins, centred, best.centred);
            best.tap = simd.select_u32s(wins, simd.splat_u32s(tap as u32), best.tap);
        }
        best
    }

    /// `values`, or zero where the ReLU shuts `before` off.
    #[inline(always)]
    fn gate(self, relu: bool, before: S::f32s, values: S::f32s) -> S::f32s {
        let zero = self.simd.splat_f32s(0.0);
        if relu {
            self.simd.select_f32s(self.simd.less_than_or_equal_f32s(before, zero), zero, values)
        } else {
            values
        }
    }

    #[inline(always)]
    unsafe fn run(self, pass: &Pass, run: &Run, taps: &[usize], job: &mut Job) {
        let (simd, channels, zero) = (self.simd, pass.windows.channels, self.simd.splat_f32s(0.0));
        let (input, relu) = (pass.input, pass.relu);
        match (job, run.output) {
            (&mut Job::Forward { output }, Some(first)) => {
                for window in 0..run.count {
                    let value =
                        unsafe { self.maximum(input, run.input + window * run.step, taps) }.value;
                    unsafe {
                        self.write(output, first + window * channels, self.gate(relu, value, value))
                    };
                }
            }
            (Job::Sums { gradient, sums }, Some(first)) => {
                let (of_plain, of_centred) = sums.split_at_mut(channels);
                let mut of_run = [zero; 2];
                for start in (0..run.count).step_by(SUMMED_IN_TURN) {
                    let (mut plain, mut centred) = (zero, zero);
                    for window in start..run.count.min(start + SUMMED_IN_TURN) {
                        let best =
                            unsafe { self.maximum(input, run.input + window * run.step, taps) };
                        let passed = self.gate(relu, best.value, unsafe {
                            self.read(*gradient, first + window * channels)
                        });
                        plain = simd.add_f32s(plain, passed);
                        centred = simd.mul_add_e_f32s(passed, best.centred, centred);
                    }
                    of_run = [simd.add_f32s(of_run[0], plain), simd.add_f32s(of_run[1], centred)];
                }
                for (totals, sum) in [of_plain, of_centred].into_iter().zip(of_run) {
                    let total = &mut totals[self.first..];
                    store(simd, total, simd.add_f32s(load(simd, total), sum));
                }
            }
            (&mut Job::Backward { gradient, dense, target }, first) => {
                let (slope, level) =
                    (load(simd, &dense[0][self.first..]), load(simd, &dense[1][self.first..]));
                for window in 0..run.count {
                    let at = run.input + window * run.step;
                    let (mut passed, mut winner) = (zero, simd.splat_u32s(0));
                    if let Some(first) = first {
                        let best = unsafe { self.maximum(input, at, taps) };
                        let arrived = unsafe { self.read(gradient, first + window * channels) };
                        (passed, winner) = (
                            simd.mul_f32s(self.gate(relu, best.value, arrived), self.scale),
                            best.tap,
                        );
                    }
                    for (tap, offset) in taps.iter().enumerate() {
                        let centred =
                            simd.sub_f32s(unsafe { self.read(input, at + offset) }, self.mean);
                        let own = simd.select_f32s(
                            simd.equal_u32s(winner, simd.splat_u32s(tap as u32)),
                            passed,
                            zero,
                        );
                        unsafe {
                            self.write(
                                target,
                                at + offset,
                                simd.add_f32s(simd.mul_add_e_f32s(slope, centred, level), own),
                            )
                        };
                    }
                }
            }
            (_, None) => {}
        }
    }
}

vectorized! {
    fn walk<'a, S>(simd, pass: &'a Pass<'a>, range: Range<usize>, job: Job<'a>) {
        let (mut range, mut job, mut cut) = (range, job, Vec::new());
        assert!(range.end <= pass.windows.count());
        let channels = pass.windows.channels;
        // Short runs stay in the first-level cache while each vector of channels goes over them.
        let longest = (2048 / pass.windows.floats()).max(4);
        loop {
            let mut near = range.start..range.end.min(range.start + longest);
            let Some(run) = pass.windows.next_run(&mut near) else { break };
            range.start = near.start;
            if run.output.is_none() {
                pass.windows.cut_taps(&run, &mut cut);
            }
            let taps = if run.output.is_some() { &pass.windows.taps } else { &cut };
            for first in (0..channels).step_by(S::F32_LANES) {
                // SAFETY: by the invariant.
                unsafe {
                    match (first + S::F32_LANES <= channels, &taps[..]) {
                        // Spelling out the commonest windows lets their loops unroll.
                        (true, &[_]) => Lanes::<S, true>::new(simd, pass.affine, first).run(pass, &run, &[0], &mut job),
                        (true, &[_, b]) => Lanes::<S, true>::new(simd, pass.affine, first).run(pass, &run, &[0, b], &mut job),
                        (true, _) => Lanes::<S, true>::new(simd, pass.affine, first).run(pass, &run, taps, &mut job),
                        (false, _) => Lanes::<S, false>::new(simd, pass.affine, first).run(pass, &run, taps, &mut job),
                    }
                }
            }
        }
    }
}
