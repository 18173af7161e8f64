//! How a Burn worker tells the runner what happens, down to its own end.

use crate::engine::order::Order;
use burn_meter::Status;
use burn_meter::events::{Barrier, Event, Exhausted, Failure, Reading, on_exhausted};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

type Peeker = Arc<dyn Fn() -> Reading + Send + Sync>;

static ORDER: OnceLock<Order> = OnceLock::new();
static GAUGE: Mutex<Option<Peeker>> = Mutex::new(None);
static IN_PHASE: AtomicBool = AtomicBool::new(false);
/// The latest panic on one of CubeCL's threads, which it may survive.
static DEVICE_PANIC: Mutex<Option<Failure>> = Mutex::new(None);

fn locked<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Turns panics and refused allocations into events.
pub fn describe_failures(order: &Order) {
    let (trainer, on_gpu) = (std::thread::current().id(), order.backend.is_cubecl());
    ORDER.get_or_init(|| order.clone());
    on_exhausted(out_of_memory);
    std::panic::set_hook(Box::new(move |panic| {
        let mut failure = Failure::from_device(panic.payload_as_str().unwrap_or("a panic"));
        if let Some(place) = panic.location().filter(|_| failure.status != Status::Oom) {
            failure.error += &format!(" ({place})");
        }
        // CubeCL catches the panics of its own threads, such as a candidate's that does not compile.
        if !on_gpu || std::thread::current().id() == trainer {
            fail(failure);
        }
        if !failure.is_echo() {
            locked(&DEVICE_PANIC).replace(failure);
        }
    }));
}

/// While this lives, a failure comes with the gauge's last figures.
pub struct Watch;

pub fn watch(gauge: impl Fn() -> Reading + Send + Sync + 'static) -> Watch {
    locked(&GAUGE).replace(Arc::new(gauge));
    Watch
}

impl Drop for Watch {
    fn drop(&mut self) {
        locked(&GAUGE).take();
    }
}

pub fn listen(event: &Event) {
    match event {
        Event::Failed(failure) => fail(failure.clone()),
        // A kernel's panic shows only when its result is read. A run that looks for a crash's layer must end within it.
        Event::Mark { .. }
            if ORDER
                .get()
                .and_then(|order| order.work.as_ref())
                .is_some_and(|work| work.exchange.is_some()) =>
        {
            if let Some(panic) = take_survived_panic() {
                fail(panic);
            }
        }
        Event::PhaseStarted { .. } => IN_PHASE.store(true, SeqCst),
        Event::PhaseEnded { .. } => IN_PHASE.store(false, SeqCst),
        _ => {}
    }
    write(event);
}

pub fn write(event: &Event) {
    let line = serde_json::to_string(event).unwrap_or_default() + "\n";
    // If the runner is gone, the lifeline ends this process.
    let _ = std::io::stdout().write_all(line.as_bytes());
}

fn out_of_memory(exhausted: Exhausted) {
    let user_limit = ORDER.get().and_then(|order| order.memory_limit);
    let is_users = user_limit.is_some_and(|limit| exhausted.barrier == Barrier::Total { limit });
    fail(Failure::new(Status::Oom, exhausted.message(is_users)))
}

/// Puts the cause in place of an error that only follows from it.
fn with_its_cause(failure: Failure) -> Failure {
    #[cfg(feature = "cuda")]
    if failure.status == Status::Crashed
        && ORDER.get().is_some_and(|order| order.backend.base() == crate::engine::Backend::Cuda)
        && super::cuda::check_driver().is_ok()
        && let Some(advice) = super::cuda::toolkit_advice()
        && advice != failure.error
    {
        return Failure::new(
            Status::Crashed,
            format!("{advice}. The error was: {}", failure.error),
        );
    }
    match take_survived_panic() {
        Some(panic) if failure.is_echo() => panic,
        _ => failure,
    }
}

/// Reports the first failure of any thread, with the figures of the phase that it cuts short.
pub fn fail(failure: Failure) -> ! {
    static IS_FAILING: AtomicBool = AtomicBool::new(false);
    if IS_FAILING.swap(true, SeqCst) {
        std::thread::sleep(std::time::Duration::from_secs(2));
        exit(1);
    }
    let gauge = locked(&GAUGE).clone().filter(|_| IN_PHASE.load(SeqCst));
    if let Some(gauge) = gauge {
        write(&Event::PhaseCut { reading: gauge() });
    }
    write(&Event::Failed(with_its_cause(failure)));
    exit(1)
}

/// A panic on one of CubeCL's threads that has not ended the worker.
pub fn take_survived_panic() -> Option<Failure> {
    locked(&DEVICE_PANIC).take()
}

/// Ends an order, and the process unless it `awaits_more`.
pub fn finish(awaits_more: bool) {
    if let Some(Failure { error, .. }) = take_survived_panic() {
        let text = format!("CubeCL went on after a panic, perhaps without a kernel: {error}");
        write(&Event::Warning { text });
    }
    write(&Event::Finished);
    if !awaits_more {
        exit(0)
    }
}

/// Skips exit handlers, in which a GPU driver can wait for its threads for ever.
fn exit(code: i32) -> ! {
    let _ = std::io::stdout().flush();
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(code) }
}
