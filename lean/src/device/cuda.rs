//! Switches how CubeCL allocates on a CUDA card.

use burn::backend::DispatchDevice;
use burn::cubecl::MemoryAllocationMode::{self, Auto, Dedicated, Persistent};
use burn::cubecl::config::memory::CudaAllocator;
use burn::cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use burn::tensor::Device;
use cudarc::driver::sys::{self, CUmemPool_attribute, CUresult};

pub(crate) fn use_driver_pool() -> bool {
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    config.memory.cuda.allocator = CudaAllocator::Async;
    CubeClRuntimeConfig::try_set(config) || has_driver_pool()
}

fn has_driver_pool() -> bool {
    CubeClRuntimeConfig::get().memory.cuda.allocator == CudaAllocator::Async
}

/// By default the pool returns its free memory to the system whenever the host waits for the GPU,
/// and every step would have to map it again. Failing here costs only that time.
fn keep_the_pools_memory(ordinal: i32) {
    let (mut pool, mut threshold) = (std::ptr::null_mut(), u64::MAX);
    // SAFETY: the device is open, so the driver is loaded. Each pointer is to a local of the type
    // that the call expects.
    unsafe {
        let has_pools = sys::culib().get::<fn()>(b"cuDeviceGetDefaultMemPool").is_ok();
        if has_pools
            && let Ok(device) = cudarc::driver::result::device::get(ordinal)
            && sys::cuDeviceGetDefaultMemPool(&mut pool, device) == CUresult::CUDA_SUCCESS
        {
            let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast());
        }
    }
}

/// While it lives, this thread's allocations on a CUDA card lie outside the pages.
pub(crate) struct ExactSizes<'a>(&'a Device);

impl<'a> ExactSizes<'a> {
    pub fn begin(device: &'a Device) -> Self {
        switch(device, if has_driver_pool() { Dedicated } else { Persistent });
        Self(device)
    }
}

impl Drop for ExactSizes<'_> {
    fn drop(&mut self) {
        switch(self.0, Auto);
    }
}

/// `Device::memory_persistent_allocations` would need a closure that is `Send` and `Fn`.
fn switch(device: &Device, mode: MemoryAllocationMode) {
    let inner = device.clone().inner();
    let DispatchDevice::Cube(gpu @ burn::cubecl::Device::Cuda(card)) = inner.as_dispatch() else {
        return;
    };
    let client = gpu.client();
    if matches!(mode, Dedicated) {
        keep_the_pools_memory(card.index as i32);
    }
    // Fusion runs ops later than they are called, so those in its queue run first. A device that has
    // failed reports it at the caller's next read.
    let _ = device.flush();
    // SAFETY: the mode belongs to this thread's stream, and `ExactSizes` restores it.
    unsafe { client.allocation_mode(mode) };
}

/// Waits for CubeCL's thread, and not for the GPU, if a copy of so many elements would matter.
pub(super) fn await_allocation(device: &Device, elements: usize) {
    const LEAST_ELEMENTS: usize = 1 << 22;
    let inner = device.clone().inner();
    let is_cuda =
        matches!(inner.as_dispatch(), DispatchDevice::Cube(burn::cubecl::Device::Cuda(_)));
    if is_cuda && elements >= LEAST_ELEMENTS {
        // A device that has failed reports it at the caller's next read.
        let _ = device.flush();
    }
}
