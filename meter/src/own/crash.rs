//! Hears of a panic or a refused allocation, for the meter that stores its run.

use super::storage::Shared;
use crate::counters::{is_own, own};
use crate::failure::Failure;
use crate::gauge::Gauge;
use crate::gauge::limit::{self, Barrier, Exhausted};
use std::sync::{Arc, Mutex, Once, PoisonError};

type Watched = (Arc<Shared>, Arc<dyn Gauge>);

static WATCHED: Mutex<Option<Watched>> = Mutex::new(None);

fn watched() -> Option<Watched> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

pub(crate) fn watch(run: Arc<Shared>, gauge: Arc<dyn Gauge>) {
    static HOOKS: Once = Once::new();
    limit::reserve(room_for_a_report());
    HOOKS.call_once(install_hooks);
    *WATCHED.lock().unwrap_or_else(PoisonError::into_inner) = Some((run, gauge));
}

pub(crate) fn forget(run: &Arc<Shared>) {
    let mut watched = WATCHED.lock().unwrap_or_else(PoisonError::into_inner);
    if watched.take_if(|(watched, _)| Arc::ptr_eq(watched, run)).is_some() {
        limit::release_reserve();
    }
}

fn install_hooks() {
    limit::on_exhausted(run_out);
    let earlier = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // Within the meter, this thread may hold its lock.
        if let Some((run, gauge)) = watched().filter(|_| !is_own()) {
            run.with(|run| {
                let mut failure = Failure::from_device(panic.payload_as_str().unwrap_or("a panic"));
                failure.error.extend(panic.location().map(|place| format!(" ({place})")));
                run.note_panic(failure, &gauge);
            });
        }
        earlier(panic);
    }));
}

fn run_out(exhausted: Exhausted) {
    if let Some((run, gauge)) = watched() {
        run.with(|run| run.run_out(exhausted.message(true), &gauge));
    }
    // A GPU has granted the allocation by now, so the imitation has to end the process itself.
    if exhausted.barrier != Barrier::System {
        own(|| {
            eprintln!(
                "burn-meter: aborting, as a machine of that size would: {}",
                exhausted.message(true)
            )
        });
        std::process::abort();
    }
}

/// Naming lines maps the program's file, which needs memory where the address space is limited.
fn room_for_a_report() -> usize {
    const ROW: u64 = 8 << 20;
    let program = std::env::current_exe().and_then(std::fs::metadata).map_or(0, |file| file.len());
    address_space().map_or(ROW, |limit| (2 * program + 2 * ROW).min(limit / 6)) as usize
}

fn address_space() -> Option<u64> {
    #[cfg(unix)]
    {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the call only fills in `limit`.
        if unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) } == 0
            && limit.rlim_cur != libc::RLIM_INFINITY
        {
            return Some(limit.rlim_cur);
        }
    }
    None
}
