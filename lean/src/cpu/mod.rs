//! Tuned `f32` kernels for the CPU backend. Activations are stored channels-last, so that a vector
//! register holds neighbouring channels. Vector instructions are chosen at run time.

mod buffer;
pub(crate) mod direct;
pub(crate) mod fused;
pub(crate) mod long;
mod product;
mod spare;
mod tasks;
mod tiles;
pub(crate) mod update;
mod vector;
mod view;
pub(crate) mod winograd;

pub(crate) use spare::reusing;
pub(crate) use view::channels_last;

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, Tensor};

pub(crate) fn is_cpu(device: &Device) -> bool {
    match device.clone().inner().as_dispatch() {
        DispatchDevice::Capture(_) => crate::dry::GPU_BUFFER.get().is_none(),
        other => matches!(other, DispatchDevice::Flex(_)),
    }
}

pub(crate) fn is_tuned(device: &Device, dtype: DType) -> bool {
    dtype == DType::F32 && is_cpu(device)
}

/// Whether these kernels handle the tensor.
pub(crate) fn takes<const D: usize>(tensor: &Tensor<D>) -> bool {
    is_tuned(&tensor.device(), tensor.dtype()) && !tensor.dims().contains(&0)
}

/// Whether a kernel is to be recorded in place of being run.
pub(crate) fn is_captured<const D: usize>(tensor: &Tensor<D>) -> bool {
    crate::dry::is_dry(&tensor.device())
}

pub(crate) fn zeros_like(tensor: &Tensor<1>) -> Tensor<1> {
    match takes(tensor) {
        // Like the real one, a single allocation.
        true if is_captured(tensor) => tensor.ones_like(),
        true => buffer::Buffer::zeroed(tensor.dims()[0]).into_row_major(tensor.dims()),
        false => tensor.zeros_like(),
    }
}
