//! Convolution under a workspace limit.

mod algorithm;
mod cpu;
mod deferred;
mod geometry;
mod gpu;
mod layer;
mod portable;
mod transposed;

pub use layer::ConvLayer;

use crate::deferral::{self, Factored};
use crate::device::{self, Call, Kernels, default_workspace, select};
use crate::footprint::Footprint;
use crate::graph;
use crate::raw::shaped;
use crate::shape::{elements, of_rank};
use algorithm::Plan;
use burn::tensor::{DType, Device, Tensor, ops::ConvOptions};
use deferred::Deferred;
use geometry::{Geometry, Pass};

const KERNELS: Kernels = Kernels::cpu_and_gpu("a convolution");

/// `layer.forward(x)` with a bounded workspace. It is short for `Conv::new().forward(layer, x)`, and has the shapes
/// and panics of [`Conv::apply`].
///
/// ```
/// use burn::{nn::conv::Conv3dConfig, prelude::*};
///
/// let device = Device::flex();
/// let layer = Conv3dConfig::new([3, 8], [3, 3, 3]).init(&device);
/// let x = Tensor::ones([1, 3, 5, 5, 5], &device);
/// assert!(burn_lean::conv(&layer, x.clone()).all_close(layer.forward(x), None, Some(1e-5)));
/// ```
pub fn conv<const D: usize>(layer: &impl ConvLayer<D>, x: Tensor<D>) -> Tensor<D> {
    Conv::new().forward(layer, x)
}

/// Convolution in one to three dimensions that picks its algorithm within a workspace limit.
///
/// ```
/// use burn::{nn::conv::Conv2dConfig, prelude::*, tensor::ops::ConvOptions};
///
/// let device = Device::flex();
/// let conv = burn_lean::Conv::new().workspace(1 << 20).timed();
/// let layer = Conv2dConfig::new([16, 16], [3, 3]).init(&device);
/// let x = Tensor::ones([2, 16, 32, 32], &device);
/// assert_eq!(conv.forward(&layer, x.clone()).dims(), [2, 16, 30, 30]);
///
/// let causal = ConvOptions::new_with_padding([1, 1], [(2, 0), (2, 0)], [1, 1], 1);
/// assert!(conv.footprint(&x.dims(), &layer.weight.dims(), &causal, &device).backward <= 1 << 20);
/// assert_eq!(conv.apply(x, layer.weight.val(), None, causal).dims(), [2, 16, 32, 32]);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Conv {
    workspace: Option<usize>,
    is_timed: bool,
    is_unread: bool,
}

impl Conv {
    /// Chooses by shape, within 16 MiB on the CPU. On a GPU, a pass that unfolds its input stays within 512 MiB.
    /// The other passes unfold nothing, and copy a tensor only if it is not stored channels-last.
    pub fn new() -> Self {
        Self::default()
    }

    /// Limits the workspace of each pass. A limit below the smallest possible piece of work
    /// yields that piece; [`Conv::footprint`] tells.
    pub fn workspace(self, bytes: u64) -> Self {
        Self { workspace: Some(usize::try_from(bytes).unwrap_or(usize::MAX)), ..self }
    }

    /// Times each algorithm that fits on the first call with a shape, and keeps the fastest.
    pub fn timed(self) -> Self {
        Self { is_timed: true, ..self }
    }

    /// Leaves the output's values out, for the last layer of a segment that is being recomputed.
    #[doc(hidden)]
    pub fn unread(self, is_unread: bool) -> Self {
        Self { is_unread, ..self }
    }

    /// As [`Projection::ending_checkpoint`](crate::Projection::ending_checkpoint). Call it within the checkpoint's function.
    pub fn ending_checkpoint(self) -> Self {
        self.unread(crate::recompute::is_recomputing())
    }

    /// Computes `layer.forward(x)`.
    ///
    /// # Panics
    ///
    /// In the same cases as [`Conv::apply`].
    pub fn forward<const D: usize>(&self, layer: &impl ConvLayer<D>, x: Tensor<D>) -> Tensor<D> {
        layer.run(self, x)
    }

