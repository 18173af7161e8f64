//! Batch norm, max-pool and ReLU as one op.

mod cpu;
mod portable;
mod stage;
mod window;

pub(crate) use window::Window;

use crate::cpu::view::channels_last;
use crate::footprint::Footprint;
use crate::shape::volume;
use crate::{device, graph};
use burn::nn::BatchNorm;
use burn::tensor::{DType, Device, Tensor};
use portable::{COPIES, group_size};
use stage::{Norm, Stage};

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
    ///
    /// # Panics
    ///
    /// If a kernel or stride is 0, or a padding is over half its kernel.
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
    /// `[batch, channels]` and up to three spatial axes.
    ///
    /// # Panics
    ///
    /// If the pool has other axes than `x` or is larger, or if one of the batch norm's four vectors
    /// has another length than `x` has channels.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        let dims = x.dims();
        self.check(&dims);
        let (x, source) = graph::split(x);
        let is_training = source.is_autodiff();
        let mut sources = vec![source];
        let norm = self.norm.map(|norm| {
            let [(gamma, of_gamma), (beta, of_beta)] =
                [&norm.gamma, &norm.beta].map(|p| graph::split(p.val()));
            sources.extend([of_gamma, of_beta]);
            let running = || {
                [&norm.running_mean, &norm.running_var].map(|state| device::inner(state.value()))
            };
            let fixed = (!is_training || !norm.training.is_enabled()).then(running);
            Norm { gamma, beta, epsilon: norm.epsilon, fixed }
        });
        let stage = Stage { norm, window: self.window, relu: self.relu };
        let is_tuned = device::takes(&x) && cpu::supports(&stage.window, volume(&dims));
        let x = if is_tuned { channels_last(x) } else { x };

        // A lone ReLU can keep its output instead, which the next layer probably keeps anyway.
        let input = (!stage.is_lone_relu()).then(|| x.clone());
        let (y, statistics) = if is_tuned { cpu::forward(&stage, x) } else { stage.forward(x) };
        let kept = input.unwrap_or_else(|| y.clone());

        if let (Some(norm), Some(Norm { fixed: None, .. })) = (self.norm, &stage.norm) {
            let states = [&norm.running_mean, &norm.running_var];
            for (state, batch) in states.into_iter().zip(statistics.iter().flatten()) {
                let running =
                    state.value_sync() * (1.0 - norm.momentum) + batch.clone() * norm.momentum;
                state.update(device::autodiff(running.detach()));
            }
        }
        graph::attach(sources, y, move |gradient| match is_tuned {
            true => cpu::backward(&stage, kept, statistics, gradient),
            false => stage.backward(kept, gradient),
        })
    }

    fn check(&self, input: &[usize]) {
        let [_, channels, ..] = volume(input);
        let axes = self.pooled_axes;
        assert!(
            [0, input.len() - 2].contains(&axes),
            "a pool over {axes} axes does not fit the input {input:?}"
        );
        let Some(BatchNorm { gamma, beta, running_mean, running_var, .. }) = self.norm else {
            return;
        };
        for (name, [len]) in [
            ("gamma", gamma.dims()),
            ("beta", beta.dims()),
            ("running mean", running_mean.value().dims()),
            ("running variance", running_var.value().dims()),
        ] {
            assert!(
                len == channels,
                "the batch norm's {name} has {len} values, and the input {input:?} has {channels} channels"
            );
        }
    }

    /// The cost for an input of this shape.
    pub fn footprint(&self, input: &[usize], device: &Device) -> Footprint {
        let (dtype, input) = (DType::from(device.settings().float_dtype), volume(input));
        let per_channel = (input.iter().product::<usize>() / input[1].max(1) * dtype.size()) as u64;
        let is_tuned = device::is_tuned(device, dtype) && cpu::supports(&self.window, input);
        let group = if is_tuned { 0 } else { group_size(input, device) as u64 };
        Footprint {
            kept: per_channel * input[1] as u64,
            forward: per_channel * group * COPIES as u64 / 2,
            backward: per_channel * group * COPIES as u64,
        }
    }
}
