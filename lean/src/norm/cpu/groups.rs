//! The CPU kernels of group norm, on channels-last samples.

use super::scale_and_shift;
use crate::activation::channelwise::{Channelwise, along_line, by_channel, line, piece};
use crate::cpu::buffer::Buffer;
use crate::cpu::flat::Flat;
use crate::cpu::sums::{self, add_moments, rough_means};
use crate::cpu::tasks;
use crate::cpu::values::{Values, widening};
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use crate::shape::pieces;
use burn::backend::TensorMetadata;
use burn::tensor::DType;
use std::ops::Range;
use std::sync::OnceLock;

/// Each sample is set up on its own, which a small one does not pay for.
pub(super) fn supports(dims: &[usize]) -> bool {
    let positions: usize = dims[2..].iter().product();
    positions >= 16 && positions * dims[1] >= 2048
}

/// Whether the threads share each sample. It is too large for a cache anyway, and there may be only one.
fn is_shared(len: usize, channels: usize) -> bool {
    len >= 1 << 19 && len >= 256 * channels
}

struct Sample<'a> {
    x: Values<'a>,
    channels: usize,
    per_group: usize,
}

impl Sample<'_> {
    /// Two sums for each of `width` places, over ranges of the sample that start at a multiple of that.
    fn totals(&self, width: usize, sum: impl Fn(Range<usize>, &mut [f32]) + Sync) -> [Vec<f64>; 2] {
        let (len, count) = (self.x.len(), self.x.len().div_ceil(width));
        let sum = |own: Range<usize>, sums: &mut [f32]| {
            sum(own.start * width..len.min(own.end * width), sums)
        };
        match is_shared(len, self.channels) {
            true => sums::totals(count, width, width, sum),
            false => sums::totals_in_turn(count, width, width, sum),
        }
    }

    /// By channel, the sums of `factor` and of that times `x − mean`.
    fn sums(&self, mean: &[f32], factor: Values) -> [Vec<f64>; 2] {
        let unused = || vec![0.0; self.channels];
        let of = Channelwise::new([mean.to_vec(), unused(), unused()], None);
        self.totals(of.line(), |own, sums| {
            self.x.read(own.clone(), |x| factor.read(own, |factor| of.add_sums(x, factor, sums)))
        })
        .map(|totals| by_channel(&totals, self.channels))
    }

    /// For each channel, the mean over its group of what has these sums.
    fn group_means(&self, sums: &[f64]) -> Vec<f64> {
        let count = (self.x.len() / self.channels * self.per_group) as f64;
        let mean =
            |group: &[f64]| std::iter::repeat_n(group.iter().sum::<f64>() / count, self.per_group);
        sums.chunks(self.per_group).flat_map(mean).collect()
    }

    /// The means, and one over the deviations.
    fn statistics(&self, epsilon: f64) -> [Vec<f32>; 2] {
        let centre = rough_means(self.x, self.channels);
        let [sums, squares] = self
            .totals(self.channels, |own, sums| self.x.read(own, |x| add_moments(x, &centre, sums)));
        let positions = (self.x.len() / self.channels) as f64;
        let plain = |c: usize| sums[c] + positions * f64::from(centre[c]);
        let mean = self.group_means(&Vec::from_iter((0..self.channels).map(plain)));
        let centred = |c: usize| {
            let offset = f64::from(centre[c]) - mean[c];
            squares[c] + offset * (2.0 * sums[c] + positions * offset)
        };
        let variance = self.group_means(&Vec::from_iter((0..self.channels).map(centred)));
        // Not `max`, which would swallow a NaN.
        let inverse = |variance: f64| (variance.clamp(0.0, f64::INFINITY) + epsilon).sqrt().recip();
        [narrow(mean), narrow(variance.into_iter().map(inverse))]
    }
}

/// Lets `change` rewrite each sample, whole or in pieces, with what `prepare` finds in it. Both are told where they start.
fn rewrite<P: Sync>(
    own: Flat,
    [per_sample, channels]: [usize; 2],
    prepare: impl Fn(usize, Values) -> P + Sync,
    change: impl Fn(&P, usize, &mut [f32]) + Sync,
) -> Raw {
    if !is_shared(per_sample, channels) {
        return own.rewrite(per_sample, |start, own| {
            change(&prepare(start, Values::Full(own)), start, own)
        });
    }
    let samples = pieces(own.len(), per_sample);
    let found = Vec::from_iter(samples.map(|sample| prepare(sample.start, own.all().at(sample))));
    own.rewrite(piece(channels), |start, own| {
        let next = (start / per_sample + 1) * per_sample;
        let (first, second) = own.split_at_mut(own.len().min(next - start));
        for (start, own) in [(start, first), (next, second)] {
            if !own.is_empty() {
                change(&found[start / per_sample], start, own);
            }
        }
    })
}