    /// The functional form.
    ///
    /// # Shapes
    ///
    /// - x: `[batch, channels_in, ..N axes]`
    /// - weight: `[channels_out, channels_in / groups, ..N axes]`
    ///
    /// # Panics
    ///
    /// If the shapes do not fit each other or the bias, an axis is empty, a stride or dilation is 0,
    /// or the tensors differ in type or device.
    pub fn apply<const D: usize, const N: usize>(
        &self,
        x: Tensor<D>,
        weight: Tensor<D>,
        bias: Option<Tensor<1>>,
        options: ConvOptions<N>,
    ) -> Tensor<D> {
        let geometry = Geometry::new(&x.dims(), &weight.dims(), &options);
        check_bias(bias.as_ref(), geometry.channels_out);
        let ((x, of_x), (weight, of_weight)) = (graph::split(x), graph::split(weight));
        let (bias, of_bias) = bias.map(graph::split).unzip();

        let mut plan = self.plan(geometry, &x.device(), x.dtype());
        if self.is_timed && device::is_real(&x.device()) {
            plan = plan.fastest(&x, &weight);
        }
        let y = if self.is_unread {
            shaped(of_rank(geometry.output()), &x)
        } else {
            crate::device::with_plain_strides(plan.forward(&x, &weight, bias.as_ref()))
        };

        plan.has_held(&x);

        let (wants_x, weight_id) = (of_x.is_tracked(), of_weight.id());
        let wants_bias = of_bias.as_ref().is_some_and(graph::Source::is_tracked);
        let (x, weight) = (weight_id.map(|id| (x, id)), wants_x.then_some(weight));
        let sources = [of_x, of_weight].into_iter().chain(of_bias).collect();
        graph::attach(sources, y, move |gradient| {
            let gradient = plan.prepare(gradient);
            let of_bias = wants_bias.then(|| plan.bias_gradient(&gradient).into_dispatch());
            // The weight goes first: that frees the input before its gradient is allocated.
            let of_weight = x.and_then(|(x, id)| {
                let factors = Deferred::new(plan, x, gradient.clone());
                let due = match plan.is_worth_deferring(wants_x) {
                    true => deferral::offer(id, factors),
                    false => Some(factors),
                };
                due.map(|factors| factors.whole())
            });
            let of_x = weight.map(|weight| plan.input_gradient(&weight, &gradient).into_dispatch());
            plan.has_held(&gradient);
            vec![of_x, of_weight, of_bias]
        })
    }

    /// The memory that it needs for an input and a weight of these shapes, with the algorithm chosen by shape.
    pub fn footprint<const N: usize>(
        &self,
        input: &[usize],
        weight: &[usize],
        options: &ConvOptions<N>,
        device: &Device,
    ) -> Footprint {
        let geometry = Geometry::new(input, weight, options);
        let dtype = DType::from(device.settings().float_dtype);
        let plan = self.plan(geometry, device, dtype);
        let [forward, of_input, of_weight] = Pass::ALL.map(|pass| plan.scratch(pass));
        Footprint {
            kept: (elements(geometry.input()) * dtype.size()) as u64,
            forward: forward as u64,
            backward: of_input.max(of_weight) as u64,
        }
    }

    /// For the benchmark of the cost model: of each pass on the CPU, the algorithms with their seconds, the chosen one first.
    #[doc(hidden)]
    pub fn trials<const D: usize, const N: usize>(
        &self,
        x: &Tensor<D>,
        weight: &Tensor<D>,
        options: &ConvOptions<N>,
    ) -> [Vec<(String, f64)>; 3] {
        let geometry = Geometry::new(&x.dims(), &weight.dims(), options);
        let trials = self.plan(geometry, &x.device(), x.dtype()).trials(x, weight);
        trials.map(|all| {
            all.iter().map(|(own, time)| (format!("{own:?}"), time.as_secs_f64())).collect()
        })
    }

    fn plan(&self, geometry: Geometry, device: &Device, dtype: DType) -> Plan {
        let workspace = self.workspace.unwrap_or_else(|| default_workspace(device));
        let plan =
            Plan::by_shape(geometry, workspace, dtype, select(&KERNELS, Call::on(device, dtype)));
        plan.with_gpu_kernels(self.workspace.unwrap_or(usize::MAX))
    }
}

fn check_bias(bias: Option<&Tensor<1>>, channels: usize) {
    let [len] = bias.map_or([channels], Tensor::dims);
    assert!(len == channels, "the bias has {len} values, and the output {channels} channels");
}
