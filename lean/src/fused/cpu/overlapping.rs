//! Max-pooling of normalised values in windows that overlap, leave gaps or reach into padding.

use super::kernels::Affine;
use crate::cpu::buffer::Buffer;
use crate::cpu::tasks;
use crate::cpu::vector::{load, store, vectorized};
use crate::fused::window::Window;
use crate::shape::elements;

pub(super) struct Pool<'a> {
    pub window: Window,
    pub input: [usize; 5],
    pub affine: &'a Affine,
    pub relu: bool,
}

impl Pool<'_> {
    /// Where in a sample each position of a window starts.
    fn taps(&self, output: [usize; 5], window: usize, taps: &mut Vec<usize>) {
        let place =
            [window / (output[3] * output[4]), window / output[4] % output[3], window % output[4]];
        let [depths, heights, widths] = std::array::from_fn(|axis| {
            let (start, padding) =
                (place[axis] * self.window.stride[axis], self.window.padding[axis]);
            start.saturating_sub(padding)
                ..(start + self.window.kernel[axis] - padding).min(self.input[2 + axis])
        });
        taps.clear();
        for d in depths {
            for h in heights.clone() {
                taps.extend(
                    widths
                        .clone()
                        .map(|w| ((d * self.input[3] + h) * self.input[4] + w) * self.input[1]),
                );
            }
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
    /// Writes the maxima, or else adds each one's `gradient` where it came from. The first of equal
    /// values wins, and a NaN beats everything.
    fn of_sample<'a, S>(simd, pool: &'a Pool<'a>, x: &'a [f32], gradient: &'a [f32], out: &'a mut [f32]) {
        let (output, Affine { mean, scale, shift }) = (pool.window.output(pool.input), pool.affine);
        let (channels, zero, mut taps) = (output[1], simd.splat_f32s(0.0), Vec::new());
        for window in 0..output[2] * output[3] * output[4] {
            pool.taps(output, window, &mut taps);
            for c in (0..channels).step_by(S::F32_LANES) {
                let (mean, scale, shift) = (load(simd, &mean[c..]), load(simd, &scale[c..]), load(simd, &shift[c..]));
                let (mut best, mut winner) = (simd.splat_f32s(f32::NEG_INFINITY), simd.splat_u32s(0));
                for (tap, at) in taps.iter().enumerate() {
                    let value = simd.mul_add_e_f32s(simd.sub_f32s(load(simd, &x[at + c..]), mean), scale, shift);
                    let wins = simd.or_m32s(simd.greater_than_f32s(value, best), simd.not_m32s(simd.equal_f32s(value, value)));
                    best = simd.select_f32s(wins, value, best);
                    winner = simd.select_u32s(wins, simd.splat_u32s(tap as u32), winner);
                }
                let own = window * channels + c..(window + 1) * channels;
                let mut passed = if gradient.is_empty() { best } else { load(simd, &gradient[own.clone()]) };
                if pool.relu {
                    passed = simd.select_f32s(simd.less_than_or_equal_f32s(best, zero), zero, passed);
                }
                if gradient.is_empty() {
                    store(simd, &mut out[own], passed);
                    continue;
                }
                for (tap, at) in taps.iter().enumerate() {
                    let (sums, is_own) = (&mut out[at + c..at + channels], simd.equal_u32s(winner, simd.splat_u32s(tap as u32)));
                    store(simd, sums, simd.add_f32s(load(simd, sums), simd.select_f32s(is_own, passed, zero)));
                }
            }
        }
    }
}
