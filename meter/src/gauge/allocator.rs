//! The system allocator, counted.

use super::limit::{self, Barrier, Exhausted, HEAP_LIMIT};
use crate::counters::{self, BASELINE, LIVE, OWN, PEAK, POOLED, above_baseline, is_own};
use crate::lines::sampler;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

static WATCHED_SIZE: AtomicUsize = AtomicUsize::new(0);
static HAS_STOPPED: AtomicBool = AtomicBool::new(false);
static WORKER_HAS_ONE: AtomicBool = AtomicBool::new(false);

/// The system allocator, counted. Without it, memory on the CPU backend is reported as unknown.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;
/// ```
#[derive(Debug)]
pub struct CountingAllocator;

/// Books the system call `allocate`, which gives a block of `layout` in place of `old` bytes.
#[inline]
fn book(layout: Layout, old: usize, allocate: impl Fn() -> *mut u8) -> *mut u8 {
    if HAS_STOPPED.load(Relaxed) {
        return allocate();
    }
    let change = layout.size().wrapping_sub(old);
    if is_own() {
        let mut block = allocate();
        if block.is_null() && limit::release_reserve() {
            block = allocate();
        }
        OWN.fetch_add(if block.is_null() { 0 } else { change }, Relaxed);
        return block;
    }
    let more = layout.size().saturating_sub(old);
    let live = LIVE.fetch_add(more, Relaxed).saturating_add(more);
    let limit = HEAP_LIMIT.load(Relaxed);
    let over_limit = live.saturating_sub(BASELINE.load(Relaxed)) > limit;
    let block = if over_limit { std::ptr::null_mut() } else { allocate() };
    if block.is_null() {
        LIVE.fetch_sub(more, Relaxed);
        let barrier =
            if over_limit { Barrier::Total { limit: limit as u64 } } else { Barrier::System };
        limit::report(Exhausted { live: above_baseline(&LIVE), requested: more as u64, barrier });
        return block;
    }
    if live > PEAK.load(Relaxed) {
        PEAK.fetch_max(live, Relaxed);
    }
    if old > layout.size() {
        LIVE.fetch_sub(old - layout.size(), Relaxed);
    }
    if counters::is_pooled(layout) {
        POOLED.fetch_add(change, Relaxed);
        if rayon::current_thread_index().is_some() && layout.size() == WATCHED_SIZE.load(Relaxed) {
            WORKER_HAS_ONE.store(true, Relaxed);
        }
    }
    sampler::allocated(block.addr(), layout);
    block
}

// SAFETY: every block comes from `System` and goes back to it, with the caller's own arguments.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        book(layout, 0, || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        book(layout, 0, || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if HAS_STOPPED.load(Relaxed) {
            return unsafe { System.dealloc(block, layout) };
        }
        if is_own() {
            OWN.fetch_sub(layout.size(), Relaxed);
        } else {
            if counters::is_pooled(layout) {
                POOLED.fetch_sub(layout.size(), Relaxed);
            }
            LIVE.fetch_sub(layout.size(), Relaxed);
            sampler::freed(block.addr(), layout.size());
        }
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises a size that is valid with this alignment.
        let new = unsafe { Layout::from_size_align_unchecked(size, layout.align()) };
        // Before the call, after which another thread may be given the address.
        if !is_own() {
            sampler::freed(block.addr(), layout.size());
        }
        book(new, layout.size(), || unsafe { System.realloc(block, layout, size) })
    }
}

/// Refuses allocations that would take the live bytes above `bytes`.
pub fn limit_heap(bytes: u64) {
    HEAP_LIMIT.store(usize::try_from(bytes).unwrap_or(usize::MAX), Relaxed);
}

/// For the rest of a process that measures nothing. Counting is a fifth of the time of a prediction.
pub fn stop_counting() {
    HAS_STOPPED.store(true, Relaxed);
}

/// Whether one of rayon's threads has taken a packing buffer of this size since the last call.
pub fn has_worker_packed(bytes: usize) -> bool {
    WATCHED_SIZE.store(bytes, Relaxed);
    WORKER_HAS_ONE.swap(false, Relaxed)
}

/// What the meters of this process hold themselves.
pub fn own_bytes() -> u64 {
    OWN.load(Relaxed) as u64
}
