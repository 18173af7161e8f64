//! Imitates a smaller card, from the pools of a larger one.

use super::limit::{Barrier, Exhausted};
use burn::cubecl::MemoryReport;

/// CubeCL gives one buffer at most this part of a CUDA card.
const BUFFERS_PER_CARD: u64 = 4;

/// The state of the pools.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pools {
    pub in_use: u64,
    pub reserved: u64,
    /// Ever.
    pub largest_buffer: u64,
    /// Only the probe of the card's bandwidth takes dedicated memory.
    pub is_probing: bool,
}

impl From<MemoryReport> for Pools {
    fn from(report: MemoryReport) -> Self {
        let (usage, pools) = (report.usage(), || report.streams.iter().map(|stream| &stream.pools));
        let pooled = pools().flat_map(|pools| pools.dynamic.iter().chain([&pools.persistent]));
        Self {
            in_use: usage.bytes_in_use,
            reserved: usage.bytes_reserved,
            largest_buffer: pooled.map(|pool| pool.largest_alloc).max().unwrap_or(0),
            is_probing: pools().any(|pools| pools.dedicated.usage.bytes_in_use > 0),
        }
    }
}

pub(super) struct SmallerCard {
    pub size: u64,
    pub is_cuda: bool,
}

impl SmallerCard {
    pub fn allows_buffer(&self, bytes: u64) -> bool {
        !self.is_cuda || bytes <= self.size / BUFFERS_PER_CARD
    }

    /// What the card would have refused between two launches of the model's own. `tuned_buffer` is
    /// the largest buffer that first appeared in tuning, and `release` gives up the free pages.
    pub fn refusal(
        &self,
        [before, now]: [Pools; 2],
        tuned_buffer: u64,
        release: impl FnOnce() -> Pools,
    ) -> Option<Exhausted> {
        let (live, limit, rise) =
            (before.in_use, self.size, now.in_use.saturating_sub(before.in_use));
        let is_the_models = now.largest_buffer > tuned_buffer || rise >= now.largest_buffer;
        if is_the_models && !self.allows_buffer(now.largest_buffer) {
            let barrier = Barrier::Buffer { limit };
            return Some(Exhausted { live, requested: now.largest_buffer, barrier });
        }
        if now.in_use > limit {
            return Some(Exhausted { live, requested: rise, barrier: Barrier::Total { limit } });
        }
        // Pages that grew for a candidate which the card would have refused say nothing about it.
        if now.reserved <= limit || !self.allows_buffer(tuned_buffer) {
            return None;
        }
        let reserved = release().reserved;
        let barrier = Barrier::Pages { reserved, limit };
        (reserved > limit).then_some(Exhausted { live, requested: rise, barrier })
    }
}