fn narrow(values: impl IntoIterator<Item = f64>) -> Vec<f32> {
    values.into_iter().map(|value| value as f32).collect()
}

fn normalisation([mean, inverse]: &[Vec<f32>; 2], [scale, shift]: &[Vec<f32>; 2]) -> Channelwise {
    let scale = scale.iter().zip(inverse).map(|(scale, inverse)| scale * inverse);
    Channelwise::new([mean.clone(), scale.collect(), shift.clone()], None)
}

/// Of a pass that reads so many `tensors`.
fn scratch(shape: &[usize], dtype: DType, tensors: u64) -> u64 {
    let (len, line) = (shape[1..].iter().product::<usize>(), line(shape[1]));
    let bytes = |lines: usize| (lines * line * size_of::<f32>()) as u64;
    match is_shared(len, shape[1]) {
        true => {
            bytes(5 * shape[0] + 4)
                + sums::scratch(len.div_ceil(line), line, line)
                + tensors * sums::reading(dtype, len, line)
        }
        false => {
            bytes(16 * tasks::workers(len * shape[0]).min(shape[0]))
                + tensors * widening(dtype, len * shape[0], len)
        }
    }
}

pub(super) struct Forward {
    pub groups: usize,
    pub epsilon: f64,
}

impl CpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype());
        Needs {
            scratch: scratch(&shape, dtype, 1),
            ..Needs::rewriting(0, &shape, &[Access::Packed])
        }
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let (weights, [x]) = (inputs.split_off(1), exactly(inputs));
        let shape = x.shape();
        let (channels, per_sample) = (shape[1], shape.num_elements() / shape[0]);
        let weights = scale_and_shift(&weights, channels);
        let prepare = |_, x: Values| {
            let sample = Sample { x, channels, per_group: channels / self.groups };
            normalisation(&sample.statistics(self.epsilon), &weights)
        };
        let x = Flat::stored(x, Storage::ChannelsLast);
        vec![rewrite(x, [per_sample, channels], prepare, |of, _, x| of.forward(x, &[]))]
    }
}

pub(super) struct Backward {
    pub groups: usize,
    pub epsilon: f64,
}

impl CpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype());
        let mut needs = Needs::rewriting(1, &shape, &[Access::Packed, Access::AsFirst]);
        needs.outputs.extend(inputs[2..].iter().map(|_| Output::floats(shape[1])));
        let per_sample_gradients = (shape[0] * 2 * shape[1] * size_of::<f32>()) as u64;
        Needs { scratch: scratch(&shape, dtype, 2) + per_sample_gradients, ..needs }
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let Self { groups, epsilon } = self;
        let (weights, [x, gradient]) = (inputs.split_off(2), exactly(inputs));
        let (shape, weight_count) = (x.shape(), weights.len());
        let (channels, per_sample) = (shape[1], shape.num_elements() / shape[0]);
        let (x, weights) =
            (Flat::stored(x, Storage::ChannelsLast), scale_and_shift(&weights, channels));
        let of_weights = vec![OnceLock::<[Vec<f32>; 2]>::new(); shape[0]];
        let prepare = |start: usize, gradient: Values| {
            let sample = Sample {
                x: x.all().at(start..start + per_sample),
                channels,
                per_group: channels / groups,
            };
            let statistics = sample.statistics(epsilon);
            let ([plain, centred], inverse) =
                (sample.sums(&statistics[0], gradient), &statistics[1]);
            // Through the statistics, every input also gets `slope · (x − mean) + level`.
            let through = |sums: &[f64], power: i32| {
                let scaled = Vec::from_iter(
                    sums.iter().zip(&weights[0]).map(|(sum, scale)| sum * f64::from(*scale)),
                );
                let means = sample.group_means(&scaled).into_iter().zip(inverse);
                along_line(narrow(
                    means.map(|(mean, inverse)| -mean * f64::from(*inverse).powi(power)),
                ))
            };
            let slope_level = [through(&centred, 3), through(&plain, 1)];
            let of_scale =
                centred.iter().zip(inverse).map(|(sum, inverse)| sum * f64::from(*inverse));
            of_weights[start / per_sample].get_or_init(|| [narrow(of_scale), narrow(plain)]);
            (normalisation(&statistics, &weights), slope_level)
        };
        let (gradient, sizes) = (x.alike(gradient), [per_sample, channels]);
        let of_x = rewrite(gradient, sizes, prepare, |(of, slope_level), start, gradient| {
            x.read(start, gradient.len(), |x| of.backward(gradient, false, x, slope_level))
        });
        let total = |weight: usize| {
            let sum = |c: usize| {
                of_weights.iter().flat_map(OnceLock::get).map(|own| f64::from(own[weight][c])).sum()
            };
            Buffer::vector((0..channels).map(sum)).into_dispatch()
        };
        [of_x].into_iter().chain((0..weight_count).map(total)).collect()
    }
}
