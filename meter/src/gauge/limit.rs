//! What happens when memory runs out.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// An allocation that could not be granted.
#[derive(Clone, Copy, Debug)]
pub struct Exhausted {
    /// Bytes in use before it.
    pub live: u64,
    pub requested: u64,
    pub barrier: Barrier,
}

/// What stood in the way. Each `limit` is one of ours.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Barrier {
    System,
    Total {
        limit: u64,
    },
    /// The bytes in use would fit, and the pages that they lie in do not.
    Pages {
        reserved: u64,
        limit: u64,
    },
    /// One buffer is larger than a card of this size allows.
    Buffer {
        limit: u64,
    },
}

static HANDLER: OnceLock<fn(Exhausted) -> !> = OnceLock::new();

/// Sets the function that reports the failure and ends the process. It may allocate. If it panics,
/// the process aborts.
pub fn on_exhausted(handler: fn(Exhausted) -> !) {
    HANDLER.get_or_init(|| handler);
}

/// The most bytes that the heap may hold above its baseline.
pub(super) static HEAP_LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Returns only if there is no handler.
pub(crate) fn report(exhausted: Exhausted) {
    /// A panic that reaches a C function aborts, and so never unwinds out of the allocator.
    #[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
    extern "C" fn without_unwinding(handler: fn(Exhausted) -> !, exhausted: Exhausted) -> ! {
        handler(exhausted)
    }
    if let Some(handler) = HANDLER.get() {
        HEAP_LIMIT.store(usize::MAX, Relaxed);
        without_unwinding(*handler, exhausted)
    }
}
