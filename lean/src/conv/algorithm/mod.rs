//! A convolution's algorithms, and its three passes: forward, the input's gradient, the weight's gradient.

mod choice;
mod kernel;
mod widened;

use super::geometry::{Geometry, Pass, Task};
use super::portable::{long, sliced};
use super::{cpu, gpu};
use crate::cpu::{sums::channel_sums, view::channels_last};
use crate::device::{CpuKernel, GpuKernel, Implementation, gpu::columns::ChannelSums};
use crate::shape::elements;
use burn::tensor::Tensor;
use kernel::{AddBias, Kernel};

/// From this many taps on, a 1D filter is handled as a matmul along its length. Burn's autotune
/// launches about 22 kernels per tap for a weight gradient, and the CPU kernels copy whole filters.
const LONG_FILTER: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Algorithm {
    /// The backend's own kernels, on slices that fit the workspace.
    Sliced,
    /// Matmuls over blocks of the filter's taps.
    Long,
    /// CPU: a matmul that reads overlapping rows in place.
    Direct,
    /// CPU: a quarter of the multiplications, for 3×3 planes.
    Winograd,
    /// CPU: vectors of positions, for groups of few channels.
    Planar,
    /// CPU: one filter for each channel.
    Depthwise,
    /// CPU, in half precision: one of the above on slices in `f32`.
    Widened,
    /// GPU: the whole pass at once, with nothing unfolded.
    Gpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub geometry: Geometry,
    /// One for each [`Pass`].
    pub algorithms: [Algorithm; 3],
    /// In elements.
    pub workspace: usize,
    pub element_size: usize,
    pub implementation: Implementation,
}

impl Plan {
    /// The bytes of workspace that a pass needs.
    pub fn scratch(&self, pass: Pass) -> usize {
        let (geometry, workspace) = (&self.geometry, self.workspace);
        let elements = match self.algorithms[pass as usize] {
            Algorithm::Gpu => return gpu::scratch(geometry, self.element_size, pass),
            Algorithm::Sliced => sliced::scratch(&self.task()),
            Algorithm::Widened => widened::scratch(&self.task(), pass),
            Algorithm::Long if self.has_long_kernel(pass) => 0,
            Algorithm::Long => long::scratch(&self.task()),
            Algorithm::Direct => cpu::direct::scratch(geometry, workspace, pass),
            Algorithm::Planar => cpu::planar::scratch(geometry, workspace, pass),
            Algorithm::Depthwise => cpu::depthwise::scratch(geometry, workspace, pass),
            Algorithm::Winograd => cpu::winograd::scratch(geometry, workspace, pass),
        };
        elements * self.element_size
    }

    /// Half precision is widened in all three passes or in none, so the forward pass tells.
    fn is_widened(&self) -> bool {
        self.algorithms[Pass::Forward as usize] == Algorithm::Widened
    }

    /// Whether the CPU kernels can read the tensors as they are.
    pub fn is_f32_on_cpu(&self) -> bool {
        self.implementation == Implementation::Cpu && self.element_size == size_of::<f32>()
    }

    fn has_long_kernel(&self, pass: Pass) -> bool {
        self.is_f32_on_cpu() && self.geometry.axes[2].dilation == 1 && pass != Pass::InputGradient
    }

    fn task(&self) -> Task {
        Task { geometry: self.geometry, workspace: self.workspace }
    }

    /// Whether the CPU's kernels do the work, in whatever type.
    fn is_by_channel(&self) -> bool {
        self.is_f32_on_cpu() || self.is_widened()
    }

    /// The CPU kernel that computes a pass, if one does.
    fn kernel<const D: usize>(&self, pass: Pass) -> Option<Kernel<D>> {
        let is_kernel = match self.algorithms[pass as usize] {
            Algorithm::Sliced | Algorithm::Widened | Algorithm::Gpu => false,
            Algorithm::Long => self.has_long_kernel(pass),
            Algorithm::Direct | Algorithm::Planar | Algorithm::Depthwise | Algorithm::Winograd => {
                true
            }
        };
        is_kernel.then_some(Kernel { plan: *self, pass })
    }

