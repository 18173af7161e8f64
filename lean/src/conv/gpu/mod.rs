//! A convolution's passes on a GPU, none of which unfolds a tensor.
//!
//! The backend's forward convolution is an implicit GEMM where autotune finds that fastest. With a stride of 1, the input's
//! gradient is such a convolution too. Burn's own gradients try an unfolded copy under autotune, and transpose both
//! activations without it.

mod depthwise;
mod direct;
mod flipped;
mod tiled;

use super::geometry::{Axis, Geometry, Pass};
use crate::device::GpuKernel;
use crate::shape::elements;
use burn::backend::{Dispatch, ops::ModuleOps};
use burn::tensor::{Tensor, ops::ConvOptions};

/// The convolution that gives the input's gradient from the output's, with the filters flipped. The stride must be 1.
fn reversed(geometry: &Geometry) -> Geometry {
    let reverse = |axis: Axis| Axis {
        input: axis.output,
        output: axis.input,
        padding: axis.span() as isize - 1 - axis.padding,
        ..axis
    };
    Geometry {
        channels_in: geometry.channels_out,
        channels_out: geometry.channels_in,
        axes: geometry.axes.map(reverse),
        ..*geometry
    }
}

fn is_depthwise(geometry: &Geometry) -> bool {
    geometry.groups > 1 && [geometry.channels_in, geometry.channels_out] == [geometry.groups; 2]
}

fn is_symmetric(geometry: &Geometry) -> bool {
    geometry.axes.iter().all(|axis| axis.symmetric_padding().is_some())
}

fn is_reversible(geometry: &Geometry) -> bool {
    geometry.axes.iter().all(|axis| axis.stride == 1) && is_symmetric(&reversed(geometry))
}

pub(super) fn supports(geometry: &Geometry, pass: Pass) -> bool {
    match pass {
        _ if is_depthwise(geometry) => true,
        Pass::Forward => is_symmetric(geometry),
        // With fewer than three axes, autotune has a matmul for the rest.
        Pass::InputGradient => is_reversible(geometry) || geometry.first_axis == 0,
        Pass::WeightGradient => true,
    }
}

/// The most bytes of workspace. The backend copies an operand that is not stored channels-last.
pub(super) fn scratch(geometry: &Geometry, element_size: usize, pass: Pass) -> usize {
    let with_weight = |operand| (elements(operand) + elements(geometry.weight())) * element_size;
    match (is_depthwise(geometry), pass) {
        (true, Pass::WeightGradient) => depthwise::scratch(geometry) as usize,
        (true, _) => 0,
        (false, Pass::Forward) => with_weight(geometry.input()),
        (false, Pass::InputGradient) if !is_reversible(geometry) => 0,
        (false, Pass::InputGradient) => with_weight(geometry.output()),
        (false, Pass::WeightGradient) => tiled::Tiling::new(geometry).scratch() as usize,
    }
}

fn options<const N: usize>(geometry: &Geometry) -> ConvOptions<N> {
    let axes: [Axis; N] = std::array::from_fn(|at| geometry.axes[at + 3 - N]);
    let padding = axes.map(|axis| axis.symmetric_padding().expect("the geometry is supported"));
    ConvOptions::new(
        axes.map(|axis| axis.stride),
        padding,
        axes.map(|axis| axis.dilation),
        geometry.groups,
    )
}

pub(super) fn forward<const D: usize>(
    geometry: Geometry,
    x: &Tensor<D>,
    weight: &Tensor<D>,
    bias: Option<&Tensor<1>>,
) -> Tensor<D> {
    let ([x, weight], bias) = (
        [x, weight].map(|own| own.clone().into_dispatch()),
        bias.cloned().map(Tensor::into_dispatch),
    );
    Tensor::from_dispatch(match D {
        _ if is_depthwise(&geometry) => depthwise::Filter { geometry, is_backward: false }
            .launch_one([x, weight].into_iter().chain(bias)),
        3 => Dispatch::conv1d(x, weight, bias, options(&geometry)),
        4 => Dispatch::conv2d(x, weight, bias, options(&geometry)),
        _ => Dispatch::conv3d(x, weight, bias, options(&geometry)),
    })
}

pub(super) fn input_gradient<const D: usize>(
    geometry: Geometry,
    weight: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let weight = weight.clone().into_dispatch();
    if is_depthwise(&geometry) {
        let kernel = depthwise::Filter { geometry, is_backward: true };
        return Tensor::from_dispatch(
            kernel.launch_one([gradient.clone().into_dispatch(), weight]),
        );
    }
    if !is_reversible(&geometry) {
        return Tensor::from_dispatch(
            direct::InputGradient(geometry).launch_one([gradient.clone().into_dispatch(), weight]),
        );
    }
    let flipped = flipped::Flip { groups: geometry.groups }.launch_one([weight]);
    forward(reversed(&geometry), gradient, &Tensor::from_dispatch(flipped), None)
}

pub(super) fn weight_gradient<const D: usize>(
    geometry: Geometry,
    x: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let inputs = [x, gradient].map(|own| own.clone().into_dispatch());
    Tensor::from_dispatch(match is_depthwise(&geometry) {
        true => depthwise::WeightGradient(geometry).launch_one(inputs),
        false => tiled::WeightGradient(geometry).launch_one(inputs),
    })
}
