//! How full a CUDA card is, by the driver's own count.

use cudarc::driver::result;

/// The bytes in use on the card with this ordinal, by every process and by the driver.
pub(super) fn used_bytes(ordinal: i32) -> Option<u64> {
    let device = result::device::get(ordinal).ok()?;
    // SAFETY: the driver has just named the device. Its primary context is the one that CubeCL holds
    // for the life of the process, so retaining it creates nothing.
    unsafe { result::ctx::set_current(result::primary_ctx::retain(device).ok()?).ok()? };
    let (free, total) = result::mem_get_info().ok()?;
    Some(total.saturating_sub(free) as u64)
}
