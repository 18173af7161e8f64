//! Keeps freed blocks for the next buffer of the same size.
//!
//! Invariant: a spare block came from the global allocator with its layout, and has no other owner.
//! The floats of the buffer that it was are initialised, and a buffer of that size gets the same ones.

use std::alloc::{self, Layout};
use std::cell::RefCell;

/// Smaller blocks are the allocator's to reuse.
const LEAST_REUSED: usize = 64 << 10;

thread_local! {
    /// Within [`reusing`]: blocks that dropped buffers have left. The user's closure and Burn's
    /// tensors lie between that call and the buffers, so it cannot be passed to them.
    static SPARE: RefCell<Option<Vec<(*mut u8, Layout)>>> = const { RefCell::new(None) };
}

/// Until the guard is dropped, buffers are reused in place of being given back to the system and
/// faulted in anew. That suits a loop that asks for the same sizes again and again.
///
/// A request that no spare block fits first frees as much, so reuse does not raise the peak of these buffers.
pub(crate) fn reusing() -> impl Drop {
    struct Scope(Option<Vec<(*mut u8, Layout)>>);
    impl Drop for Scope {
        fn drop(&mut self) {
            for (block, layout) in SPARE.replace(self.0.take()).into_iter().flatten() {
                // SAFETY: a spare block has no other owner.
                unsafe { alloc::dealloc(block, layout) }
            }
        }
    }
    Scope(SPARE.replace(Some(Vec::new())))
}

pub(crate) fn take(layout: Layout) -> Option<*mut u8> {
    SPARE.with_borrow_mut(|spare| {
        let spare = spare.as_mut().filter(|_| layout.size() >= LEAST_REUSED)?;
        if let Some(at) = spare.iter().rposition(|(_, other)| *other == layout) {
            return Some(spare.remove(at).0);
        }
        let mut freed = 0;
        while freed < layout.size() && !spare.is_empty() {
            let (block, other) = spare.remove(0);
            // SAFETY: a spare block has no other owner.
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
    let keep = |spare: &RefCell<Option<Vec<_>>>| {
        spare.borrow_mut().as_mut().map(|spare| spare.push((block, layout)))
    };
    if layout.size() < LEAST_REUSED || !matches!(SPARE.try_with(keep), Ok(Some(()))) {
        unsafe { alloc::dealloc(block, layout) }
    }
}
