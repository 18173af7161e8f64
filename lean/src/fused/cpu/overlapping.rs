//! Max-pooling of normalised values in windows that overlap, leave gaps or reach into padding.

use super::kernels::Affine;
use crate::cpu::buffer::Buffer;
use crate::cpu::tasks;
use crate::cpu::vector::{load, store, vectorized};
use crate::fused::window::Window;
use crate::shape::elements;
use pulp::Simd;
use std::hint::select_unpredictable;
use std::ops::Range;

/// With fewer channels, a partly filled vector is slower than plain code.
const VECTOR_FROM: usize = 4;

pub(super) struct Pool<'a> {
    pub window: Window,
    pub input: [usize; 5],
    pub affine: &'a Affine,
    pub relu: bool,
}

impl Pool<'_> {
    /// The part of a window that lies inside the input, along one of the three axes.
    #[inline(always)]
    fn span(&self, axis: usize, window: usize) -> Range<usize> {
        let (start, padding) = (window * self.window.stride[axis], self.window.padding[axis]);
        start.saturating_sub(padding)
            ..(start + self.window.kernel[axis] - padding).min(self.input[2 + axis])
    }

    /// Where in a sample the lines start that a row of windows covers, in positions.
    #[inline(always)]
    fn lines(&self, depth: usize, height: usize, lines: &mut Vec<usize>) {
        lines.clear();
        for d in self.span(0, depth) {
            lines.extend(self.span(1, height).map(|h| (d * self.input[3] + h) * self.input[4]));
        }
    }

    fn per_sample(&self) -> [usize; 2] {
        [self.input, self.window.output(self.input)].map(|dims| elements(dims) / dims[0])
    }

    pub fn forward(&self, x: &[f32]) -> Buffer {
        let [inputs, outputs] = self.per_sample();
        let mut y = Buffer::zeroed(self.input[0] * outputs);
        tasks::each(x.len(), x.chunks(inputs).zip(y.chunks_mut(outputs)), |(x, y)| {
            of_sample(self, x, &[], y)
        });
        y
    }

    /// The gradient of the normalised values.
    pub fn backward(&self, x: &[f32], gradient: &[f32]) -> Buffer {
        let [inputs, outputs] = self.per_sample();
        let mut sums = Buffer::zeroed(x.len());
        let samples = x.chunks(inputs).zip(gradient.chunks(outputs)).zip(sums.chunks_mut(inputs));
        tasks::each(x.len(), samples, |((x, gradient), sums)| of_sample(self, x, gradient, sums));
        sums
    }
}

vectorized! {
    fn of_sample<'a, S>(simd, pool: &'a Pool<'a>, x: &'a [f32], gradient: &'a [f32], out: &'a mut [f32]) {
        match pool.input[1] {
            VECTOR_FROM.. => each_window(simd, pool, x, gradient, out),
            _ => each_value(pool, x, gradient, out),
        }
    }
}

/// Writes the maxima, or else adds each one's `gradient` where it came from. The first of equal
/// values wins, and a NaN beats everything before it.
#[inline(always)]
fn each_window<S: Simd>(simd: S, pool: &Pool, x: &[f32], gradient: &[f32], out: &mut [f32]) {
    let ([_, channels, depth, height, width], Affine { mean, scale, shift }) =
        (pool.window.output(pool.input), pool.affine);
    let (zero, mut lines) = (simd.splat_f32s(0.0), Vec::new());
    for row in 0..depth * height {
        pool.lines(row / height, row % height, &mut lines);
        for column in 0..width {
            let (window, span) = (row * width + column, pool.span(2, column));
            for c in (0..channels).step_by(S::F32_LANES) {
                let (mean, scale, shift) =
                    (load(simd, &mean[c..]), load(simd, &scale[c..]), load(simd, &shift[c..]));
                let (mut best, mut winner) =
                    (simd.splat_f32s(f32::NEG_INFINITY), simd.splat_u32s(0));
                let mut tap = 0;
                for line in &lines {
                    for w in span.clone() {
                        let value =
                            simd.sub_f32s(load(simd, &x[(line + w) * channels + c..]), mean);
                        let value = simd.mul_add_e_f32s(value, scale, shift);
                        let is_nan = simd.not_m32s(simd.equal_f32s(value, value));
                        let wins = simd.or_m32s(simd.greater_than_f32s(value, best), is_nan);
                        best = simd.select_f32s(wins, value, best);
                        winner = simd.select_u32s(wins, simd.splat_u32s(tap), winner);
                        tap += 1;
                    }
                }
                let own = window * channels + c..(window + 1) * channels;
                let mut passed =
                    if gradient.is_empty() { best } else { load(simd, &gradient[own.clone()]) };
                if pool.relu {
                    passed =
                        simd.select_f32s(simd.less_than_or_equal_f32s(best, zero), zero, passed);
                }
                if gradient.is_empty() {
                    store(simd, &mut out[own], passed);
                    continue;
                }
                let mut tap = 0;
                for line in &lines {
                    for w in span.clone() {
                        let sums = &mut out[(line + w) * channels..][c..channels];
                        let is_own = simd.equal_u32s(winner, simd.splat_u32s(tap));
                        let own = simd.select_f32s(is_own, passed, zero);
                        store(simd, sums, simd.add_f32s(load(simd, sums), own));
                        tap += 1;
                    }
                }
            }
        }
    }
}

/// An integer in the order of the floats, with every NaN on top. Those are compared without a branch.
#[inline(always)]
fn rank(value: f32) -> i32 {
    // The addition makes both zeros one.
    let bits = (value + 0.0).to_bits() as i32;
    select_unpredictable(value.is_nan(), i32::MAX, bits ^ ((bits >> 31) & i32::MAX))
}

/// [`each_window`], one channel at a time.
#[inline(always)]
fn each_value(pool: &Pool, x: &[f32], gradient: &[f32], out: &mut [f32]) {
    let ([_, channels, depth, height, width], mut lines) =
        (pool.window.output(pool.input), Vec::new());
    for row in 0..depth * height {
        pool.lines(row / height, row % height, &mut lines);
        for c in 0..channels {
            let Affine { mean, scale, shift } = pool.affine;
            let (mean, scale, shift) = (mean[c], scale[c], shift[c]);
            for column in 0..width {
                let (span, mut best) = (pool.span(2, column), (i32::MIN, 0));
                for line in &lines {
                    for w in span.clone() {
                        let at = (line + w) * channels + c;
                        let own = rank((x[at] - mean) * scale + shift);
                        let wins = (own > best.0) | (own == i32::MAX);
                        best = (own.max(best.0), select_unpredictable(wins, at, best.1));
                    }
                }
                let (value, own) =
                    ((x[best.1] - mean) * scale + shift, (row * width + column) * channels + c);
                let is_shut = pool.relu & (value <= 0.0);
                match gradient.get(own) {
                    Some(gradient) => out[best.1] += select_unpredictable(is_shut, 0.0, *gradient),
                    None => out[own] = select_unpredictable(is_shut, 0.0, value),
                }
            }
        }
    }
}
