//! How much workspace one op may use.

use burn::backend::DispatchDevice;
use burn::tensor::Device;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// About the size of a CPU's last cache.
const CPU_WORKSPACE: usize = 16 << 20;
const MAX_GPU_WORKSPACE: u64 = 512 << 20;

/// This is global because ops deep in a model need it, and a Burn device has no room for extra data.
static IMITATED_BUFFER_LIMIT: AtomicU64 = AtomicU64::new(u64::MAX);

/// Makes every op in this process size its workspace as on a GPU with this limit.
pub fn imitate_buffer_limit(bytes: u64) {
    IMITATED_BUFFER_LIMIT.store(bytes, Relaxed);
}

/// The workspace on a GPU: a quarter of its largest buffer, so that launches stay few. It is rounded down to a power of two, so that
/// cards of about the same size run the same ops.
pub fn gpu_workspace(buffer_limit: u64) -> u64 {
    let limit = buffer_limit.min(IMITATED_BUFFER_LIMIT.load(Relaxed));
    1 << (limit / 4).clamp(1, MAX_GPU_WORKSPACE).ilog2()
}

/// The bytes of workspace that one op may use unless its caller says otherwise.
pub(crate) fn default_workspace(device: &Device) -> usize {
    let largest_buffer = match device.clone().inner().as_dispatch() {
        DispatchDevice::Capture(_) => burn_repro_recorder::gpu_buffer_limit(device),
        #[cfg(feature = "cubecl")]
        DispatchDevice::Cube(gpu) => Some(gpu.client().properties().memory.max_page_size),
        _ => None,
    };
    largest_buffer.map_or(CPU_WORKSPACE, |bytes| gpu_workspace(bytes) as usize)
}
