//! Turns a panic of the captured closure into its message and the user's line, without printing it.

use crate::lines::symbols::Symbols;
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook, take_hook};
use std::sync::{Arc, Mutex, PoisonError};

pub(super) struct Panic {
    pub message: String,
    stack: Vec<usize>,
}

impl Panic {
    /// The innermost line or function of the user's, as ` at …`, or nothing. Looking it up takes a moment.
    pub fn place(&self) -> String {
        let mut symbols = Symbols::default();
        symbols.learn([&self.stack[..]].into_iter());
        let place = symbols.origin(&self.stack).and_then(|origin| origin.places.into_iter().next());
        place.map_or_else(String::new, |place| format!(" at {place}"))
    }
}

/// The hook is the whole process's, so calls must not overlap. Other threads' panics still go to the earlier hook.
pub(super) fn caught<T>(work: impl FnOnce() -> T) -> Result<T, Panic> {
    let (earlier, thread) = (Arc::new(take_hook()), std::thread::current().id());
    let found = Arc::new(Mutex::new(None));
    let (for_others, slot) = (earlier.clone(), found.clone());
    set_hook(Box::new(move |info| {
        if std::thread::current().id() != thread {
            return for_others(info);
        }
        let mut stack = Vec::new();
        backtrace::trace(|frame| {
            stack.push(frame.ip().addr());
            true
        });
        let message = info.payload_as_str().unwrap_or_default().to_owned();
        *slot.lock().unwrap_or_else(PoisonError::into_inner) = Some(Panic { message, stack });
    }));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    drop(take_hook());
    set_hook(Arc::try_unwrap(earlier).unwrap_or_else(|shared| Box::new(move |info| shared(info))));
    let found = found.lock().unwrap_or_else(PoisonError::into_inner).take();
    outcome.map_err(|_| found.unwrap_or(Panic { message: String::new(), stack: Vec::new() }))
}
