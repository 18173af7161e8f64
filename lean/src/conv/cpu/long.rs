//! A long 1D filter as dot products along its length, read in place.

use crate::conv::geometry::{Axis, Geometry};
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::tasks;
use crate::cpu::vector::{load, vectorized};
use crate::cpu::view::{Dense, View};
use crate::shape::{elements, of_rank, pieces};
use burn::tensor::Tensor;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Taps in one `f32` sum. Blocks are added in `f64`, so that a long filter keeps its digits.
const BLOCK: usize = 1 << 14;

fn line(view: &View, outer: usize, channel: usize) -> &[f32] {
    &view.values()[outer * view.strides[0] + channel * view.strides[1]..][..view.dims[4]]
}

/// Those of `taps` that meet the input at an output position, and the inputs that they meet.
fn overlap(axis: &Axis, position: usize, taps: &Range<usize>) -> (Range<usize>, Range<usize>) {
    let shift = (position * axis.stride) as isize - axis.padding;
    let input = |tap: usize| (tap as isize + shift).clamp(0, axis.input as isize);
    let inputs = input(taps.start)..input(taps.end);
    if inputs.is_empty() {
        return (taps.start..taps.start, 0..0);
    }
    (
        (inputs.start - shift) as usize..(inputs.end - shift) as usize,
        inputs.start as usize..inputs.end as usize,
    )
}

vectorized! {
    fn dot<'a, S>(simd, left: &'a [f32], right: &'a [f32]) -> f32 {
        let mut sums = [simd.splat_f32s(0.0); 4];
        let (lefts, rights) = (left.chunks_exact(4 * S::F32_LANES), right.chunks_exact(4 * S::F32_LANES));
        let mut total: f32 = lefts.remainder().iter().zip(rights.remainder()).map(|(a, b)| a * b).sum();
        for (left, right) in lefts.zip(rights) {
            for (at, sum) in sums.iter_mut().enumerate() {
                let at = at * S::F32_LANES;
                *sum = simd.mul_add_e_f32s(load(simd, &left[at..]), load(simd, &right[at..]), *sum);
            }
        }
        for sum in sums {
            total += simd.reduce_sum_f32s(sum);
        }
        total
    }
}

vectorized! {
    fn add_scaled<'a, S>(_simd, total: &'a mut [f32], factor: f32, values: &'a [f32]) {
        for (total, value) in total.iter_mut().zip(values) {
            *total += factor * value;
        }
    }
}

pub(crate) fn forward<const D: usize>(
    geometry: &Geometry,
    x: &Tensor<D>,
    weight: &Tensor<D>,
    bias: Option<&Tensor<1>>,
) -> Tensor<D> {
    let (x, weight, axis) =
        (View::of_lines(x.clone()), View::of_lines(weight.clone()), geometry.axes[2]);
    let bias = bias.cloned().map(Dense::of);
    let (len, outputs) = (elements(geometry.output()), geometry.channels_out);
    // With few outputs, each sum is itself shared out. The split follows the shapes and not the
    // threads, so that the rounding does too.
    let taps_per_part = axis.kernel.div_ceil(256usize.div_ceil(len)).max(BLOCK);
    let parts: Vec<_> = pieces(axis.kernel, taps_per_part).collect();
    let sum = |index: usize, part: &Range<usize>| {
        let (sample, output, position) =
            (index / (outputs * axis.output), index / axis.output % outputs, index % axis.output);
        let mut total = 0.0;
        for channel in 0..geometry.channels_in {
            for block in pieces(part.len(), BLOCK) {
                let (taps, inputs) =
                    overlap(&axis, position, &(part.start + block.start..part.start + block.end));
                total += f64::from(dot(
                    &line(&weight, output, channel)[taps],
                    &line(&x, sample, channel)[inputs],
                ));
            }
        }
        total
    };

    let (work, mut y) = (len * geometry.channels_in * axis.kernel, Buffer::zeroed(len));
    if let [whole] = &parts[..] {
        tasks::each(work, y.chunks_mut(16).enumerate(), |(chunk, values)| {
            (16 * chunk..).zip(values).for_each(|(index, value)| *value = sum(index, whole) as f32);
        });
    } else {
        let mut sums = vec![0.0; len * parts.len()];
        tasks::each(work, sums.iter_mut().enumerate(), |(at, total)| {
            *total = sum(at / parts.len(), &parts[at % parts.len()])
        });
        y.iter_mut()
            .zip(sums.chunks(parts.len()))
            .for_each(|(value, sums)| *value = sums.iter().sum::<f64>() as f32);
    }
    if let Some(bias) = bias {
        for (line, bias) in y.chunks_mut(axis.output).zip(bias.values().iter().cycle()) {
            line.iter_mut().for_each(|value| *value += bias);
        }
    }
    y.into_row_major(of_rank(geometry.output()))
}

pub(crate) fn weight_gradient<const D: usize>(
    geometry: &Geometry,
    x: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let (x, gradient, axis) =
        (View::of_lines(x.clone()), View::of(gradient.clone()), geometry.axes[2]);
    let len = elements(geometry.weight());
    let mut of_weight = Unwritten::new(len);
    let blocks = of_weight.slots().chunks_mut(axis.kernel).enumerate().flat_map(|(row, taps)| {
        taps.chunks_mut(BLOCK).enumerate().map(move |(block, sums)| (row, block * BLOCK, sums))
    });
    tasks::each(len * geometry.batch * axis.output, blocks, |(row, first, sums)| {
        let (output, channel) = (row / geometry.channels_in, row % geometry.channels_in);
        let [per_sample, per_output, .., per_position] = gradient.strides;
        sums.fill(MaybeUninit::new(0.0));
        // SAFETY: it has just been filled.
        let sums = unsafe { sums.assume_init_mut() };
        for (sample, position) in
            (0..geometry.batch).flat_map(|n| (0..axis.output).map(move |p| (n, p)))
        {
            let factor = gradient.values()
                [sample * per_sample + output * per_output + position * per_position];
            let (taps, inputs) = overlap(&axis, position, &(first..first + sums.len()));
            add_scaled(
                &mut sums[taps.start - first..taps.end - first],
                factor,
                &line(&x, sample, channel)[inputs],
            );
        }
    });
    // SAFETY: the blocks cover it.
    unsafe { of_weight.written() }.into_row_major(of_rank(geometry.weight()))
}
