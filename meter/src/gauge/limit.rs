//! What happens when memory runs out.

use std::sync::OnceLock;

/// An allocation that could not be granted.
#[derive(Clone, Copy, Debug)]
pub struct Exhausted {
    /// Bytes in use before it.
    pub live: u64,
    pub requested: u64,
    /// `None` if the system refused, and not a limit of ours.
    pub limit: Option<u64>,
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
