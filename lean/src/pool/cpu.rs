//! The CPU kernel of the global average.

use crate::cpu::sums::{TASK, add_moments};
use crate::cpu::{buffer::Buffer, tasks, view::View};
use crate::device::{self, Needs, Output, Storage};
use burn::tensor::Tensor;

/// Of a channels-last tensor, over each sample's positions.
pub(super) fn sample_means<const D: usize>(x: Tensor<D>) -> Tensor<2> {
    let (dims, len) = (x.dims(), x.shape().num_elements());
    let needs = || Needs {
        scratch: ((1 + 4 * tasks::workers(len).min(dims[0])) * dims[1] * size_of::<f32>()) as u64,
        ..Output::new(&dims[..2], Storage::RowMajor).into()
    };
    device::launch(x, needs, means)
}

fn means<const D: usize>(x: Tensor<D>) -> Tensor<2> {
    let x = View::of(x);
    let ([batch, channels, ..], values) = (x.dims, &x.values()[..x.len()]);
    let (per_sample, zeros) = (x.len() / batch, vec![0.0; channels]);
    let (at_once, piece) = (TASK.div_ceil(per_sample), TASK.next_multiple_of(channels));
    let mut means = Buffer::zeroed(batch * channels);
    let blocks = values.chunks(at_once * per_sample).zip(means.chunks_mut(at_once * channels));
    tasks::each(x.len(), blocks, |(samples, means)| {
        let (mut sums, mut totals) = (vec![0.0; 2 * channels], vec![0.0; channels]);
        for (sample, means) in samples.chunks(per_sample).zip(means.chunks_mut(channels)) {
            for rows in sample.chunks(piece) {
                sums.fill(0.0);
                add_moments(rows, &zeros, &mut sums);
                totals.iter_mut().zip(&sums).for_each(|(total, sum)| *total += f64::from(*sum));
            }
            for (mean, total) in means.iter_mut().zip(&mut totals) {
                *mean = (std::mem::take(total) / (per_sample / channels) as f64) as f32;
            }
        }
    });
    means.into_row_major([batch, channels])
}
