//! Element-wise activations that save one tensor for the backward pass.

pub(crate) mod channelwise;
mod cpu;
pub(crate) mod gpu;
mod portable;

pub(crate) use cpu::apply;

use crate::device::{CpuKernel, GpuKernel, Implementation, Kernels, select};
use crate::graph;
use crate::raw::{DynTensor, Raw, any_rank, exactly};
use burn::tensor::Tensor;

const KERNELS: Kernels = Kernels::cpu_and_gpu("an activation");

/// An element-wise activation that saves one tensor for the backward pass, where Burn's save up to four.
///
/// ```
/// use burn::{prelude::*, tensor::activation::silu};
///
/// let x = Tensor::<1>::from_floats([-1.0, 0.5, 2.0], &Device::flex());
/// assert!(burn_lean::Activation::Silu.forward(x.clone()).all_close(silu(x), None, Some(1e-6)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`, as Burn's `relu`.
    Relu,
    /// `min(max(x, 0), 6)`, as Burn's `relu6`.
    Relu6,
    /// `x · (1 + erf(x / √2)) / 2`, as Burn's `gelu`.
    Gelu,
    /// `x · (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2`, as Burn's `gelu_approximate`.
    GeluTanh,
    /// `x · sigmoid(x)`, as Burn's `silu`.
    Silu,
    /// `1 / (1 + exp(−x))`, as Burn's `sigmoid`.
    Sigmoid,
    /// Burn's `tanh`.
    Tanh,
    /// `x · min(max(x / 6 + 1/2, 0), 1)`, as Burn's `hard_swish`.
    HardSwish,
}

impl Activation {
    /// Applies the activation to each element.
    ///
    /// # Shapes
    ///
    /// Any shape; the output has the same.
    pub fn forward<const D: usize>(self, x: Tensor<D>) -> Tensor<D> {
        Tensor::from_dispatch(self.of_any_rank(any_rank(x.into_dispatch())).into_dispatch())
    }

    /// `self.forward(gate) · values`, as in SwiGLU and GEGLU. On a GPU it is one kernel in each pass, and does not save
    /// the activation's output.
    ///
    /// ```
    /// use burn::prelude::*;
    ///
    /// let [gate, values] = [[-1.0, 2.0], [3.0, 4.0]].map(|own| Tensor::<1>::from_floats(own, &Device::flex()));
    /// assert_eq!(burn_lean::Activation::Relu.gate(gate, values).try_into_vec_as::<f32>().unwrap(), [0.0, 8.0]);
    /// ```
    ///
    /// # Shapes
    ///
    /// Both inputs and the output have the same shape.
    ///
    /// # Panics
    ///
    /// If the inputs differ in shape, type or device.
    pub fn gate<const D: usize>(self, gate: Tensor<D>, values: Tensor<D>) -> Tensor<D> {
        let shapes = [gate.shape(), values.shape()];
        assert!(
            shapes[0] == shapes[1],
            "the gate {:?} does not fit the values {:?}",
            &shapes[0][..],
            &shapes[1][..]
        );
        if select(&KERNELS, &gate) != Implementation::Gpu {
            return self.forward(gate) * values;
        }
        let [(gate, of_gate), (values, of_values)] = [gate, values].map(graph::split);
        let inputs = [gate, values].map(Tensor::into_dispatch);
        let saved = (of_gate.is_tracked() || of_values.is_tracked()).then(|| inputs.clone());
        let y = Tensor::from_dispatch(gpu::Forward(self).launch_one(inputs));
        graph::attach(vec![of_gate, of_values], y, move |gradient| {
            let [gate, values] = saved.expect("a tracked op saves its inputs");
            let found = gpu::GateBackward(self).launch([gate, values, gradient.into_dispatch()]);
            exactly::<_, 2>(found).map(Some).into()
        })
    }

    /// Whether the saved tensor is the output, which the next layer probably saves anyway, and not the input.
    pub fn keeps_output(self) -> bool {
        matches!(self, Self::Relu | Self::Relu6 | Self::Sigmoid | Self::Tanh)
    }

    fn of_any_rank(self, x: DynTensor) -> DynTensor {
        let (x, source) = graph::split(x);
        let input = (source.is_tracked() && !self.keeps_output()).then(|| x.clone());
        let y = match select(&KERNELS, &x) {
            Implementation::Cpu => any_rank(cpu::Forward(self).launch_one([x.into_dispatch()])),
            Implementation::Gpu => any_rank(gpu::Forward(self).launch_one([x.into_dispatch()])),
            Implementation::Portable(_) => self.with_burns_ops(x),
        };
        let saved = input.unwrap_or_else(|| y.clone());
        graph::attach(vec![source], y, move |gradient| vec![Some(self.backward(saved, gradient))])
    }

    /// The input's gradient. [`Self::keeps_output`] tells what `saved` is.
    pub(crate) fn backward(self, saved: DynTensor, gradient: DynTensor) -> Raw {
        match select(&KERNELS, &saved) {
            Implementation::Cpu => {
                cpu::Backward(self).launch_one([saved, gradient].map(Tensor::into_dispatch))
            }
            Implementation::Gpu => {
                gpu::Backward(self).launch_one([saved, gradient].map(Tensor::into_dispatch))
            }
            Implementation::Portable(_) => {
                portable::backward(self, saved, gradient).into_dispatch()
            }
        }
    }
}
