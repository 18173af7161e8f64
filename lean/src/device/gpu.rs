//! The workspace that follows from a GPU's limit on one buffer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const MOST_WORKSPACE: u64 = 512 << 20;

/// Ops deep in a model ask for it, and a device of Burn's can carry nothing of ours.
static IMITATED_BUFFER_LIMIT: AtomicU64 = AtomicU64::new(u64::MAX);

/// Makes every op in this process size its workspace as on a GPU with this limit.
pub fn imitate_buffer_limit(bytes: u64) {
    IMITATED_BUFFER_LIMIT.store(bytes, Relaxed);
}

/// A quarter of the limit, so that launches stay few. It is rounded down to a power of two, so that
/// cards of about the same size run the same ops.
pub fn gpu_workspace(buffer_limit: u64) -> u64 {
    let limit = buffer_limit.min(IMITATED_BUFFER_LIMIT.load(Relaxed));
    1 << (limit / 4).clamp(1, MOST_WORKSPACE).ilog2()
}
