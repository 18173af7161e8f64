//! Keeps a CUDA card from filling up with half-empty pages.
//!
//! CubeCL carves tensors out of pages that are each as large as the largest tensor so far, and a
//! training step leaves about a third of them unusable. On other devices these functions do nothing.

#[cfg(feature = "cuda")]
use crate::device::cuda;
use burn::tensor::Device;

/// Makes CubeCL allocate from the driver's stream-ordered pool (`cudaMallocAsync`), which takes
/// freed memory back without waiting for the GPU.
///
/// Call it before the first device is opened. Later it is too late, and returns `false`.
pub fn use_driver_pool() -> bool {
    #[cfg(feature = "cuda")]
    return cuda::use_driver_pool();
    #[cfg(not(feature = "cuda"))]
    true
}

/// Runs `work` with each new tensor in an allocation of exactly its size, outside the pages. A job
/// then needs only its peak, and no buffer is too large.
///
/// After [`use_driver_pool`], a freed tensor goes back to that pool at once, and the pool keeps the
/// memory for this process. Otherwise freeing would stall the GPU, so each allocation is kept for
/// the next tensor of its size until the card is full.
///
/// ```
/// use burn::prelude::*;
/// use burn_lean::allocator;
///
/// allocator::use_driver_pool();
/// let device = Device::flex();
/// let x = allocator::with_exact_sizes(&device, || Tensor::<1>::ones([8], &device));
/// assert_eq!(x.dims(), [8]);
/// ```
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn with_exact_sizes<T>(device: &Device, work: impl FnOnce() -> T) -> T {
    #[cfg(feature = "cuda")]
    let _exact = cuda::ExactSizes::begin(device);
    work()
}
