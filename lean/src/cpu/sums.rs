//! Sums for each channel of a channels-last tensor.

use super::buffer::Buffer;
use super::flat::Flat;
use super::half;
use super::tasks;
use super::values::{Values, widening};
use super::vector::{LANES, vectorized};
use crate::device::{CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use crate::shape::pieces;
use burn::backend::TensorMetadata;
use burn::tensor::{DType, Tensor};

/// Floats in one task: short enough for `f32` sums.
pub(crate) const TASK: usize = 1 << 15;
const GROUPS: usize = 16;

fn per_group(count: usize, per_item: usize) -> usize {
    // A group's sums can be as large as four of its items.
    count.div_ceil(GROUPS).max(TASK.div_ceil(per_item)).max(count.div_ceil(2).min(8))
}

/// The bytes that [`totals`] allocates, as workspace and for its result.
pub(crate) fn scratch(count: usize, per_item: usize, channels: usize) -> u64 {
    let groups = count.div_ceil(per_group(count, per_item));
    let of_tasks = tasks::workers(count * per_item).min(groups) * size_of::<f32>();
    (2 * channels * (groups * size_of::<f64>() + of_tasks.max(size_of::<f64>()))) as u64
}

/// The bytes that the pieces of [`totals`] borrow to read one tensor.
pub(crate) fn reading(dtype: DType, len: usize, per_item: usize) -> u64 {
    widening(dtype, len, TASK.next_multiple_of(per_item))
}

/// Runs `sum` over `0..count` in pieces, and adds up the two sums per channel that each gives.
/// The pieces' order is fixed, so that threads do not change the rounding.
pub(crate) fn totals(
    count: usize,
    per_item: usize,
    channels: usize,
    sum: impl Fn(std::ops::Range<usize>, &mut [f32]) + Sync,
) -> [Vec<f64>; 2] {
    let (per_task, per_group) = (TASK.div_ceil(per_item), per_group(count, per_item));
    let mut groups = vec![0.0; count.div_ceil(per_group) * 2 * channels];
    let tasks = pieces(count, per_group).zip(groups.chunks_mut(2 * channels));
    tasks::each(count * per_item, tasks, |(group, totals)| {
        let mut sums = vec![0.0; 2 * channels];
        for piece in pieces(group.len(), per_task) {
            sums.fill(0.0);
            sum(group.start + piece.start..group.start + piece.end, &mut sums);
            totals.iter_mut().zip(&sums).for_each(|(total, sum)| *total += f64::from(*sum));
        }
    });
    let total = |at: usize| groups.iter().skip(at).step_by(2 * channels).sum();
    [(0..channels).map(total).collect(), (channels..2 * channels).map(total).collect()]
}

/// [`totals`] on this thread.
pub(crate) fn totals_in_turn(
    count: usize,
    per_item: usize,
    channels: usize,
    sum: impl Fn(std::ops::Range<usize>, &mut [f32]),
) -> [Vec<f64>; 2] {
    let (mut sums, mut totals) = (vec![0.0; 2 * channels], vec![0.0; 2 * channels]);
    for piece in pieces(count, TASK.div_ceil(per_item)) {
        sum(piece, &mut sums);
        totals
            .iter_mut()
            .zip(&mut sums)
            .for_each(|(total, sum)| *total += f64::from(std::mem::take(sum)));
    }
    let second = totals.split_off(channels);
    [totals, second]
}

/// Per channel, the sums of `x − centre` and of its square.
pub(crate) fn moments(x: Values, centre: &[f32]) -> [Vec<f64>; 2] {
    let channels = centre.len();
    totals(x.len() / channels, channels, channels, |rows, sums| {
        x.read(rows.start * channels..rows.end * channels, |rows| add_moments(rows, centre, sums));
    })
}

/// Per channel, the mean of a few rows. Squares that are centred on it do not cancel.
pub(crate) fn rough_means(rows: Values, channels: usize) -> Vec<f32> {
    let (count, mut means) = (rows.len() / channels, vec![0.0; channels]);
    let samples = count.min(31);
    for sample in 0..samples {
        let start = sample * count / samples * channels;
        rows.read(start..start + channels, |row| {
            means.iter_mut().zip(row).for_each(|(sum, value)| *sum += value)
        });
    }
    means.iter_mut().for_each(|mean| *mean /= samples as f32);
    means
}

/// Sums over every axis but the second.
struct ChannelSums;

impl CpuKernel for ChannelSums {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype());
        let (channels, len) = (shape[1], shape.num_elements());
        Needs {
            scratch_before: scratch(len / channels, channels, channels)
                + reading(dtype, len, channels)
                + (channels * size_of::<f32>()) as u64,
            ..Output::floats(channels).into()
        }
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [x] = exactly(inputs);
        let (channels, x) = (x.shape()[1], Flat::stored(x, Storage::ChannelsLast));
        let [sums, _] = moments(x.all(), &vec![0.0; channels]);
        vec![Buffer::vector(sums.into_iter()).into_dispatch()]
    }
}

pub(crate) fn channel_sums<const D: usize>(x: &Tensor<D>) -> Tensor<1> {
    half::cast(
        Tensor::from_dispatch(ChannelSums.launch_one([x.clone().into_dispatch()])),
        x.dtype(),
    )
}

/// Adds up, per channel, `x − centre` and its square.
pub(crate) fn add_moments(rows: &[f32], centre: &[f32], sums: &mut [f32]) {
    const LONGEST: usize = 64 * LANES;
    // Short rows are taken together, as whole vectors.
    let (channels, line) = (centre.len(), centre.len() * LANES);
    if line > LONGEST || rows.len() < 8 * line {
        return add_lines(rows, centre, sums);
    }
    let (mut centres, mut of_line) = ([0.0; LONGEST], [0.0; 2 * LONGEST]);
    centres[..line].chunks_mut(channels).for_each(|own| own.copy_from_slice(centre));
    add_lines(rows, &centres[..line], &mut of_line[..2 * line]);
    for (sums, of_line) in sums.chunks_mut(channels).zip(of_line.chunks(line)) {
        for row in of_line.chunks(channels) {
            sums.iter_mut().zip(row).for_each(|(sum, part)| *sum += part);
        }
    }
}

vectorized! {
    /// A last line may be short.
    fn add_lines<'a, S>(_simd, values: &'a [f32], centre: &'a [f32], sums: &'a mut [f32]) {
        let len = centre.len();
        let (plain, squares) = sums.split_at_mut(len);
        let (squares, blocks) = (&mut squares[..len], values.chunks_exact(4 * len));
        for line in blocks.remainder().chunks(len) {
            for at in 0..line.len().min(len) {
                let centred = line[at] - centre[at];
                plain[at] += centred;
                squares[at] += centred * centred;
            }
        }
        for block in blocks {
            let lines = [&block[..len], &block[len..][..len], &block[2 * len..][..len], &block[3 * len..][..len]];
            for at in 0..len {
                let (a, b) = (lines[0][at] - centre[at], lines[1][at] - centre[at]);
                let (c, d) = (lines[2][at] - centre[at], lines[3][at] - centre[at]);
                plain[at] += (a + b) + (c + d);
                squares[at] += (a * a + b * b) + (c * c + d * d);
            }
        }
    }
}
