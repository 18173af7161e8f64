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

use super::stage::{Norm, Stage, Statistics};
use super::window::Window;
use crate::activation::Activation;
use crate::activation::channelwise::{line, piece};
use crate::cpu::buffer::Buffer;
use crate::cpu::flat::{Flat, floats};
use crate::cpu::half;
use crate::cpu::sums::{self, moments};
use crate::cpu::values::{Values, widening};
use crate::cpu::view::channels_last;
use crate::device::{CpuKernel, Needs, Output, Storage};
use crate::raw::{DynTensor, Flow, Raw, any_rank, exactly};
use crate::shape::{elements, volume};
use burn::backend::TensorMetadata;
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

/// The bytes of workspace that [`statistics`] needs.
fn summing(input: [usize; 5], dtype: DType) -> u64 {
    let (len, channels) = (elements(input), input[1]);
    sums::scratch(len / channels, channels, channels)
        + sums::reading(dtype, len, channels)
        + per_channel(1, channels)
}

/// Gives each channel's mean and variance.
struct BatchStatistics;

impl CpuKernel for BatchStatistics {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let input @ [_, channels, ..] = volume(&inputs[0].shape());
        Needs {
            scratch_before: summing(input, inputs[0].dtype()),
            outputs: vec![Output::floats(channels); 2],
            ..Default::default()
        }
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [x] = exactly(inputs);
        let channels = x.shape()[1];
        statistics(by_channel(x).all(), channels).map(Tensor::into_dispatch).into()
    }
}

fn batch_statistics<const D: usize>(x: &Tensor<D>) -> [Tensor<1>; 2] {
    exactly(BatchStatistics.launch([x.clone().into_dispatch()])).map(Tensor::from_dispatch)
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
        [mean, variance, &norm.gamma, &norm.beta].map(|t| floats(t.clone().into_dispatch()));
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

/// A [`Stage`] without its tensors, which a kernel gets as its last inputs: the norm's scale and shift, and then
/// the mean and variance where those are known.
#[derive(Clone, Copy)]
struct Settings {
    window: Window,
    activation: Option<Activation>,
    /// `None` where there is no norm.
    epsilon: Option<f64>,
    uses_batch: bool,
    norm_inputs: usize,
}

impl Settings {
    /// Appends the stage's tensors to `inputs`.
    fn of(stage: &Stage, batch: &Statistics, inputs: &mut Vec<Raw>) -> Self {
        let given = inputs.len();
        if let Some(norm) = &stage.norm {
            let statistics = norm.fixed.as_ref().or(batch.as_ref()).into_iter().flatten();
            let tensors = [&norm.gamma, &norm.beta].into_iter().chain(statistics);
            inputs.extend(tensors.cloned().map(Tensor::into_dispatch));
        }
        Self {
            window: stage.window,
            activation: stage.activation,
            epsilon: stage.norm.as_ref().map(|norm| norm.epsilon),
            uses_batch: stage.uses_batch(),
            norm_inputs: inputs.len() - given,
        }
    }

    /// The inverse of [`Self::of`].
    fn take_stage(self, inputs: &mut Vec<Raw>) -> (Stage, Statistics) {
        let mut tensors =
            inputs.drain(inputs.len() - self.norm_inputs..).map(Tensor::from_dispatch);
        let mut pair = || Some([tensors.next()?, tensors.next()?]);
        let (weights, statistics) = (pair(), pair());
        let (batch, fixed) = if self.uses_batch { (statistics, None) } else { (None, statistics) };
        let norm = weights.zip(self.epsilon).map(|([gamma, beta], epsilon)| Norm {
            gamma,
            beta,
            epsilon,
            fixed,
        });
        (Stage { norm, window: self.window, activation: self.activation }, batch)
    }

    fn output_dims(&self, input: &[usize]) -> Vec<usize> {
        let output = self.window.output(volume(input));
        [&output[..2], &output[7 - input.len()..]].concat()
    }
}

/// Takes the input and perhaps a residual. It gives the output and, if the norm uses them, the batch's statistics.
struct Forward(Settings);

impl CpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let (settings, shape, dtype) = (self.0, inputs[0].shape(), inputs[0].dtype());
        let input @ [_, channels, ..] = volume(&shape);
        let overwrites = Vec::from_iter((settings.window == Window::NONE).then_some(0));
        let y = Output {
            overwrites,
            ..Output::new(&settings.output_dims(&shape), Storage::ChannelsLast)
        };
        let (statistics, summing) =
            if settings.uses_batch { (2, summing(input, dtype)) } else { (0, 0) };
        let tensors = (inputs.len() - settings.norm_inputs) as u64;
        Needs {
            scratch_before: summing.max(per_channel(6 + statistics, channels)),
            scratch: per_channel(4, channels)
                + tensors * widening(dtype, elements(input), piece(channels)),
            outputs: [vec![y], vec![Output::floats(channels); statistics]].concat(),
            ..Default::default()
        }
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let ((stage, _), x) = (self.0.take_stage(&mut inputs), inputs.remove(0));
        let (input @ [_, channels, ..], dims) =
            (volume(&x.shape()), self.0.output_dims(&x.shape()));
        let batch = stage.uses_batch().then(|| statistics(by_channel(x.clone()).all(), channels));
        let (affine, _inverse) = affine(&stage, &batch, channels);
        let (window, relu) = (stage.window, stage.activation.is_some());
        let y = match pooling(&window, input) {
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
    }
}

