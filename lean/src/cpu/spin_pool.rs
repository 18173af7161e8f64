//! Rayon's threads as helpers that stay awake from one kernel to the next.
//!
//! A step is thousands of kernels, and waking a thread can take longer than one of them. So a helper
//! watches its caller's slot for a while after each job, and a caller never waits for one to arrive.
//!
//! Invariant: a helper holds the slot's read lock for as long as it uses a job, and `together` takes
//! the job down under the write lock before it returns or unwinds.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::yield_now;
use std::time::{Duration, Instant};

/// Longer than the usual gap between two kernels. For so long, Burn's own ops lack that thread.
const AWAKE_FOR: Duration = Duration::from_micros(400);
/// After so long a helper goes back to the pool between two jobs, so that others' work there gets a turn.
const SHIFT: Duration = Duration::from_millis(10);

type Job<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct JobSlot {
    job: RwLock<Option<Job<'static>>>,
    /// How often a job went up or came down, so it is odd while one is up.
    changes: AtomicUsize,
    /// Those that watch, or are on their way.
    helpers: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

thread_local! {
    /// Out while its thread has a job up, so a job that posts another gets a new slot.
    static JOB_SLOT: Cell<Option<Arc<JobSlot>>> = const { Cell::new(None) };
}

impl JobSlot {
    fn watch(&self) {
        let start = Instant::now();
        let (mut seen, mut until) = (0, start + AWAKE_FOR);
        loop {
            let changes = self.changes.load(SeqCst);
            if changes != seen {
                self.help();
                (seen, until) = (changes, (Instant::now() + AWAKE_FOR).min(start + SHIFT));
            } else if changes.is_multiple_of(2) && Instant::now() > until {
                self.helpers.fetch_sub(1, SeqCst);
                // A job that went up meanwhile may have counted on this helper.
                if self.changes.load(SeqCst) == seen {
                    return;
                }
                self.helpers.fetch_add(1, SeqCst);
            } else {
                yield_now();
            }
        }
    }

    fn help(&self) {
        // The lock is refused only while the job changes, and the next change brings the helper back.
        if let Ok(Some(job)) = self.job.try_read().as_deref()
            && let Err(panic) = catch_unwind(AssertUnwindSafe(job))
        {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }

    /// Waits for those at work without sleeping, since they are about done too.
    fn put(&self, job: Option<Job<'static>>) {
        loop {
            match self.job.try_write() {
                Ok(mut own) => break *own = job,
                Err(_) => yield_now(),
            }
        }
        self.changes.fetch_add(1, SeqCst);
    }
}

/// Calls `job` here, and on about so many other threads if they come before that call ends.
pub(super) fn together(helpers: usize, job: Job) {
    let slot = JOB_SLOT.try_with(Cell::take).ok().flatten().unwrap_or_default();
    // SAFETY: by the invariant, no helper uses it after this function.
    slot.put(Some(unsafe { std::mem::transmute::<Job, Job<'static>>(job) }));
    let own = catch_unwind(AssertUnwindSafe(|| {
        for _ in slot.helpers.fetch_max(helpers, SeqCst)..helpers {
            let slot = slot.clone();
            rayon::spawn(move || slot.watch());
        }
        job();
    }));
    slot.put(None);
    let other = slot.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
    // A thread that is ending keeps no slot.
    let _ = JOB_SLOT.try_with(|place| place.set(Some(slot)));
    if let Some(panic) = own.err().or(other) {
        resume_unwind(panic);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Barrier;

    fn with_two_threads(test: impl FnOnce() + Send) {
        rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap().install(test);
    }

    #[test]
    fn a_helper_comes_for_every_job_and_is_done_at_the_return() {
        with_two_threads(|| {
            for round in 0..200 {
                let (both, done) = (Barrier::new(2), AtomicUsize::new(0));
                let calls = AtomicUsize::new(0);
                together(1, &|| {
                    if calls.fetch_add(1, SeqCst) < 2 {
                        both.wait();
                        yield_now();
                        done.fetch_add(1, SeqCst);
                    }
                });
                assert_eq!(done.load(SeqCst), 2);
                std::thread::sleep(AWAKE_FOR * round / 100);
            }
        });
    }

    #[test]
    fn other_work_in_the_pool_runs_while_jobs_keep_coming() {
        with_two_threads(|| {
            let (both, calls) = (Barrier::new(2), AtomicUsize::new(0));
            together(1, &|| {
                if calls.fetch_add(1, SeqCst) < 2 {
                    both.wait();
                }
            });
            let (sender, receiver) = std::sync::mpsc::channel();
            rayon::spawn(move || sender.send(()).unwrap());
            let has_run = (0..10_000_000).any(|_| {
                together(1, &|| {});
                yield_now();
                receiver.try_recv().is_ok()
            });
            assert!(has_run);
        });
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller() {
        with_two_threads(|| {
            let (both, caller) = (Barrier::new(2), std::thread::current().id());
            let calls = AtomicUsize::new(0);
            let job = || {
                if calls.fetch_add(1, SeqCst) < 2 {
                    both.wait();
                    assert!(std::thread::current().id() == caller, "on the helper");
                }
            };
            let panic = catch_unwind(AssertUnwindSafe(|| together(1, &job))).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&"on the helper"));
            together(1, &|| together(1, &|| {}));
        });
    }
}
