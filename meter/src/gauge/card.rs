//! Imitates a smaller card, from the pools of a larger one.

use super::limit::{Barrier, Exhausted};
use crate::card::Card;
use burn::cubecl::{MemoryPoolKind, MemoryReport};

/// The state of the pools.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pools {
    pub in_use: u64,
    pub reserved: u64,
    /// The size at which new pages are allocated.
    pub page: u64,
    /// The largest that a page has ever held. A buffer outside the pages has no limit on CUDA.
    pub largest_buffer: u64,
}

impl From<MemoryReport> for Pools {
    fn from(report: MemoryReport) -> Self {
        let (usage, pools) = (report.usage(), || report.streams.iter().map(|stream| &stream.pools));
        let paged = || pools().flat_map(|pools| &pools.dynamic);
        let page_sizes = paged().filter_map(|pool| match pool.kind {
            MemoryPoolKind::Adaptive { page_size, .. } => Some(page_size),
            _ => None,
        });
        Self {
            in_use: usage.bytes_in_use,
            reserved: usage.bytes_reserved,
            page: page_sizes.max().unwrap_or(0),
            largest_buffer: paged().map(|pool| pool.largest_alloc).max().unwrap_or(0),
        }
    }
}

/// What `card` would have refused between two launches of the model's own. `tuned_buffer` is the
/// largest buffer that first appeared in tuning, and `release` gives up the free pages.
pub(super) fn refusal(
    card: &Card,
    [before, now]: [Pools; 2],
    tuned_buffer: u64,
    release: impl FnOnce() -> Pools,
) -> Option<Exhausted> {
    let (live, rise) = (before.in_use, now.in_use.saturating_sub(before.in_use));
    let is_the_models = now.largest_buffer > tuned_buffer || rise >= now.largest_buffer;
    if is_the_models && now.largest_buffer > card.buffer_limit() {
        let barrier = Barrier::Buffer { limit: card.bytes };
        return Some(Exhausted { live, requested: now.largest_buffer, barrier });
    }
    if now.reserved <= card.room() {
        return None;
    }
    // Pages that grew for a candidate which the card would have refused say nothing about it.
    let reserved = if tuned_buffer > card.buffer_limit() { now.in_use } else { release().reserved };
    let barrier = Barrier::Card { reserved, context: card.context(), limit: card.bytes };
    (reserved > card.room()).then_some(Exhausted { live, requested: rise, barrier })
}