/// There is a `residual` only where there is no pool.
pub(super) fn forward<const D: usize>(
    stage: &Stage,
    x: Tensor<D>,
    residual: Option<DynTensor>,
) -> (Tensor<D>, Statistics) {
    if stage.window != Window::NONE && half::is_on_cpu(&x) {
        return parts::forward(stage, x);
    }
    let mut inputs = vec![x.into_dispatch()];
    inputs.extend(residual.map(|residual| channels_last(residual).into_dispatch()));
    let mut outputs = Forward(Settings::of(stage, &None, &mut inputs)).launch(inputs);
    let batch = <[Raw; 2]>::try_from(outputs.split_off(1)).ok();
    (Tensor::from_dispatch(outputs.remove(0)), batch.map(|batch| batch.map(Tensor::from_dispatch)))
}

/// Takes the input and the output's gradient, both in `f32`, and gives the gradient of the pool's input.
struct ThroughPool(Settings);

impl CpuKernel for ThroughPool {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Output::new(&inputs[0].shape(), Storage::ChannelsLast).into()
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let ((stage, batch), dims) = (self.0.take_stage(&mut inputs), inputs[0].shape());
        let ([x, gradient], (affine, _)) =
            (exactly(inputs).map(by_channel), affine(&stage, &batch, dims[1]));
        let (input, relu) = (volume(&dims), stage.activation.is_some());
        let pool = Pool { window: stage.window, input, affine: &affine, relu };
        vec![pool.backward(x.values(), gradient.values()).into_raw(&dims, Storage::ChannelsLast)]
    }
}

fn through_pool<const D: usize>(
    stage: &Stage,
    x: Tensor<D>,
    batch: &Statistics,
    gradient: Raw,
) -> Raw {
    let mut inputs = vec![x.into_dispatch(), gradient];
    ThroughPool(Settings::of(stage, batch, &mut inputs)).launch_one(inputs)
}

/// Takes the input and the output's gradient, which after overlapping windows has been [`ThroughPool`] already.
/// It gives the gradients of the input and, in `f32`, of the norm's weights.
struct Backward(Settings);

impl CpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let (Settings { window, epsilon, .. }, dims, dtype) =
            (self.0, inputs[0].shape(), inputs[0].dtype());
        let (input @ [_, channels, ..], len) = (volume(&dims), dims.num_elements());
        let (overwrites, summing) = match pooling(&window, input) {
            Pooling::Tiling => (vec![0], tiling::scratch(&window, input)),
            _ => {
                let line = line(channels);
                (
                    vec![0, 1],
                    sums::scratch(len.div_ceil(line), line, line)
                        + 2 * sums::reading(dtype, len, line),
                )
            }
        };
        let of_input = Output { overwrites, ..Output::new(&dims, Storage::ChannelsLast) };
        let (weights, summing) =
            epsilon.map_or((0, 0), |_| (2, summing.max(per_channel(8, channels))));
        Needs {
            scratch_before: per_channel(4, channels) + summing,
            scratch: per_channel(6, channels) + 2 * widening(dtype, len, piece(channels)),
            outputs: [vec![of_input], vec![Output::floats(channels); weights]].concat(),
            ..Default::default()
        }
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let ((stage, batch), input) = (self.0.take_stage(&mut inputs), volume(&inputs[0].shape()));
        let ([x, gradient], pooling) =
            (exactly(inputs).map(by_channel), pooling(&stage.window, input));
        let (affine, inverse) = affine(&stage, &batch, input[1]);
        let through =
            |sums: &dyn Fn() -> [Vec<f64>; 2]| through_norm(&stage, &inverse, input, sums);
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
    }
}

/// Both tensors are channels-last, except the input of a pool in half precision with no norm.
pub(super) fn backward<const D: usize>(
    stage: &Stage,
    x: Tensor<D>,
    batch: Statistics,
    gradient: Tensor<D>,
) -> Flow {
    let input = volume(&x.dims());
    assert_eq!(volume(&gradient.dims()), stage.window.output(input));
    if stage.window != Window::NONE && half::is_on_cpu(&x) {
        return parts::backward(stage, x, batch, gradient);
    }
    let mut gradient = gradient.into_dispatch();
    if pooling(&stage.window, input) == Pooling::Overlapping {
        gradient = through_pool(stage, x.clone(), &batch, gradient);
        if stage.norm.is_none() {
            return vec![Some(gradient)];
        }
    }
    let mut inputs = vec![x.into_dispatch(), gradient];
    let mut flow = Backward(Settings::of(stage, &batch, &mut inputs)).launch(inputs).into_iter();
    drop(batch);
    let (of_input, weights) =
        (flow.next(), stage.norm.iter().flat_map(|norm| [&norm.gamma, &norm.beta]));
    let of_weights =
        flow.zip(weights).map(|(own, weight)| half::cast(any_rank(own), weight.dtype()));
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
    let ([plain, centred], gamma) = (sums(), floats(norm.gamma.clone().into_dispatch()));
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
