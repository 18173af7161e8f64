//! What happens when memory runs out.

use crate::text::bytes;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};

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
    /// The allocator's pages and the driver's context do not fit on a card of this size.
    Card {
        reserved: u64,
        context: u64,
        limit: u64,
    },
    /// One buffer is larger than a card of this size allows.
    Buffer {
        limit: u64,
    },
}

impl Exhausted {
    /// `is_users` says whether the limit was asked for, or is what the host had available.
    pub fn message(&self, is_users: bool) -> String {
        let barrier = match self.barrier {
            Barrier::System => "and the system refused".to_owned(),
            Barrier::Total { limit } if is_users => format!("over the limit of {}", bytes(limit)),
            Barrier::Total { limit } => {
                format!("over the {} that the host had available", bytes(limit))
            }
            Barrier::Card { reserved, context, limit } => format!(
                "in pages of {} in all, which with a context of {} is over the limit of {}",
                bytes(reserved),
                bytes(context),
                bytes(limit)
            ),
            Barrier::Buffer { limit } => {
                format!("and one buffer may take a quarter of the limit of {}", bytes(limit))
            }
        };
        format!(
            "out of memory: asked for {} with {} in use, {barrier}",
            bytes(self.requested),
            bytes(self.live)
        )
    }
}

static HANDLER: OnceLock<fn(Exhausted)> = OnceLock::new();

/// Sets the function that reports the failure. It may allocate. If it returns, the allocation
/// fails, and if it panics, the process aborts.
pub fn on_exhausted(handler: fn(Exhausted)) {
    HANDLER.get_or_init(|| handler);
}

/// The most bytes that the heap may hold above its baseline.
pub(super) static HEAP_LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

pub(crate) fn report(exhausted: Exhausted) {
    /// A panic that reaches a C function aborts, and so never unwinds out of the allocator.
    #[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
    extern "C" fn without_unwinding(handler: fn(Exhausted), exhausted: Exhausted) {
        handler(exhausted)
    }
    if let Some(handler) = HANDLER.get() {
        HEAP_LIMIT.store(usize::MAX, Relaxed);
        release_reserve();
        without_unwinding(*handler, exhausted)
    }
}

/// An address and its layout. The pages are never touched, so they take address space alone.
static RESERVE: Mutex<Option<(usize, Layout)>> = Mutex::new(None);

/// Sets aside memory in which a failure can still be reported.
pub(crate) fn reserve(bytes: usize) {
    release_reserve();
    let Ok(layout) = Layout::array::<u8>(bytes.max(1)) else { return };
    // SAFETY: the size is not zero.
    let block = unsafe { System.alloc(layout) };
    *RESERVE.lock().unwrap_or_else(PoisonError::into_inner) =
        (!block.is_null()).then(|| (block.expose_provenance(), layout));
}

/// Whether there was one.
pub(crate) fn release_reserve() -> bool {
    let taken = RESERVE.try_lock().ok().and_then(|mut reserve| reserve.take());
    // SAFETY: `reserve` got it from `System` with this layout, and it is taken out only once.
    taken
        .map(|(address, layout)| unsafe {
            System.dealloc(std::ptr::with_exposed_provenance_mut(address), layout)
        })
        .is_some()
}
