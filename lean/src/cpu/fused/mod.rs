//! Batch norm, max-pool and ReLU in two passes each way, on channels-last tensors.
//!
//! Nothing but the input is kept: the backward pass finds each window's maximum again, and then
//! overwrites the input with its gradient.

mod kernels;
mod recorded;
mod windows;

use super::buffer::Buffer;
use super::is_captured;
use super::tasks::{self, Shared};
use super::vector::LANES;
use super::view::{Dense, View, channels_last};
use crate::conv::geometry::{elements, pieces};
use crate::fused::{Stage, Statistics};
use crate::graph::Flow;
use crate::pool::{Window, of_rank};
use burn::tensor::Tensor;
use kernels::{Affine, Pass};
use windows::Windows;

/// Floats in one task: short enough for `f32` sums.
const TASK: usize = 1 << 15;

/// Windows must not overlap, and must leave no gaps.
pub(crate) fn supports(window: &Window, input: [usize; 5]) -> bool {
    let output = window.output(input);
    let tiles = |axis: usize| window.stride[axis] == window.kernel[axis] || output[2 + axis] == 1;
    !input.contains(&0) && window.padding == [0; 3] && (0..3).all(tiles)
}

/// Runs `sum` over `0..count` in pieces, and adds up the two sums per channel that each gives.
/// The pieces' order is fixed, so that threads do not change the rounding.
fn totals(
    count: usize,
    per_item: usize,
    channels: usize,
    sum: impl Fn(std::ops::Range<usize>, &mut [f32]) + Sync,
) -> [Vec<f64>; 2] {
    const GROUPS: usize = 16;
    let per_task = TASK.div_ceil(per_item);
    let per_group = count.div_ceil(GROUPS).max(per_task);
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
fn moments(x: &View, centre: &[f32]) -> [Vec<f64>; 2] {
    let (values, channels) = (x.values(), x.dims[1]);
    totals(x.len() / channels, channels, channels, |rows, sums| {
        kernels::moments(&values[rows.start * channels..rows.end * channels], centre, sums);
    })
}

fn vector(values: impl ExactSizeIterator<Item = f64>) -> Tensor<1> {
    let mut buffer = Buffer::zeroed(values.len());
    buffer.iter_mut().zip(values).for_each(|(target, value)| *target = value as f32);
    let len = buffer.len();
    buffer.into_row_major([len])
}

/// Of a channels-last tensor.
pub(crate) fn channel_sums<const D: usize>(x: &Tensor<D>) -> Tensor<1> {
    if is_captured(x) {
        return recorded::reduction(x.clone(), [x.dims()[1]]);
    }
    let x = View::of(x.clone());
    let [sums, _] = moments(&x, &vec![0.0; x.dims[1]]);
    vector(sums.into_iter())
}

/// Of a channels-last tensor, over each sample's positions.
pub(crate) fn sample_means<const D: usize>(x: Tensor<D>) -> Tensor<2> {
    if is_captured(&x) {
        let dims = x.dims();
        return recorded::reduction(x, [dims[0], dims[1]]);
    }
    let x = View::of(x);
    let ([batch, channels, ..], values) = (x.dims, &x.values()[..x.len()]);
    let (per_sample, zeros) = (x.len() / batch, vec![0.0; channels]);
    let at_once = TASK.div_ceil(per_sample);
    let mut means = Buffer::zeroed(batch * channels);
    let blocks = values.chunks(at_once * per_sample).zip(means.chunks_mut(at_once * channels));
    tasks::each(x.len(), blocks, |(samples, means)| {
        let mut sums = vec![0.0; 2 * channels];
        for (sample, means) in samples.chunks(per_sample).zip(means.chunks_mut(channels)) {
            sums.fill(0.0);
            kernels::moments(sample, &zeros, &mut sums);
            means
                .iter_mut()
                .zip(&sums)
                .for_each(|(mean, sum)| *mean = sum / (per_sample / channels) as f32);
        }
    });
    means.into_row_major([batch, channels])
}

/// One pass, centred on the mean of a few rows so that the squares do not cancel.
fn statistics(x: &View) -> [Tensor<1>; 2] {
    let (values, channels) = (x.values(), x.dims[1]);
    let rows = x.len() / channels;
    let samples = rows.min(31);
    let estimate =
        |c: usize| (0..samples).map(|s| values[s * rows / samples * channels + c]).sum::<f32>();
    let centre: Vec<f32> = (0..channels).map(|c| estimate(c) / samples as f32).collect();
    let [sums, squares] = moments(x, &centre);
    let offset = |c: usize| sums[c] / rows as f64;
    // Not `max`, which would swallow a NaN.
    let variance =
        |c: usize| (squares[c] / rows as f64 - offset(c).powi(2)).clamp(0.0, f64::INFINITY);
    [
        vector((0..channels).map(|c| f64::from(centre[c]) + offset(c))),
        vector((0..channels).map(variance)),
    ]
}

/// The normalisation, and one over the standard deviation.
fn affine(stage: &Stage, batch: &Statistics, channels: usize) -> (Affine, Vec<f32>) {
    let statistics =
        stage.norm.as_ref().and_then(|norm| Some((norm, norm.fixed.as_ref().or(batch.as_ref())?)));
    let Some((norm, [mean, variance])) = statistics else {
        let affine = Affine {
            mean: vec![0.0; channels],
            scale: vec![1.0; channels],
            shift: vec![0.0; channels],
        };
        return (affine, Vec::new());
    };
    let [mean, variance, gamma, shift] =
        [mean, variance, &norm.gamma, &norm.beta].map(|t| Dense::of(t.clone()).values().to_vec());
    let inverse: Vec<f32> =
        variance.iter().map(|v| (f64::from(*v) + norm.epsilon).sqrt().recip() as f32).collect();
    (
        Affine { mean, scale: gamma.iter().zip(&inverse).map(|(g, i)| g * i).collect(), shift },
        inverse,
    )
}

fn uses_batch(stage: &Stage) -> bool {
    stage.norm.as_ref().is_some_and(|norm| norm.fixed.is_none())
}

fn in_tasks(windows: &Windows, run: impl Fn(std::ops::Range<usize>) + Sync) {
    tasks::each(
        windows.count() * windows.floats(),
        pieces(windows.count(), TASK / windows.floats()),
        run,
    );
}

/// A lone ReLU does not care which channel a value is in, so a few channels can be taken as full vectors.
fn layout(stage: &Stage, dims: [usize; 5]) -> [usize; 5] {
    let (len, is_lone_relu) =
        (elements(dims), stage.norm.is_none() && stage.window == Window::NONE);
    if is_lone_relu && len.is_multiple_of(LANES) { [1, LANES, 1, 1, len / LANES] } else { dims }
}

pub(crate) fn forward<const D: usize>(stage: &Stage, x: Tensor<D>) -> (Tensor<D>, Statistics) {
    if is_captured(&x) {
        return recorded::forward(stage, x);
    }
    let mut x = View::of(x);
    let layout = layout(stage, x.dims);
    let batch = uses_batch(stage).then(|| statistics(&x));
    let (windows, (affine, _)) =
        (Windows::new(&stage.window, layout), affine(stage, &batch, layout[1]));
    let pass =
        |input: *const f32| Pass { windows: &windows, affine: &affine, relu: stage.relu, input };
    let run = |input: Shared, output: Shared| {
        // SAFETY: each task has its own windows, in tensors of the shapes that `windows` describes.
        in_tasks(&windows, |range| unsafe { pass(input.pointer(0, 0)).forward(range, output) });
    };
    if stage.window == Window::NONE && x.is_unique() {
        let both = Shared::new(x.values_mut());
        run(both, both);
        return (x.into_tensor(), batch);
    }
    let dims = stage.window.output(x.dims);
    // SAFETY: each whole window writes its output.
    let mut y = unsafe { Buffer::uninit(elements(dims)) };
    run(Shared::read_only(&x.values()[..x.len()]), Shared::new(&mut y));
    (y.into_channels_last(of_rank(dims)), batch)
}

pub(crate) fn backward<const D: usize>(
    stage: &Stage,
    x: Tensor<D>,
    batch: Statistics,
    gradient: Tensor<D>,
) -> Flow {
    if is_captured(&x) {
        return recorded::backward(stage, x, channels_last(gradient));
    }
    let (mut x, mut gradient) = (View::of(x), View::of(channels_last(gradient)));
    assert_eq!(gradient.dims, stage.window.output(x.dims));
    let layout @ [_, channels, ..] = layout(stage, x.dims);
    let (windows, (affine, inverse)) =
        (Windows::new(&stage.window, layout), affine(stage, &batch, channels));
    let pass = |input: Shared| Pass {
        windows: &windows,
        affine: &affine,
        relu: stage.relu,
        input: input.pointer(0, 0),
    };

    // Through the batch's statistics, every input also gets `slope · (x − mean) + level`.
    let (mut slope, mut level, mut of_norm) =
        (vec![0.0; channels], vec![0.0; channels], Vec::new());
    if stage.norm.is_some() {
        let [input, of_output] =
            [&x, &gradient].map(|view| Shared::read_only(&view.values()[..view.len()]));
        // SAFETY: the tensors have the shapes that `windows` describes, and are only read.
        let sum = |range, sums: &mut [f32]| unsafe { pass(input).sums(range, of_output, sums) };
        let [plain, centred] = totals(windows.count(), windows.floats(), channels, sum);
        let rows = (x.len() / channels) as f64;
        for c in (0..channels).filter(|_| uses_batch(stage)) {
            let scale = -f64::from(affine.scale[c]) / rows;
            slope[c] = (scale * centred[c] * f64::from(inverse[c]).powi(2)) as f32;
            level[c] = (scale * plain[c]) as f32;
        }
        let of_gamma = centred.iter().zip(&inverse).map(|(sum, inverse)| sum * f64::from(*inverse));
        of_norm = vec![vector(of_gamma), vector(plain.into_iter())];
    }

    let run = |input: Shared, of_output: Shared, target: Shared| {
        // SAFETY: each task has its own windows, in tensors of the shapes that `windows` describes.
        in_tasks(&windows, |range| unsafe {
            pass(input).backward(range, of_output, [&slope, &level], target)
        });
    };
    let of_input: Tensor<D> = if x.is_unique() {
        let both = Shared::new(x.values_mut());
        run(both, Shared::read_only(gradient.values()), both);
        x.into_tensor()
    } else if stage.window == Window::NONE && gradient.is_unique() {
        let both = Shared::new(gradient.values_mut());
        run(Shared::read_only(x.values()), both, both);
        gradient.into_tensor()
    } else {
        // SAFETY: the windows, whole and cut, cover the input.
        let mut target = unsafe { Buffer::uninit(x.len()) };
        run(
            Shared::read_only(x.values()),
            Shared::read_only(gradient.values()),
            Shared::new(&mut target),
        );
        target.into_channels_last(of_rank(x.dims))
    };
    let of_norm = of_norm.into_iter().map(Tensor::into_dispatch);
    std::iter::once(of_input.into_dispatch()).chain(of_norm).map(Some).collect()
}
