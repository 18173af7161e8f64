//! Batch norm, max-pool and ReLU as one op.

use crate::footprint::default_workspace;
use crate::graph::{self, Flow};
use crate::pool::{Window, of_rank, volume};
use crate::{Footprint, cpu, dry};
use burn::nn::BatchNorm;
use burn::tensor::activation::relu;
use burn::tensor::module::{batch_norm, batch_norm_train};
use burn::tensor::{DType, Device, Tensor};
use std::ops::Range;

/// Temporaries of the input's size that Burn's ops make in the backward pass.
const PORTABLE_COPIES: usize = 6;

/// Batch norm, then max-pool, then ReLU, each optional. Burn's layers keep three or four tensors
/// for the backward pass; this keeps one. ReLU before the pool is the same function.
///
/// ```
/// use burn::{nn::BatchNormConfig, prelude::*};
/// use burn_lean::Fused;
///
/// let device = Device::flex().autodiff();
/// let norm = BatchNormConfig::new(3).init(&device);
/// let block = Fused::new().norm(&norm).max_pool([2, 2]).relu();
/// assert_eq!(block.forward(Tensor::<4>::ones([4, 3, 8, 8], &device)).dims(), [4, 3, 4, 4]);
/// assert_eq!(block.footprint(&[4, 3, 8, 8], &device).kept, 4 * 3 * 8 * 8 * 4);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Fused<'a> {
    norm: Option<&'a BatchNorm>,
    window: Window,
    pooled_axes: usize,
    relu: bool,
}

/// A batch norm's values, off the graph.
#[derive(Clone)]
pub(crate) struct Norm {
    pub gamma: Tensor<1>,
    pub beta: Tensor<1>,
    pub epsilon: f64,
    /// The running mean and variance, if they are used in place of the batch's.
    pub fixed: Option<[Tensor<1>; 2]>,
}

#[derive(Clone)]
pub(crate) struct Stage {
    pub norm: Option<Norm>,
    pub window: Window,
    pub relu: bool,
}

/// The mean and variance that a forward pass normalised with.
pub(crate) type Statistics = Option<[Tensor<1>; 2]>;

impl Default for Fused<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Fused<'a> {
    /// The identity, to add parts to.
    pub fn new() -> Self {
        Self { norm: None, window: Window::NONE, pooled_axes: 0, relu: false }
    }

    /// Normalises as `norm.forward` would, and updates its running statistics likewise.
    pub fn norm(self, norm: &'a BatchNorm) -> Self {
        Self { norm: Some(norm), ..self }
    }

    /// Max-pools in windows that touch but do not overlap: one number for each spatial axis.
    pub fn max_pool<const N: usize>(self, kernel: [usize; N]) -> Self {
        self.max_pool_with(kernel, kernel, [0; N])
    }

    /// Max-pools with any stride and padding.
    pub fn max_pool_with<const N: usize>(
        self,
        kernel: [usize; N],
        stride: [usize; N],
        padding: [usize; N],
    ) -> Self {
        Self { window: Window::new(&kernel, &stride, &padding), pooled_axes: N, ..self }
    }

    /// Ends with a ReLU.
    pub fn relu(self) -> Self {
        Self { relu: true, ..self }
    }

    /// # Shapes
    ///
    /// `[batch, channels]` and up to three spatial axes. Like Burn's layers, it panics on a
    /// shape that does not fit.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        let dims = x.dims();
        assert!(
            [0, D - 2].contains(&self.pooled_axes)
                && self.norm.is_none_or(|n| n.gamma.dims() == [dims[1]]),
            "the input {dims:?} does not fit the pool's axes or the batch norm's channels"
        );
        let (x, source) = graph::split(x);
        let is_training = source.is_autodiff();
        let mut sources = vec![source];
        let norm = self.norm.map(|norm| {
            let [(gamma, of_gamma), (beta, of_beta)] =
                [&norm.gamma, &norm.beta].map(|p| graph::split(p.val()));
            sources.extend([of_gamma, of_beta]);
            let running =
                || [&norm.running_mean, &norm.running_var].map(|state| dry::inner(state.value()));
            let fixed = (!is_training || !norm.training.is_enabled()).then(running);
            Norm { gamma, beta, epsilon: norm.epsilon, fixed }
        });
        let stage = Stage { norm, window: self.window, relu: self.relu };
        let is_lone_relu = stage.norm.is_none() && stage.window == Window::NONE;
        let is_tuned = cpu::takes(&x) && cpu::fused::supports(&stage.window, volume(&dims));
        let x = if is_tuned { cpu::channels_last(x) } else { x };

        // A lone ReLU can keep its output instead, which the next layer probably keeps anyway.
        let input = (!is_lone_relu).then(|| x.clone());
        let (y, statistics) =
            if is_tuned { cpu::fused::forward(&stage, x) } else { stage.forward(x) };
        let kept = input.unwrap_or_else(|| y.clone());

        if let (Some(norm), Some(Norm { fixed: None, .. })) = (self.norm, &stage.norm) {
            let states = [&norm.running_mean, &norm.running_var];
            for (state, batch) in states.into_iter().zip(statistics.iter().flatten()) {
                let running =
                    state.value_sync() * (1.0 - norm.momentum) + batch.clone() * norm.momentum;
                state.update(running.detach());
            }
        }
        graph::attach(sources, y, move |gradient| match is_tuned {
            true => cpu::fused::backward(&stage, kept, statistics, gradient),
            false => stage.backward(kept, gradient),
        })
    }

    /// The cost for an input of this shape.
    pub fn footprint(&self, input: &[usize], device: &Device) -> Footprint {
        let (dtype, input) = (DType::from(device.settings().float_dtype), volume(input));
        let per_channel = (input.iter().product::<usize>() / input[1].max(1) * dtype.size()) as u64;
        let is_tuned = cpu::is_tuned(device, dtype) && cpu::fused::supports(&self.window, input);
        let group = if is_tuned { 0 } else { group_size(input, device) as u64 };
        Footprint {
            kept: per_channel * input[1] as u64,
            forward: per_channel * group * PORTABLE_COPIES as u64 / 2,
            backward: per_channel * group * PORTABLE_COPIES as u64,
        }
    }
}

