//! The CPU kernels of group norm, on channels-last samples.

use super::Norm;
use crate::channelwise::{Channelwise, along_line, by_channel, line};
use crate::cpu::buffer::Buffer;
use crate::cpu::flat::Flat;
use crate::cpu::sums::{TASK, moments_in_turn};
use crate::cpu::tasks;
use crate::cpu::view::channels_last;
use crate::device::{self, Access, Needs, Output, Storage};
use crate::raw::Raw;
use burn::tensor::Tensor;
use std::sync::OnceLock;

/// Each sample is set up on its own, which a small one does not pay for.
pub(super) fn supports(dims: &[usize]) -> bool {
    let positions: usize = dims[2..].iter().product();
    dims.len() <= 5 && positions >= 16 && positions * dims[1] >= 2048
}

struct Sample<'a> {
    x: &'a [f32],
    channels: usize,
    per_group: usize,
}

impl Sample<'_> {
    /// By channel, the sums of `factor` and of that times `x − mean`.
    fn sums(&self, mean: &[f32], factor: &[f32]) -> [Vec<f64>; 2] {
        let unused = || vec![0.0; self.channels];
        let of = Channelwise::new([mean.to_vec(), unused(), unused()], None);
        let (mut sums, mut totals) = (vec![0.0; 2 * of.line()], vec![0.0; 2 * of.line()]);
        let piece = TASK.next_multiple_of(of.line());
        for (x, factor) in self.x.chunks(piece).zip(factor.chunks(piece)) {
            of.add_sums(x, factor, &mut sums);
            totals
                .iter_mut()
                .zip(&mut sums)
                .for_each(|(total, sum)| *total += f64::from(std::mem::take(sum)));
        }
        let (plain, centred) = totals.split_at(of.line());
        [plain, centred].map(|totals| by_channel(totals, self.channels))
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
        let mean_of =
            |values: &[f32], centre: &[f32]| self.group_means(&moments_in_turn(values, centre)[0]);
        let mean = narrow(mean_of(self.x, &vec![0.0; self.channels]));
        let [_, squares] = moments_in_turn(self.x, &mean);
        [
            mean,
            narrow(
                self.group_means(&squares)
                    .iter()
                    .map(|variance| (variance + epsilon).sqrt().recip()),
            ),
        ]
    }
}

fn narrow(values: impl IntoIterator<Item = f64>) -> Vec<f32> {
    values.into_iter().map(|value| value as f32).collect()
}

fn normalisation([mean, inverse]: &[Vec<f32>; 2], [scale, shift]: &[Vec<f32>; 2]) -> Channelwise {
    let scale = scale.iter().zip(inverse).map(|(scale, inverse)| scale * inverse);
    Channelwise::new([mean.clone(), scale.collect(), shift.clone()], None)
}

fn scratch(shape: &[usize]) -> u64 {
    (tasks::workers(shape.iter().product()).min(shape[0]) * 16 * line(shape[1]) * size_of::<f32>())
        as u64
}

pub(super) fn forward(norm: &Norm, groups: usize, x: Tensor<1>) -> Raw {
    let shape = x.shape();
    let (channels, per_sample) = (shape[1], shape.num_elements() / shape[0]);
    let needs =
        || Needs { scratch: scratch(&shape), ..Needs::rewriting(0, &shape, &[Access::Packed]) };
    device::launch_one([x.into_dispatch()], needs, |[x]| {
        let weights = norm.values(channels);
        Flat::stored(x, Storage::ChannelsLast).rewrite(per_sample, |_, x| {
            let statistics =
                Sample { x, channels, per_group: channels / groups }.statistics(norm.epsilon);
            normalisation(&statistics, &weights).forward(x, &[]);
        })
    })
}

/// The gradients of the input and of each weight.
pub(super) fn backward(norm: &Norm, groups: usize, x: Tensor<1>, gradient: Tensor<1>) -> Vec<Raw> {
    let shape = x.shape();
    let (channels, per_sample) = (shape[1], shape.num_elements() / shape[0]);
    let needs = || {
        let mut needs = Needs::rewriting(1, &shape, &[Access::Packed, Access::AsFirst]);
        needs
            .outputs
            .extend(norm.weights.iter().map(|_| Output::new(&[channels], Storage::RowMajor)));
        Needs {
            scratch: scratch(&shape) + (shape[0] * 2 * channels * size_of::<f32>()) as u64,
            ..needs
        }
    };
    device::launch_many(
        vec![x.into_dispatch(), channels_last(gradient).into_dispatch()],
        needs,
        |mut inputs| {
            let (x, weights) =
                (Flat::stored(inputs.remove(0), Storage::ChannelsLast), norm.values(channels));
            let of_weights = vec![OnceLock::<[Vec<f32>; 2]>::new(); shape[0]];
            let of_x = x.alike(inputs.remove(0)).rewrite(per_sample, |start, gradient| {
                let sample = Sample {
                    x: &x.values()[start..][..per_sample],
                    channels,
                    per_group: channels / groups,
                };
                let statistics = sample.statistics(norm.epsilon);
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
                normalisation(&statistics, &weights).backward(
                    gradient,
                    false,
                    sample.x,
                    &slope_level,
                );
                let of_scale =
                    centred.iter().zip(inverse).map(|(sum, inverse)| sum * f64::from(*inverse));
                of_weights[start / per_sample].get_or_init(|| [narrow(of_scale), narrow(plain)]);
            });
            let total = |weight: usize| {
                let sum = |c: usize| {
                    of_weights
                        .iter()
                        .flat_map(OnceLock::get)
                        .map(|own| f64::from(own[weight][c]))
                        .sum()
                };
                Buffer::vector((0..channels).map(sum)).into_dispatch()
            };
            [of_x].into_iter().chain((0..norm.weights.len()).map(total)).collect()
        },
    )
}