    /// Whether the weight's gradient is larger than what must be kept to compute it later.
    /// An input that is not an activation is the caller's, and stays alive anyway.
    pub fn is_worth_deferring(&self, is_activation: bool) -> bool {
        let Geometry { groups, .. } = self.geometry;
        let input = if is_activation { elements(self.geometry.input()) } else { 0 };
        groups == 1 && input + elements(self.geometry.output()) < elements(self.geometry.weight())
    }

    pub fn forward<const D: usize>(
        &self,
        x: &Tensor<D>,
        weight: &Tensor<D>,
        bias: Option<&Tensor<1>>,
    ) -> Tensor<D> {
        if let Some(kernel) = self.kernel(Pass::Forward) {
            return kernel.apply([x, weight], bias);
        }
        match self.algorithms[Pass::Forward as usize] {
            Algorithm::Widened => widened::forward(&self.task(), x, weight, bias),
            Algorithm::Gpu => gpu::forward(self.geometry, x, weight, bias),
            Algorithm::Long => long::forward(&self.task(), x, weight, bias),
            _ => sliced::forward(&self.task(), x, weight, bias),
        }
    }

    /// Shows a recording that a pass only borrowed its operand. A GPU backend frees one that it owns as soon as it has a copy.
    pub fn has_held<const D: usize>(&self, operand: &Tensor<D>) {
        if self.implementation == Implementation::Gpu {
            crate::device::release(operand.clone().into_dispatch());
        }
    }

    /// Lays the output's gradient out once for the passes that read it.
    pub fn prepare<const D: usize>(&self, gradient: Tensor<D>) -> Tensor<D> {
        if self.is_by_channel() { channels_last(gradient) } else { gradient }
    }

    pub fn add_bias<const D: usize>(&self, y: Tensor<D>, bias: Tensor<1>) -> Tensor<D> {
        if !self.is_by_channel() || self.algorithms[Pass::InputGradient as usize] == Algorithm::Long
        {
            return y + bias.unsqueeze::<D>().swap_dims(1, D - 1);
        }
        Tensor::from_dispatch(AddBias.launch_one([y.into_dispatch(), bias.into_dispatch()]))
    }

    pub fn bias_gradient<const D: usize>(&self, gradient: &Tensor<D>) -> Tensor<1> {
        if self.is_by_channel() {
            return channel_sums(gradient);
        }
        if self.implementation == Implementation::Gpu {
            return Tensor::from_dispatch(
                ChannelSums.launch_one([gradient.clone().into_dispatch()]),
            );
        }
        let others: Vec<usize> = (0..D).filter(|axis| *axis != 1).collect();
        gradient.clone().sum_dims(&others).reshape([gradient.dims()[1]])
    }

    pub fn input_gradient<const D: usize>(
        &self,
        weight: &Tensor<D>,
        gradient: &Tensor<D>,
    ) -> Tensor<D> {
        if let Some(kernel) = self.kernel(Pass::InputGradient) {
            return kernel.apply([weight, gradient], None);
        }
        match self.algorithms[Pass::InputGradient as usize] {
            Algorithm::Widened => widened::input_gradient(&self.task(), weight, gradient),
            Algorithm::Gpu => gpu::input_gradient(self.geometry, weight, gradient),
            Algorithm::Long => long::input_gradient(&self.task(), weight, gradient),
            _ => sliced::input_gradient(&self.task(), weight, gradient),
        }
    }

    pub fn weight_gradient<const D: usize>(
        &self,
        x: &Tensor<D>,
        gradient: &Tensor<D>,
    ) -> Tensor<D> {
        if let Some(kernel) = self.kernel(Pass::WeightGradient) {
            return kernel.apply([x, gradient], None);
        }
        match self.algorithms[Pass::WeightGradient as usize] {
            Algorithm::Widened => widened::weight_gradient(&self.task(), x, gradient),
            Algorithm::Gpu => gpu::weight_gradient(self.geometry, x, gradient),
            Algorithm::Long => long::weight_gradient(&self.task(), x, gradient),
            _ => sliced::weight_gradient(&self.task(), x, gradient),
        }
    }
}
