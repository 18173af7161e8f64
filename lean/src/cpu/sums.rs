//! Sums for each channel of a channels-last tensor.

use super::buffer::Buffer;
use super::tasks;
use super::vector::{load, store, vectorized};
use super::view::View;
use crate::device::{self, Needs, Output, Storage};
use crate::shape::pieces;
use burn::tensor::Tensor;

/// Floats in one task: short enough for `f32` sums.
pub(crate) const TASK: usize = 1 << 15;
const GROUPS: usize = 16;

fn per_group(count: usize, per_item: usize) -> usize {
    count.div_ceil(GROUPS).max(TASK.div_ceil(per_item))
}

/// The bytes that [`totals`] borrows and returns.
pub(crate) fn scratch(count: usize, per_item: usize, channels: usize) -> u64 {
    let groups = count.div_ceil(per_group(count, per_item));
    let of_tasks = tasks::workers(count * per_item).min(groups) * size_of::<f32>();
    (2 * channels * (groups * size_of::<f64>() + of_tasks.max(size_of::<f64>()))) as u64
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

/// Per channel, the sums of `x − centre` and of its square.
pub(crate) fn moments(x: &View, centre: &[f32]) -> [Vec<f64>; 2] {
    let (values, channels) = (x.values(), x.dims[1]);
    totals(x.len() / channels, channels, channels, |rows, sums| {
        add_moments(&values[rows.start * channels..rows.end * channels], centre, sums);
    })
}

/// [`moments`] of some rows, on this thread.
pub(crate) fn moments_in_turn(rows: &[f32], centre: &[f32]) -> [Vec<f64>; 2] {
    let (mut sums, mut totals) = (vec![0.0; 2 * centre.len()], vec![0.0; 2 * centre.len()]);
    for rows in rows.chunks(TASK.next_multiple_of(centre.len())) {
        add_moments(rows, centre, &mut sums);
        totals
            .iter_mut()
            .zip(&mut sums)
            .for_each(|(total, sum)| *total += f64::from(std::mem::take(sum)));
    }
    let squares = totals.split_off(centre.len());
    [totals, squares]
}

pub(crate) fn channel_sums<const D: usize>(x: &Tensor<D>) -> Tensor<1> {
    let (channels, len) = (x.dims()[1], x.shape().num_elements());
    let needs = || Needs {
        scratch_before: scratch(len / channels, channels, channels) + 4 * channels as u64,
        ..Output::new(&[channels], Storage::RowMajor).into()
    };
    device::launch(x.clone(), needs, |x| {
        let [sums, _] = moments(&View::of(x), &vec![0.0; channels]);
        Buffer::vector(sums.into_iter())
    })
}

vectorized! {
    /// Adds up, per channel, `x − centre` and its square.
    pub(crate) fn add_moments<'a, S>(simd, rows: &'a [f32], centre: &'a [f32], sums: &'a mut [f32]) {
        let channels = centre.len();
        let (of_plain, of_squares) = sums.split_at_mut(channels);
        for rows in rows.chunks((2048 / channels).max(8) * channels) {
            for first in (0..channels).step_by(S::F32_LANES) {
                let centre = load(simd, &centre[first..]);
                let (mut plain, mut squares) = (simd.splat_f32s(0.0), simd.splat_f32s(0.0));
                // Lanes that run into the next row are never stored.
                for at in (first..rows.len()).step_by(channels) {
                    let centred = simd.sub_f32s(load(simd, &rows[at..]), centre);
                    plain = simd.add_f32s(plain, centred);
                    squares = simd.mul_add_e_f32s(centred, centred, squares);
                }
                for (total, sum) in [(&mut of_plain[first..], plain), (&mut of_squares[first..], squares)] {
                    store(simd, total, simd.add_f32s(load(simd, total), sum));
                }
            }
        }
    }
}
