//! The fused op in two passes each way, on channels-last tensors.
//!
//! Nothing but the input is kept: the backward pass finds each window's maximum again, and then
//! overwrites the input with its gradient.

mod kernels;
mod lines;
mod overlapping;
mod parts;
mod tiling;
mod windows;

use super::stage::{Stage, Statistics};
use super::window::Window;
use crate::channelwise::{line, piece};
use crate::cpu::buffer::Buffer;
use crate::cpu::flat::{Flat, floats};
use crate::cpu::halves;
use crate::cpu::sums::{self, moments};
use crate::cpu::values::{Values, widening};
use crate::cpu::view::channels_last;
use crate::device::{self, Needs, Output, Storage};
use crate::raw::{Flow, Raw, any_rank};
use crate::shape::{elements, of_rank, volume};
use burn::tensor::{DType, Tensor};
use kernels::Affine;
use lines::Lines;
use overlapping::Pool;
use tiling::Tiles;

#[derive(Clone, Copy, PartialEq)]
enum Pooling {
    None,
    /// In windows that do not overlap, and leave no gaps.
    Tiling,
    Overlapping,
}

fn pooling(window: &Window, input: [usize; 5]) -> Pooling {
    let output = window.output(input);
    let tiles = |axis: usize| window.stride[axis] == window.kernel[axis] || output[2 + axis] == 1;
    match window.padding == [0; 3] && (0..3).all(tiles) {
        _ if *window == Window::NONE => Pooling::None,
        true => Pooling::Tiling,
        false => Pooling::Overlapping,
    }
}

/// The bytes that [`statistics`] borrows.
fn summing(input: [usize; 5], dtype: DType) -> u64 {
    let (len, channels) = (elements(input), input[1]);
    sums::scratch(len / channels, channels, channels)
        + sums::reading(dtype, len, channels)
        + per_channel(1, channels)
}

/// [`statistics`] as a kernel of its own.
fn batch_statistics<const D: usize>(x: &Tensor<D>) -> [Tensor<1>; 2] {
    let input @ [_, channels, ..] = volume(&x.dims());
    let needs = || Needs {
        scratch_before: summing(input, x.dtype()),
        outputs: vec![Output::floats(channels); 2],
        ..Default::default()
    };
    let mut both = device::launch_many(vec![x.clone().into_dispatch()], needs, |mut inputs| {
        statistics(by_channel(inputs.remove(0)).all(), channels).map(Tensor::into_dispatch).into()
    });
    [(); 2].map(|()| any_rank(both.remove(0)))
}

fn statistics(x: Values, channels: usize) -> [Tensor<1>; 2] {
    let rows = x.len() / channels;
    let centre = sums::rough_means(x, channels);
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
        [mean, variance, &norm.gamma, &norm.beta].map(|t| floats(t.clone()));
    let inverse: Vec<f32> =
        variance.iter().map(|v| (f64::from(*v) + norm.epsilon).sqrt().recip() as f32).collect();
    (
        Affine { mean, scale: gamma.iter().zip(&inverse).map(|(g, i)| g * i).collect(), shift },
        inverse,
    )
}

/// The bytes of so many floats for each channel.
fn per_channel(floats: usize, channels: usize) -> u64 {
    (floats * line(channels) * size_of::<f32>()) as u64
}

fn by_channel(raw: Raw) -> Flat {
    Flat::stored(raw, Storage::ChannelsLast)
}

