//! Keeps freed blocks for the next buffer of the same size.
//!
//! Invariant: a cached block came from the global allocator with its layout, and has no other owner.
//! The floats of the buffer that it was are initialised, and a buffer of that size gets the same ones.

use std::alloc::{self, Layout};
use std::cell::RefCell;

/// Smaller blocks are the allocator's to reuse.
const LEAST_REUSED: usize = 64 << 10;

thread_local! {
    /// Within [`reusing`]: blocks that dropped buffers have left. The user's closure and Burn's
    /// tensors lie between that call and the buffers, so it cannot be passed to them.
    static CACHE: RefCell<Option<Vec<(*mut u8, Layout)>>> = const { RefCell::new(None) };
}

/// Until the guard is dropped, buffers are reused in place of being given back to the system and
/// faulted in anew. That suits a loop that asks for the same sizes again and again.
///
/// A request that no cached block fits first frees as much, so reuse does not raise the peak of these buffers.
pub(crate) fn reusing() -> impl Drop {
    struct Scope(Option<Vec<(*mut u8, Layout)>>);
    impl Drop for Scope {
        fn drop(&mut self) {
            for (block, layout) in CACHE.replace(self.0.take()).into_iter().flatten() {
                // SAFETY: a cached block has no other owner.
                unsafe { alloc::dealloc(block, layout) }
            }
        }
    }
    Scope(CACHE.replace(Some(Vec::new())))
}

pub(crate) fn take(layout: Layout) -> Option<*mut u8> {
    CACHE.with_borrow_mut(|cached| {
        let cached = cached.as_mut().filter(|_| layout.size() >= LEAST_REUSED)?;
        if let Some(at) = cached.iter().rposition(|(_, other)| *other == layout) {
            return Some(cached.remove(at).0);
        }
        let mut freed = 0;
        while freed < layout.size() && !cached.is_empty() {
            let (block, other) = cached.remove(0);
            // SAFETY: a cached block has no other owner.
            unsafe { alloc::dealloc(block, other) };
            freed += other.size();
        }
        None
    })
}

/// # Safety
///
/// The caller gives up a block that keeps the invariant.
pub(crate) unsafe fn release(block: *mut u8, layout: Layout) {
    let keep = |cached: &RefCell<Option<Vec<_>>>| {
        cached.borrow_mut().as_mut().map(|cached| cached.push((block, layout)))
    };
    if layout.size() < LEAST_REUSED || !matches!(CACHE.try_with(keep), Ok(Some(()))) {
        unsafe { alloc::dealloc(block, layout) }
    }
}
