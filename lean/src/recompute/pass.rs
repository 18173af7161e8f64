//! Tells an op whether the innermost segment around it is running for its backward pass, where its output is not read.

use std::cell::Cell;

thread_local! {
    static IS_RECOMPUTING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn is_recomputing() -> bool {
    IS_RECOMPUTING.get()
}

/// Runs a segment's function, for its values or else for its gradients.
pub(super) fn running<T>(is_recomputing: bool, segment: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_RECOMPUTING.set(self.0);
        }
    }
    let _outer = Restore(IS_RECOMPUTING.replace(is_recomputing));
    segment()
}
