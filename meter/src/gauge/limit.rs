//! What happens when memory runs out.

use std::sync::OnceLock;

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

/// Sets the function that reports the failure and ends the process. It may allocate, but must not unwind.
pub fn on_exhausted(handler: fn(Exhausted) -> !) {
    HANDLER.get_or_init(|| handler);
}

/// Returns only if there is no handler.
pub(crate) fn report(exhausted: Exhausted) {
    if let Some(handler) = HANDLER.get() {
        super::heap::lift_limit();
        handler(exhausted)
    }
}