/// Channels are independent, so taking a few at a time bounds the temporaries.
fn group_size(input: [usize; 5], device: &Device) -> usize {
    let [batch, channels, depth, height, width] = input;
    let per_channel = batch * depth * height * width * size_of::<f32>() * PORTABLE_COPIES;
    (default_workspace(device) / per_channel.max(1)).clamp(channels.div_ceil(16), channels).max(1)
}

fn groups<const D: usize>(x: &Tensor<D>) -> impl Iterator<Item = Range<usize>> + use<D> {
    let (channels, size) = (x.dims()[1], group_size(volume(&x.dims()), &x.device()));
    (0..channels).step_by(size).map(move |first| first..channels.min(first + size))
}

/// Writes `part` into `channels` of a tensor of shape `dims`, which the first call allocates.
fn place<const D: usize>(
    whole: Option<Tensor<D>>,
    dims: [usize; D],
    channels: &Range<usize>,
    part: Tensor<D>,
) -> Tensor<D> {
    if part.dims() == dims {
        return part;
    }
    let whole = whole.unwrap_or_else(|| Tensor::empty(dims, (&part.device(), part.dtype())));
    whole.slice_assign([0..dims[0], channels.clone()], part)
}

/// The portable form.
impl Stage {
    fn of_channels(&self, channels: &Range<usize>) -> Self {
        let part = |values: &Tensor<1>| values.clone().slice(channels.clone());
        let norm = self.norm.as_ref().map(|norm| Norm {
            gamma: part(&norm.gamma),
            beta: part(&norm.beta),
            epsilon: norm.epsilon,
            fixed: norm.fixed.as_ref().map(|fixed| fixed.each_ref().map(part)),
        });
        Self { norm, ..*self }
    }

    fn stock<const D: usize>(self, x: Tensor<D>) -> (Tensor<D>, Statistics) {
        let (x, statistics) = match self.norm {
            None => (x, None),
            Some(Norm { gamma, beta, epsilon, fixed: Some([mean, variance]) }) => {
                (batch_norm(x, gamma, beta, mean, variance, epsilon), None)
            }
            Some(Norm { gamma, beta, epsilon, fixed: None }) => {
                let result = batch_norm_train(x, gamma, beta, epsilon);
                (result.output, Some([result.mean, result.variance]))
            }
        };
        let x = self.window.max(x);
        (if self.relu { relu(x) } else { x }, statistics)
    }

    fn forward<const D: usize>(&self, x: Tensor<D>) -> (Tensor<D>, Statistics) {
        if self.norm.is_none() {
            return self.clone().stock(x);
        }
        let dims = of_rank(self.window.output(volume(&x.dims())));
        let (mut y, mut statistics) = (None, Vec::new());
        for channels in groups(&x) {
            let (part, of_part) =
                self.of_channels(&channels).stock(x.clone().slice_dim(1, channels.clone()));
            y = Some(place(y, dims, &channels, part));
            statistics.extend(of_part);
        }
        (y.unwrap_or(x), join(statistics))
    }

    fn backward<const D: usize>(&self, x: Tensor<D>, gradient: Tensor<D>) -> Flow {
        if self.norm.is_none() && self.window == Window::NONE {
            let gradient =
                if self.relu { gradient.mask_fill(x.lower_equal_elem(0.0), 0.0) } else { gradient };
            return vec![Some(gradient.into_dispatch())];
        }
        let (dims, all_groups) = (x.dims(), groups(&x));
        // Each group of the input is overwritten by its own gradient.
        let (mut whole, mut of_norm) = (x, Vec::new());
        for channels in all_groups {
            let input = dry::autodiff(whole.clone().slice_dim(1, channels.clone())).require_grad();
            let mut stage = self.of_channels(&channels);
            let weights = stage.norm.as_mut().map(|norm| {
                [&mut norm.gamma, &mut norm.beta].map(|weight| {
                    *weight = dry::autodiff(weight.clone()).require_grad();
                    weight.clone()
                })
            });
            let output = stage.stock(input.clone()).0.into_dispatch();
            let seed = gradient.clone().slice_dim(1, channels.clone()).into_dispatch();
            let Some(mut found) = graph::backward_from(vec![(output, seed)]) else { continue };
            let take = |w: Tensor<1>| found.take(&w).unwrap_or_else(|| dry::inner(w).zeros_like());
            of_norm.extend(weights.map(|weights| weights.map(take)));
            if let Some(part) = found.take(&input) {
                drop(input);
                whole = place(Some(whole), dims, &channels, part);
            }
        }
        let of_norm = join(of_norm).into_iter().flatten().map(Tensor::into_dispatch);
        std::iter::once(whole.into_dispatch()).chain(of_norm).map(Some).collect()
    }
}

/// Joins the groups' pairs of per-channel values.
fn join(mut pairs: Vec<[Tensor<1>; 2]>) -> Option<[Tensor<1>; 2]> {
    match pairs.len() {
        0 | 1 => pairs.pop(),
        _ => Some(
            [0, 1].map(|at| Tensor::cat(pairs.iter().map(|pair| pair[at].clone()).collect(), 0)),
        ),
    }
}
