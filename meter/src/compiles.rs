//! Counts the kernels that a phase launches for the first time, and so has to compile.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Watching costs a little at every launch, so it ends after a step that had nothing new.
#[derive(Default)]
pub(crate) struct Compiles {
    is_watching: AtomicBool,
    in_this_step: AtomicU64,
}

impl Compiles {
    pub fn new(compiles_kernels: bool) -> Self {
        Self { is_watching: compiles_kernels.into(), ..Default::default() }
    }

    pub fn during<T>(&self, work: impl FnOnce() -> T) -> (T, Option<u64>) {
        #[cfg(feature = "cubecl")]
        if self.is_watching.load(Relaxed) {
            let launched = burn::cubecl::launched::LaunchedKernels::new();
            let output = work();
            let count = count_unseen(launched.finish());
            self.in_this_step.fetch_add(count, Relaxed);
            return (output, Some(count));
        }
        (work(), None)
    }

    pub fn end_step(&self) {
        if self.in_this_step.swap(0, Relaxed) == 0 {
            self.is_watching.store(false, Relaxed);
        }
    }
}

/// Compiled kernels outlive a meter, so what has been seen is the process's.
#[cfg(feature = "cubecl")]
fn count_unseen(kernels: impl IntoIterator<Item = u128>) -> u64 {
    use std::{collections::BTreeSet, sync::Mutex, sync::PoisonError};
    static SEEN: Mutex<BTreeSet<u128>> = Mutex::new(BTreeSet::new());
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    kernels.into_iter().filter(|kernel| seen.insert(*kernel)).count() as u64
}