/// There is a `residual` only where there is no pool.
pub(super) fn forward<const D: usize>(
    stage: &Stage,
    x: Tensor<D>,
    residual: Option<Tensor<1>>,
) -> (Tensor<D>, Statistics) {
    let input @ [_, channels, ..] = volume(&x.dims());
    let (dims, pooling): ([usize; D], _) =
        (of_rank(stage.window.output(input)), pooling(&stage.window, input));
    if pooling != Pooling::None && halves::takes(&x) {
        return parts::forward(stage, x);
    }
    let (dtype, tensors) = (x.dtype(), 1 + u64::from(residual.is_some()));
    let needs = || {
        let overwrites = Vec::from_iter((pooling == Pooling::None).then_some(0));
        let y = Output { overwrites, ..Output::new(&dims, Storage::ChannelsLast) };
        let count = if stage.uses_batch() { 2 } else { 0 };
        Needs {
            scratch_before: if stage.uses_batch() { summing(input, dtype) } else { 0 }
                .max(per_channel(6 + count, channels)),
            scratch: per_channel(4, channels)
                + tensors * widening(dtype, elements(input), piece(channels)),
            outputs: [vec![y], vec![Output::floats(channels); count]].concat(),
            ..Default::default()
        }
    };
    let kernel = |mut inputs: Vec<Raw>| {
        let x = inputs.remove(0);
        let batch = stage.uses_batch().then(|| statistics(by_channel(x.clone()).all(), channels));
        let (affine, _inverse) = affine(stage, &batch, channels);
        let (window, relu) = (stage.window, stage.activation.is_some());
        let y = match pooling {
            Pooling::None => {
                let x = by_channel(x);
                let residual = inputs.pop().map(|residual| x.alike(residual));
                Lines::new(affine, stage.activation).forward(x, residual)
            }
            Pooling::Tiling => Tiles::new(&window, input, &affine, relu)
                .forward(&by_channel(x))
                .into_raw(&dims, Storage::ChannelsLast),
            Pooling::Overlapping => Pool { window, input, affine: &affine, relu }
                .forward(by_channel(x).values())
                .into_raw(&dims, Storage::ChannelsLast),
        };
        [y].into_iter().chain(batch.into_iter().flatten().map(Tensor::into_dispatch)).collect()
    };
    let inputs = [x.into_dispatch()]
        .into_iter()
        .chain(residual.map(|own| channels_last(own).into_dispatch()));
    let mut outputs = device::launch_many(inputs.collect(), needs, kernel);
    let batch = <[Raw; 2]>::try_from(outputs.split_off(1)).ok();
    (Tensor::from_dispatch(outputs.remove(0)), batch.map(|batch| batch.map(Tensor::from_dispatch)))
}

/// The gradient before the pool, and after the norm. Both tensors are in `f32`.
fn routed<const D: usize>(stage: &Stage, x: Tensor<D>, batch: &Statistics, gradient: Raw) -> Raw {
    let (dims, input) = (x.dims(), volume(&x.dims()));
    let needs = || Output::new(&dims, Storage::ChannelsLast).into();
    device::launch_one([x.into_dispatch(), gradient], needs, |both| {
        let ([x, gradient], (affine, _)) = (both.map(by_channel), affine(stage, batch, input[1]));
        let pool =
            Pool { window: stage.window, input, affine: &affine, relu: stage.activation.is_some() };
        pool.backward(x.values(), gradient.values()).into_raw(&dims, Storage::ChannelsLast)
    })
}

