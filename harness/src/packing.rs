//! Makes the peak on the CPU the same in every run.
//!
//! Each thread that multiplies matrices keeps a buffer for good. In a long training all of them
//! come to have one, but within a few steps it is chance which do.

use gemm_common::cache::CACHE_INFO;
use gemm_common::gemm::L2_SLAB;

/// Once one of the pool's threads has its buffer, gives the others theirs.
pub(crate) fn settle() {
    if burn_meter::events::has_worker_packed(CACHE_INFO[1].cache_bytes) {
        rayon::broadcast(|_| L2_SLAB.with(|_| ()));
    }
}
