//! The CPU kernel of the global average.

use crate::cpu::math::sum;
use crate::cpu::sums::{self, TASK, add_moments};
use crate::cpu::vector::vectorized;
use crate::cpu::{buffer::Buffer, flat::Flat, tasks};
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use crate::shape::pieces;
use burn::backend::TensorMetadata;
use burn::tensor::DType;
use std::ops::Range;

/// The mean over each sample's positions, in `f32`.
pub(super) struct GlobalAverage;

impl CpuKernel for GlobalAverage {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let (dims, dtype) = (inputs[0].shape(), inputs[0].dtype());
        let (len, channels) = (dims.num_elements(), dims[1]);
        let workers = tasks::workers(len).min(dims[0]);
        Needs {
            access: vec![Access::Packed],
            scratch: ((1 + 4 * workers) * channels * size_of::<f32>()) as u64
                + sums::reading(dtype, len, channels),
            ..Output { dtype: Some(DType::F32), ..Output::new(&dims[..2], Storage::RowMajor) }
                .into()
        }
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [x] = exactly(inputs);
        let dims @ [batch, channels] = [0, 1].map(|axis| x.shape()[axis]);
        let (x, mut means) = (Flat::packed(x), Buffer::zeroed(batch * channels));
        match x.storage() {
            Storage::ChannelsLast => by_channel(&x, dims, &mut means),
            _ => by_plane(&x, &mut means),
        }
        vec![means.into_row_major(dims).into_dispatch()]
    }
}

vectorized! {
    fn row_means<'a, S>(simd, rows: &'a [f32], len: usize, means: &'a mut [f32]) {
        for (row, mean) in rows.chunks(len).zip(means) {
            // A long sum of like values rounds the same way at every term.
            let mut total = 0.0;
            for piece in row.chunks(64 * S::F32_LANES) {
                total += f64::from(sum(simd, piece));
            }
            *mean = total as f32 / len as f32;
        }
    }
}

fn by_plane(x: &Flat, means: &mut [f32]) {
    let plane = x.len() / means.len();
    let at_once = (TASK / plane).max(1);
    tasks::each(x.len(), means.chunks_mut(at_once).enumerate(), |(task, means)| {
        let start = task * at_once * plane;
        if plane <= TASK {
            return x.read(start, means.len() * plane, |rows| row_means(rows, plane, means));
        }
        let share = |own: Range<usize>| {
            let mut mean = [0.0];
            x.read(start + own.start, own.len(), |row| row_means(row, row.len(), &mut mean));
            f64::from(mean[0]) * own.len() as f64
        };
        means[0] = (pieces(plane, TASK).map(share).sum::<f64>() / plane as f64) as f32;
    });
}

fn by_channel(x: &Flat, [batch, channels]: [usize; 2], means: &mut [f32]) {
    let (per_sample, zeros) = (x.len() / batch, vec![0.0; channels]);
    let (at_once, piece) = (TASK.div_ceil(per_sample), TASK.next_multiple_of(channels));
    let blocks = pieces(batch, at_once).zip(means.chunks_mut(at_once * channels));
    tasks::each(x.len(), blocks, |(samples, means)| {
        let (mut sums, mut totals, x) = (vec![0.0; 2 * channels], vec![0.0; channels], x.all());
        for (sample, means) in samples.zip(means.chunks_mut(channels)) {
            let sample = x.at(sample * per_sample..(sample + 1) * per_sample);
            for rows in pieces(per_sample, piece) {
                sums.fill(0.0);
                sample.read(rows, |rows| add_moments(rows, &zeros, &mut sums));
                totals.iter_mut().zip(&sums).for_each(|(total, sum)| *total += f64::from(*sum));
            }
            for (mean, total) in means.iter_mut().zip(&mut totals) {
                *mean = (std::mem::take(total) / (per_sample / channels) as f64) as f32;
            }
        }
    });
}