/// Both tensors are channels-last, but for the input of a pool of halves with no norm.
pub(super) fn backward<const D: usize>(
    stage: &Stage,
    x: Tensor<D>,
    batch: Statistics,
    gradient: Tensor<D>,
) -> Flow {
    let dims = x.dims();
    let input @ [_, channels, ..] = volume(&dims);
    assert_eq!(volume(&gradient.dims()), stage.window.output(input));
    let pooling = pooling(&stage.window, input);
    if pooling != Pooling::None && halves::takes(&x) {
        return parts::backward(stage, x, batch, gradient);
    }
    let (dtype, len, mut gradient) = (x.dtype(), elements(input), gradient.into_dispatch());
    if pooling == Pooling::Overlapping {
        gradient = routed(stage, x.clone(), &batch, gradient);
        if stage.norm.is_none() {
            return vec![Some(gradient)];
        }
    }
    let needs = || {
        let overwrites = if pooling == Pooling::Tiling { vec![0] } else { vec![0, 1] };
        let (of_input, count) = (
            Output { overwrites, ..Output::new(&dims, Storage::ChannelsLast) },
            2 * stage.norm.iter().len(),
        );
        let summing = match pooling {
            Pooling::Tiling => tiling::scratch(&stage.window, input),
            _ => {
                sums::scratch(len.div_ceil(line(channels)), line(channels), line(channels))
                    + 2 * sums::reading(dtype, len, line(channels))
            }
        };
        Needs {
            scratch_before: per_channel(4, channels)
                + if count > 0 { summing.max(per_channel(8, channels)) } else { 0 },
            scratch: per_channel(6, channels) + 2 * widening(dtype, len, piece(channels)),
            outputs: [vec![of_input], vec![Output::floats(channels); count]].concat(),
            ..Default::default()
        }
    };
    let kernel = |mut inputs: Vec<Raw>| {
        let [x, gradient] = [(); 2].map(|()| by_channel(inputs.remove(0)));
        let (affine, inverse) = affine(stage, &batch, channels);
        let through = |sums: &dyn Fn() -> [Vec<f64>; 2]| through_norm(stage, &inverse, input, sums);
        let (of_input, of_norm) = if pooling == Pooling::Tiling {
            let tiles = Tiles::new(&stage.window, input, &affine, stage.activation.is_some());
            let (slope_level, of_norm) = through(&|| tiles.sums(&x, &gradient));
            (tiles.backward(x, &gradient, &slope_level), of_norm)
        } else {
            let lines = Lines::new(affine, stage.activation.filter(|_| pooling == Pooling::None));
            let (slope_level, of_norm) = through(&|| lines.sums(&x, &gradient));
            (lines.backward(x, gradient, slope_level), of_norm)
        };
        [of_input].into_iter().chain(of_norm).collect()
    };
    let mut flow =
        device::launch_many(vec![x.into_dispatch(), gradient], needs, kernel).into_iter();
    batch.into_iter().flatten().for_each(|statistic| device::release(statistic.into_dispatch()));
    let (of_input, weights) =
        (flow.next(), stage.norm.iter().flat_map(|norm| [&norm.gamma, &norm.beta]));
    let of_weights =
        flow.zip(weights).map(|(own, weight)| halves::cast(any_rank(own), weight.dtype()));
    [of_input].into_iter().chain(of_weights.map(|own| Some(own.into_dispatch()))).collect()
}

/// Through the batch's statistics, every input also gets `slope · (x − mean) + level`. Gives those
/// two, and the gradients of the norm's weights.
fn through_norm(
    stage: &Stage,
    inverse: &[f32],
    input: [usize; 5],
    sums: &dyn Fn() -> [Vec<f64>; 2],
) -> ([Vec<f32>; 2], Vec<Raw>) {
    let (rows, zeros) = ((elements(input) / input[1]) as f64, || vec![0.0; input[1]]);
    let Some(norm) = &stage.norm else { return ([zeros(), zeros()], Vec::new()) };
    let ([plain, centred], gamma) = (sums(), floats(norm.gamma.clone()));
    let spread = |sums: &[f64], power: i32| {
        let each = sums.iter().zip(&gamma).zip(inverse);
        let share = |((sum, gamma), inverse): ((&f64, &f32), &f32)| {
            (-sum / rows * f64::from(*gamma) * f64::from(*inverse).powi(power)) as f32
        };
        if stage.uses_batch() { each.map(share).collect() } else { zeros() }
    };
    let slope_level = [spread(&centred, 3), spread(&plain, 1)];
    let of_gamma = centred.into_iter().zip(inverse).map(|(sum, inverse)| sum * f64::from(*inverse));
    (
        slope_level,
        vec![
            Buffer::vector(of_gamma).into_dispatch(),
            Buffer::vector(plain.into_iter()).into_dispatch(),
        ],
    )
}
