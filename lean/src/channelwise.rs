//! `activation((x − mean) · scale + shift)` for each channel of channels-last values, and its
//! gradients: what batch norm and group norm share on the CPU.

use crate::activation::Activation;
use crate::cpu::vector::{LANES, load, store, vectorized};

/// Rows are taken together until they have so many floats. That fills the vectors whatever the
/// channels, and keeps each running sum short.
const LEAST_LINE: usize = 512;

pub(crate) fn line(channels: usize) -> usize {
    let whole = LANES >> channels.trailing_zeros().min(LANES.ilog2());
    channels
        * if channels >= LEAST_LINE {
            1
        } else {
            LEAST_LINE.div_ceil(channels).next_multiple_of(whole)
        }
}

/// One value for each channel, repeated to fill a line.
pub(crate) fn along_line(values: Vec<f32>) -> Vec<f32> {
    match line(values.len()) / values.len() {
        1 => values,
        rows => values.repeat(rows),
    }
}

/// The sums of a line's places, by channel.
pub(crate) fn by_channel<T: Copy + Into<f64>>(sums: &[T], channels: usize) -> Vec<f64> {
    (0..channels)
        .map(|c| sums[c..].iter().step_by(channels).map(|sum| (*sum).into()).sum())
        .collect()
}

/// Each of its vectors is a line long. The slices that its methods take start at a line.
pub(crate) struct Channelwise {
    mean: Vec<f32>,
    scale: Vec<f32>,
    shift: Vec<f32>,
    activation: Option<Activation>,
}

impl Channelwise {
    pub fn new(mean_scale_shift: [Vec<f32>; 3], activation: Option<Activation>) -> Self {
        let [mean, scale, shift] = mean_scale_shift.map(along_line);
        Self { mean, scale, shift, activation }
    }

    pub fn line(&self) -> usize {
        self.mean.len()
    }

    /// In place. `residual` is added before the activation, unless it is empty.
    pub fn forward(&self, values: &mut [f32], residual: &[f32]) {
        forward(self, values, residual);
    }

    /// Adds, for each place in a line, the gradient before the activation and then that times `x − mean`.
    pub fn add_sums(&self, x: &[f32], gradient: &[f32], sums: &mut [f32]) {
        add_sums(self, x, gradient, sums);
    }

    /// Writes `scale · gradient + slope · (x − mean) + level` over `own`, which is either `x` or
    /// the gradient at the output. `other` is the other one.
    pub fn backward(
        &self,
        own: &mut [f32],
        is_x: bool,
        other: &[f32],
        slope_level: &[Vec<f32>; 2],
    ) {
        backward(self, own, is_x, other, slope_level);
    }
}

vectorized! {
    fn forward<'a, S>(simd, of: &'a Channelwise, values: &'a mut [f32], residual: &'a [f32]) {
        for (number, line) in values.chunks_mut(of.line()).enumerate() {
            for (at, values) in (0..).step_by(S::F32_LANES).zip(line.chunks_mut(S::F32_LANES)) {
                let centred = simd.sub_f32s(load(simd, values), load(simd, &of.mean[at..]));
                let mut y = simd.mul_add_e_f32s(centred, load(simd, &of.scale[at..]), load(simd, &of.shift[at..]));
                if !residual.is_empty() {
                    y = simd.add_f32s(y, load(simd, &residual[number * of.line() + at..]));
                }
                if let Some(activation) = of.activation {
                    y = activation.value(simd, y);
                }
                store(simd, values, y);
            }
        }
    }
}

vectorized! {
    fn add_sums<'a, S>(simd, of: &'a Channelwise, x: &'a [f32], gradient: &'a [f32], sums: &'a mut [f32]) {
        let (of_plain, of_centred) = sums.split_at_mut(of.line());
        for (x, gradient) in x.chunks(of.line()).zip(gradient.chunks(of.line())) {
            for at in (0..x.len()).step_by(S::F32_LANES) {
                let centred = simd.sub_f32s(load(simd, &x[at..]), load(simd, &of.mean[at..]));
                let mut passed = load(simd, &gradient[at..x.len()]);
                if let Some(activation) = of.activation {
                    let y = simd.mul_add_e_f32s(centred, load(simd, &of.scale[at..]), load(simd, &of.shift[at..]));
                    passed = activation.passed(simd, y, passed);
                }
                let (plain, weighted) = (&mut of_plain[at..], &mut of_centred[at..]);
                store(simd, plain, simd.add_f32s(load(simd, plain), passed));
                store(simd, weighted, simd.mul_add_e_f32s(passed, centred, load(simd, weighted)));
            }
        }
    }
}

vectorized! {
    fn backward<'a, S>(simd, of: &'a Channelwise, own: &'a mut [f32], is_x: bool, other: &'a [f32], slope_level: &'a [Vec<f32>; 2]) {
        let [slope, level] = slope_level;
        for (own, other) in own.chunks_mut(of.line()).zip(other.chunks(of.line())) {
            for (at, own) in (0..).step_by(S::F32_LANES).zip(own.chunks_mut(S::F32_LANES)) {
                let both = (load(simd, own), load(simd, &other[at..]));
                let (x, mut passed) = if is_x { both } else { (both.1, both.0) };
                let (centred, scale) = (simd.sub_f32s(x, load(simd, &of.mean[at..])), load(simd, &of.scale[at..]));
                if let Some(activation) = of.activation {
                    passed = activation.passed(simd, simd.mul_add_e_f32s(centred, scale, load(simd, &of.shift[at..])), passed);
                }
                let dense = simd.mul_add_e_f32s(load(simd, &slope[at..]), centred, load(simd, &level[at..]));
                store(simd, own, simd.mul_add_e_f32s(passed, scale, dense));
            }
        }
    }
}
