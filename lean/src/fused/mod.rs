//! Batch norm, max-pool, a residual and an activation as one op.

mod attached;
mod cpu;
pub(crate) mod gpu;
mod portable;
mod stage;
mod window;

pub(crate) use window::Window;

use crate::activation::Activation;
use crate::branches;
use crate::cpu::half::{self, Planes};
use crate::device::{self, Call, Implementation, Kernels, select};
use crate::footprint::Footprint;
use crate::raw::{DynTensor, any_rank};
use crate::shape::volume;
use crate::weight::dense;
use burn::nn::BatchNorm;
use burn::tensor::{DType, Device, Tensor};
use portable::{COPIES, group_size};
use stage::{Norm, Stage};

const KERNELS: Kernels = Kernels::cpu_and_gpu("a batch norm or a max pool");

/// `activation(max_pool(batch_norm(x)))`, where each part is optional. Burn's layers save three or four tensors
/// for the backward pass, and this saves one. A ReLU before the pool gives the same result as one after it.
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
    activation: Option<Activation>,
}

impl Default for Fused<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Fused<'a> {
    /// The identity, to add parts to.
    pub fn new() -> Self {
        Self { norm: None, window: Window::NONE, pooled_axes: 0, activation: None }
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
        self.activation(Activation::Relu)
    }

    /// Ends with this activation. After a pool, any activation but ReLU saves one more tensor.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Applies the parts in order.
    ///
    /// # Shapes
    ///
    /// `[batch, channels]` and up to three spatial axes.
    ///
    /// # Panics
    ///
    /// If the pool has other axes than `x` or is larger, or if one of the batch norm's four vectors
    /// has another length than `x` has channels.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        Tensor::from_dispatch(self.of_any_rank(any_rank(x.into_dispatch()), None).into_dispatch())
    }

    /// [`Self::forward`], with `residual` added just before the activation.
    ///
    /// # Panics
    ///
    /// In the same cases as [`Self::forward`], and if `residual` has another shape than the output.
    pub fn forward_adding<const D: usize>(&self, x: Tensor<D>, residual: Tensor<D>) -> Tensor<D> {
        let [x, residual] = [x, residual].map(|tensor| any_rank(tensor.into_dispatch()));
        Tensor::from_dispatch(self.of_any_rank(x, Some(residual)).into_dispatch())
    }

    /// Runs as many of the parts as it can in one pass, and the others as separate ops.
    fn of_any_rank(&self, x: DynTensor, residual: Option<DynTensor>) -> DynTensor {
        self.check(&x.shape());
        let output = self.window.output(volume(&x.shape()));
        assert!(
            residual.iter().all(|own| volume(&own.shape()) == output),
            "the residual does not have the output's shape"
        );
        let has_pool = self.window != Window::NONE;
        let has_pass = has_pool || self.norm.is_some();
        let implementation = select(&KERNELS, &x);
        let fuses_residual =
            has_pass && !has_pool && !matches!(implementation, Implementation::Portable(_));
        let is_fusable = |activation: &Activation| match residual {
            Some(_) => fuses_residual && activation.keeps_output(),
            None => has_pass && (!has_pool || *activation == Activation::Relu),
        };
        let activation = self.activation.filter(is_fusable);
        let (own, later) = if fuses_residual { (residual, None) } else { (None, residual) };
        let y = match x.shape().len() {
            _ if !has_pass => x,
            2 => self.pass::<2>(implementation, x, own, activation),
            3 => self.pass::<3>(implementation, x, own, activation),
            4 => self.pass::<4>(implementation, x, own, activation),
            _ => self.pass::<5>(implementation, x, own, activation),
        };
        let y = later.into_iter().fold(y, branches::join);
        self.activation
            .filter(|_| activation.is_none())
            .into_iter()
            .fold(y, |y, later| later.forward(y))
    }

    fn pass<const D: usize>(
        &self,
        implementation: Implementation,
        x: DynTensor,
        residual: Option<DynTensor>,
        activation: Option<Activation>,
    ) -> DynTensor {
        let norm = self.norm.map(|norm| {
            let running = || {
                [&norm.running_mean, &norm.running_var]
                    .map(|state| device::inner(state.value().dequantize()))
            };
            let fixed = (!x.is_autodiff() || !norm.training.is_enabled()).then(running);
            Norm {
                gamma: dense(&norm.gamma),
                beta: dense(&norm.beta),
                epsilon: norm.epsilon,
                fixed,
            }
        });
        let stage = Stage { norm, window: self.window, activation };
        let (y, statistics) =
            stage.apply(implementation, Tensor::<D>::from_dispatch(x.into_dispatch()), residual);
        if let Some((norm, statistics)) = self.norm.zip(statistics) {
            for (state, batch) in
                [&norm.running_mean, &norm.running_var].into_iter().zip(statistics)
            {
                let running = state.value_sync().dequantize();
                let batch = half::cast(batch * norm.momentum, running.dtype());
                let running = running * (1.0 - norm.momentum) + batch;
                state.update(device::autodiff(running.detach()));
            }
        }
        y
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

    /// The memory that it needs for an input of this shape.
    pub fn footprint(&self, input: &[usize], device: &Device) -> Footprint {
        let (dtype, input) = (DType::from(device.settings().float_dtype), volume(input));
        let per_channel = (input.iter().product::<usize>() / input[1].max(1) * dtype.size()) as u64;
        let kept = per_channel * input[1] as u64;
        let implementation = select(&KERNELS, Call::on(device, dtype));
        if implementation == Implementation::Gpu && kept > 0 {
            let [forward, backward] =
                gpu::Form::new(self.norm.map(|_| true), self.window, None).workspace(input);
            return Footprint { kept, forward, backward };
        }
        if implementation != Implementation::Cpu {
            let copies = per_channel * (group_size(input, device) * COPIES) as u64;
            return Footprint { kept, forward: copies / 2, backward: copies };
        }
        if dtype == DType::F32 || self.window == Window::NONE || kept == 0 {
            return Footprint { kept, forward: 0, backward: 0 };
        }
        let Planes { samples, channels } = Planes::new(&input, &input, 0);
        let part =
            (samples * channels * input[2..].iter().product::<usize>() * size_of::<f32>()) as u64;
        Footprint { kept, forward: 2 * part, backward: 3 * part + self.norm.map_or(0, |_| kept) }
    }
}
