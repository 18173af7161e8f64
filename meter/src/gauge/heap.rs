//! Exact live and peak bytes of the heap, where the CPU backend keeps its tensors.

use super::limit::{self, Barrier, Exhausted, HEAP_LIMIT};
use super::{Gauge, resident};
use crate::event::Reading;
use crate::trace::Level;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
/// Laps lower `PEAK`; this is the highest of those that the phase has finished.
static EARLIER_LAPS: AtomicUsize = AtomicUsize::new(0);
/// Blocks aligned to a cache line. Tensors are not, so these are the matrix kernels' packing buffers.
static POOLED: AtomicUsize = AtomicUsize::new(0);
const CACHE_LINE: usize = 64;
/// `LIVE` when the latest meter started: what the process held before the training did.
static BASELINE: AtomicUsize = AtomicUsize::new(0);

/// The system allocator, counted. Without it, memory on the CPU backend is reported as unknown.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;
/// ```
#[derive(Debug)]
pub struct CountingAllocator;

/// Books `bytes` around the system call `allocate`.
#[inline]
fn grow(bytes: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    let live = LIVE.fetch_add(bytes, Relaxed).saturating_add(bytes);
    let limit = HEAP_LIMIT.load(Relaxed);
    let over_limit = live.saturating_sub(BASELINE.load(Relaxed)) > limit;
    let block = if over_limit { std::ptr::null_mut() } else { allocate() };
    if block.is_null() {
        LIVE.fetch_sub(bytes, Relaxed);
        let barrier =
            if over_limit { Barrier::Total { limit: limit as u64 } } else { Barrier::System };
        limit::report(Exhausted { live: above_baseline(&LIVE), requested: bytes as u64, barrier });
    } else if live > PEAK.load(Relaxed) {
        PEAK.fetch_max(live, Relaxed);
    }
    block
}

#[inline]
fn note_pooled(layout: Layout, change: usize) {
    if layout.align() >= CACHE_LINE {
        POOLED.fetch_add(change, Relaxed);
    }
}

// SAFETY: every block comes from `System` and goes back to it, with the caller's own arguments.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note_pooled(layout, layout.size());
        grow(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        note_pooled(layout, layout.size());
        grow(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        note_pooled(layout, layout.size().wrapping_neg());
        LIVE.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let more = size.saturating_sub(layout.size());
        let moved = grow(more, || unsafe { System.realloc(block, layout, size) });
        if !moved.is_null() {
            note_pooled(layout, size.wrapping_sub(layout.size()));
            LIVE.fetch_sub(layout.size().saturating_sub(size), Relaxed);
        }
        moved
    }
}

/// Refuses allocations that would take the live bytes above `bytes`.
pub fn limit_heap(bytes: u64) {
    HEAP_LIMIT.store(usize::try_from(bytes).unwrap_or(usize::MAX), Relaxed);
}

pub(crate) fn is_installed() -> bool {
    PEAK.load(Relaxed) > 0
}

fn above_baseline(counter: &AtomicUsize) -> u64 {
    counter.load(Relaxed).saturating_sub(BASELINE.load(Relaxed)) as u64
}

pub(crate) struct HeapGauge {
    pooled_before: usize,
}

impl HeapGauge {
    pub fn start() -> Self {
        BASELINE.store(LIVE.load(Relaxed), Relaxed);
        Self { pooled_before: POOLED.load(Relaxed) }
    }
}

impl Gauge for HeapGauge {
    fn open(&self) {
        PEAK.store(LIVE.load(Relaxed), Relaxed);
        EARLIER_LAPS.store(0, Relaxed);
    }

    fn lap(&self) -> Level {
        let (live, peak) = (above_baseline(&LIVE), above_baseline(&PEAK));
        EARLIER_LAPS.fetch_max(PEAK.swap(LIVE.load(Relaxed), Relaxed), Relaxed);
        let pooled = POOLED.load(Relaxed).saturating_sub(self.pooled_before) as u64;
        Level { live, peak, pooled, ..Default::default() }
    }

    fn peek(&self) -> Reading {
        let live_bytes = is_installed().then(|| above_baseline(&LIVE));
        let peak_bytes =
            is_installed().then(|| above_baseline(&PEAK).max(above_baseline(&EARLIER_LAPS)));
        let (process_bytes, process_peak_bytes) = resident::now_and_most();
        let pooled_bytes =
            is_installed().then(|| POOLED.load(Relaxed).saturating_sub(self.pooled_before) as u64);
        Reading {
            live_bytes,
            peak_bytes,
            pooled_bytes,
            process_bytes,
            process_peak_bytes,
            ..Default::default()
        }
    }
}
