//! Batch norm, max-pool and ReLU in two passes each way, on channels-last tensors.
//!
//! Nothing but the input is kept: the backward pass finds each window's maximum again, and then
//! overwrites the input with its gradient.

mod kernels;
mod windows;

use super::stage::{Stage, Statistics};
use super::window::Window;
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::sums::{self, TASK, moments, totals};
use crate::cpu::tasks::{self, Shared};
use crate::cpu::vector::LANES;
use crate::cpu::view::{Dense, View, channels_last};
use crate::device::{self, Needs, Output, Storage};
use crate::raw::{Flow, Raw};
use crate::shape::{elements, of_rank, pieces, volume};
use burn::tensor::Tensor;
use kernels::{Affine, Pass};
use windows::Windows;

/// Windows must not overlap, and must leave no gaps.
pub(super) fn supports(window: &Window, input: [usize; 5]) -> bool {
    let output = window.output(input);
    let tiles = |axis: usize| window.stride[axis] == window.kernel[axis] || output[2 + axis] == 1;
    !input.contains(&0) && window.padding == [0; 3] && (0..3).all(tiles)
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
        Buffer::vector((0..channels).map(|c| f64::from(centre[c]) + offset(c))),
        Buffer::vector((0..channels).map(variance)),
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

fn in_tasks(windows: &Windows, run: impl Fn(std::ops::Range<usize>) + Sync) {
    tasks::each(
        windows.count() * windows.floats(),
        pieces(windows.count(), TASK / windows.floats()),
        run,
    );
}

/// A lone ReLU does not care which channel a value is in, so a few channels can be taken as full vectors.
fn layout(stage: &Stage, dims: [usize; 5]) -> [usize; 5] {
    let len = elements(dims);
    if stage.is_lone_relu() && len.is_multiple_of(LANES) {
        [1, LANES, 1, 1, len / LANES]
    } else {
        dims
    }
}

/// The bytes of so many floats for each channel.
fn per_channel(floats: usize, channels: usize) -> u64 {
    (floats * channels * size_of::<f32>()) as u64
}

pub(super) fn forward<const D: usize>(stage: &Stage, x: Tensor<D>) -> (Tensor<D>, Statistics) {
    let input = volume(&x.dims());
    let needs = || {
        let (channels, is_lone) = (layout(stage, input)[1], stage.window == Window::NONE);
        let dims: [usize; D] = of_rank(stage.window.output(input));
        let y = Output {
            overwrites: Vec::from_iter(is_lone.then_some(0)),
            ..Output::new(&dims, Storage::ChannelsLast)
        };
        let count = if stage.uses_batch() { 2 } else { 0 };
        let summing = sums::scratch(elements(input) / channels, channels, channels)
            + per_channel(1, channels);
        Needs {
            scratch_before: if stage.uses_batch() { summing } else { 0 }
                .max(per_channel(6 + count, channels)),
            scratch: per_channel(4, channels),
            outputs: [vec![y], vec![Output::new(&[channels], Storage::RowMajor); count]].concat(),
            ..Default::default()
        }
    };
    let kernel = |mut inputs: Vec<Raw>| {
        let (y, batch) = activate::<D>(stage, Tensor::from_dispatch(inputs.remove(0)));
        [y.into_dispatch()]
            .into_iter()
            .chain(batch.into_iter().flatten().map(Tensor::into_dispatch))
            .collect()
    };
    let mut outputs = device::launch_many(vec![x.into_dispatch()], needs, kernel);
    let batch = <[Raw; 2]>::try_from(outputs.split_off(1)).ok();
    (Tensor::from_dispatch(outputs.remove(0)), batch.map(|batch| batch.map(Tensor::from_dispatch)))
}

fn activate<const D: usize>(stage: &Stage, x: Tensor<D>) -> (Tensor<D>, Statistics) {
    let mut x = View::of(x);
    assert!(x.is_channels_last());
    let layout = layout(stage, x.dims);
    let batch = stage.uses_batch().then(|| statistics(&x));
    let (windows, (affine, _)) =
        (Windows::new(&stage.window, layout), affine(stage, &batch, layout[1]));
    let run = |input: Shared, output: Shared| {
        // SAFETY: each task has its own windows.
        in_tasks(&windows, |range| unsafe {
            Pass::new(&windows, &affine, stage.relu, input).forward(range, output)
        });
    };
    if stage.window == Window::NONE && x.is_unique() {
        let both = Shared::new(x.values_mut());
        run(both, both);
        return (x.into_tensor(), batch);
    }
    let dims = stage.window.output(x.dims);
    let mut y = Unwritten::new(elements(dims));
    run(Shared::read_only(&x.values()[..x.len()]), y.shared());
    // SAFETY: each whole window has written its output.
    (unsafe { y.written() }.into_channels_last(of_rank(dims)), batch)
}

pub(super) fn backward<const D: usize>(
    stage: &Stage,
    x: Tensor<D>,
    batch: Statistics,
    gradient: Tensor<D>,
) -> Flow {
    let dims = x.dims();
    let needs = || {
        let layout @ [_, channels, ..] = layout(stage, volume(&dims));
        let overwrites = if stage.window == Window::NONE { vec![0, 1] } else { vec![0] };
        let of_input = Output { overwrites, ..Output::new(&dims, Storage::ChannelsLast) };
        let (windows, count) = (Windows::new(&stage.window, layout), 2 * stage.norm.iter().len());
        let summing = sums::scratch(windows.count(), windows.floats(), channels);
        Needs {
            scratch_before: per_channel(6, channels) + if count > 0 { summing } else { 0 },
            scratch: per_channel(6, channels),
            outputs: [vec![of_input], vec![Output::new(&[channels], Storage::RowMajor); count]]
                .concat(),
            ..Default::default()
        }
    };
    let kernel = |inputs: Vec<Raw>| {
        let [x, gradient] = <[Raw; 2]>::try_from(inputs)
            .expect("it gets its own inputs")
            .map(Tensor::<D>::from_dispatch);
        gradients(stage, x, &batch, gradient)
    };
    let inputs = vec![x.into_dispatch(), channels_last(gradient).into_dispatch()];
    let flow = device::launch_many(inputs, needs, kernel);
    batch.into_iter().flatten().for_each(|statistic| device::release(statistic.into_dispatch()));
    flow.into_iter().map(Some).collect()
}

fn gradients<const D: usize>(
    stage: &Stage,
    x: Tensor<D>,
    batch: &Statistics,
    gradient: Tensor<D>,
) -> Vec<Raw> {
    let (mut x, mut gradient) = (View::of(x), View::of(gradient));
    assert!(x.is_channels_last() && gradient.is_channels_last());
    assert_eq!(gradient.dims, stage.window.output(x.dims));
    let layout @ [_, channels, ..] = layout(stage, x.dims);
    let (windows, (affine, inverse)) =
        (Windows::new(&stage.window, layout), affine(stage, batch, channels));

    // Through the batch's statistics, every input also gets `slope · (x − mean) + level`.
    let (mut slope, mut level, mut of_norm) =
        (vec![0.0; channels], vec![0.0; channels], Vec::new());
    if stage.norm.is_some() {
        let [input, of_output] =
            [&x, &gradient].map(|view| Shared::read_only(&view.values()[..view.len()]));
        // SAFETY: the tensors are only read.
        let sum = |range, sums: &mut [f32]| unsafe {
            Pass::new(&windows, &affine, stage.relu, input).sums(range, of_output, sums)
        };
        let [plain, centred] = totals(windows.count(), windows.floats(), channels, sum);
        let rows = (x.len() / channels) as f64;
        for c in (0..channels).filter(|_| stage.uses_batch()) {
            let scale = -f64::from(affine.scale[c]) / rows;
            slope[c] = (scale * centred[c] * f64::from(inverse[c]).powi(2)) as f32;
            level[c] = (scale * plain[c]) as f32;
        }
        let of_gamma = centred.iter().zip(&inverse).map(|(sum, inverse)| sum * f64::from(*inverse));
        of_norm = vec![Buffer::vector(of_gamma), Buffer::vector(plain.into_iter())];
    }

    let run = |input: Shared, of_output: Shared, target: Shared| {
        // SAFETY: each task has its own windows.
        in_tasks(&windows, |range| unsafe {
            Pass::new(&windows, &affine, stage.relu, input).backward(
                range,
                of_output,
                [&slope, &level],
                target,
            )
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
        let mut target = Unwritten::new(x.len());
        run(Shared::read_only(x.values()), Shared::read_only(gradient.values()), target.shared());
        // SAFETY: the windows, whole and cut, cover the input.
        unsafe { target.written() }.into_channels_last(of_rank(x.dims))
    };
    let of_norm = of_norm.into_iter().map(Tensor::into_dispatch);
    std::iter::once(of_input.into_dispatch()).chain(of_norm).collect()
}
