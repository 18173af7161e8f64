//! The heap's process-wide counters, and the mode in which an allocation is the meter's own.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(crate) static LIVE: AtomicUsize = AtomicUsize::new(0);
pub(crate) static PEAK: AtomicUsize = AtomicUsize::new(0);
/// Blocks aligned to a cache line. Tensors are not, so these are the matrix kernels' packing buffers.
pub(crate) static POOLED: AtomicUsize = AtomicUsize::new(0);
/// `LIVE` when the latest meter started: what the process held before the training did.
pub(crate) static BASELINE: AtomicUsize = AtomicUsize::new(0);
pub(crate) static OWN: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// An allocator is given nothing but a layout.
    static IS_OWN: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn is_pooled(layout: std::alloc::Layout) -> bool {
    layout.align() >= 64
}

pub(crate) fn above_baseline(counter: &AtomicUsize) -> u64 {
    counter.load(Relaxed).saturating_sub(BASELINE.load(Relaxed)) as u64
}

pub(crate) fn is_own() -> bool {
    IS_OWN.get()
}

/// Runs `work` uncounted. What it allocates must be freed in this way too, and nothing else may be.
pub(crate) fn own<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_OWN.set(self.0);
        }
    }
    let _restore = Restore(IS_OWN.replace(true));
    work()
}

/// [`own`] for a result that the caller keeps.
pub(crate) fn exported<T: Clone>(work: impl FnOnce() -> T) -> T {
    let made = own(work);
    let copy = made.clone();
    own(|| drop(made));
    copy
}
