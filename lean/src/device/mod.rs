//! All that depends on the kind of device: the choice of an implementation, and how a kernel is launched.

mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod gpu;
mod select;
mod workspace;

pub(crate) use burn_repro_recorder::{Access, Gradients, Needs, Output, Storage, autodiff, inner};
pub(crate) use cpu::CpuKernel;
pub(crate) use gpu::GpuKernel;
pub(crate) use select::{Call, F32_AND_HALF, Implementation, Kernels, select};
pub use select::{gpu_fallbacks, has_gpu_kernels};
pub(crate) use workspace::default_workspace;
pub use workspace::{gpu_workspace, imitate_buffer_limit};

use crate::raw::{DynTensor, Raw, any_rank, reshaped};
use burn::tensor::kind::Basic;
use burn::tensor::{Device, Distribution, Tensor};
use burn_repro_recorder::{self as recorder, is_capture};

/// Whether the device computes values, where a recording device only notes the ops.
pub(crate) fn is_real(device: &Device) -> bool {
    !is_capture(device)
}

/// The rounds of a loop in which every round needs the same memory. A recording plays only the first
/// few, since the others would add nothing to the peak.
pub(crate) fn rounds<I: Iterator>(device: &Device, all: I) -> std::iter::Take<I> {
    all.take(if is_capture(device) { 3 } else { usize::MAX })
}

/// A new tensor that the caller is about to fill part by part, once it is safe to write in place.
///
/// CubeCL allocates on a thread of its own, and on CUDA a buffer counts as shared while the driver
/// is allocating it. A write at that moment would copy the whole tensor first.
pub(crate) fn once_allocated<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Tensor<D, K> {
    #[cfg(feature = "cuda")]
    cuda::await_allocation(&tensor.device(), tensor.shape().num_elements());
    tensor
}

/// On a GPU, Burn's fused kernels misread a channels-last tensor that has one channel. This gives it a row-major tensor's strides.
pub(crate) fn with_plain_strides<const D: usize>(y: Tensor<D>) -> Tensor<D> {
    let dims = y.shape().to_vec();
    if dims.len() < 3 || dims[1] != 1 || !has_gpu_kernels(&y.device()) {
        return y;
    }
    let rows: DynTensor = reshaped(y.into_dispatch(), &[dims[0], dims[2..].iter().product()]);
    reshaped(rows.into_dispatch(), &dims)
}

/// Drops a tensor, and shows a recording that it lived until now.
pub(crate) fn release(tensor: Raw) {
    let tensor = any_rank(tensor);
    if !std::thread::panicking() && recorder::is_recording(&tensor.device()) {
        recorder::read(tensor);
    }
}

/// Advances the device's generator, and derives a seed from its numbers.
pub(crate) fn draw_seed(device: &Device) -> u64 {
    if is_capture(device) {
        return 0;
    }
    let draws = Tensor::<1>::random([8], Distribution::Default, &device.clone().inner());
    // A device that has failed reports it at the caller's next read.
    let draws = draws.try_into_vec_as::<f32>().unwrap_or_default();
    draws.iter().fold(0, |seed, draw| seed.rotate_left(8) ^ u64::from(draw.to_bits()))
}

pub(crate) fn seed(device: &Device, seed: u64) {
    if !is_capture(device) {
        device.seed(seed);
    }
}
