//! Decides which allocations get a backtrace. It runs inside the allocator.
//!
//! Blocks are counted by size, and a size is sampled only for a while after its count has reached
//! a new high. So a loop that repeats itself soon costs no backtraces, and in one that leaks they
//! all go to the sizes that leak. Where that would still take too long, small blocks go by lot.

use super::samples::{Sample, Samples};
use crate::counters::{LIVE, above_baseline, is_pooled, own};
use cpu_time::ThreadTime;
use std::alloc::Layout;
use std::cell::Cell;
use std::sync::atomic::{
    AtomicBool, AtomicI32, AtomicI64, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed,
};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const MOST_FRAMES: usize = 160;
/// A block's chance is its size plus this, over the interval.
const LEAST_INTERVAL: u64 = 512;
/// The first steps hold the peak, so their tensors are sampled whatever that costs.
const THOROUGH_STEPS: u32 = 2;
const THOROUGH_INTERVAL: u64 = 16 << 10;
const FIRST_CREDIT_NS: i64 = 30_000_000;
const MOST_CREDIT_NS: i64 = 500_000_000;
/// Each step earns each budget a hundredth of its time, and at least this.
const LEAST_EARNED: Duration = Duration::from_micros(100);

/// The blocks whose sizes have one hash.
struct Class {
    alive: AtomicI32,
    most: AtomicI32,
    most_at_step_end: AtomicI32,
    sampled_until: AtomicU32,
}

/// The time that backtraces may take.
struct Budget {
    interval: AtomicU64,
    credit_ns: AtomicI64,
}

static IS_ON: AtomicBool = AtomicBool::new(false);
static CLASSES: [Class; 1 << 12] = [const {
    Class {
        alive: AtomicI32::new(0),
        most: AtomicI32::new(0),
        most_at_step_end: AtomicI32::new(0),
        sampled_until: AtomicU32::new(0),
    }
}; _];
/// Samples by the hash of their address, so that most frees need no lock.
static SAMPLED: [AtomicU16; 1 << 17] = [const { AtomicU16::new(0) }; _];
static SAMPLES: Mutex<Option<Samples>> = Mutex::new(None);
static STEP: AtomicU32 = AtomicU32::new(0);
static IS_IN_STEP: AtomicBool = AtomicBool::new(false);
/// Between steps and in them. What is rare, as a validation pass is, must not go unseen because
/// the steps have used the time up.
static BUDGETS: [Budget; 2] =
    [const { Budget { interval: AtomicU64::new(LEAST_INTERVAL), credit_ns: AtomicI64::new(0) } };
        _];

thread_local! {
    /// The state of this thread's lots, and the time that its samples have taken.
    static THREAD: Cell<(u64, Duration)> = const { Cell::new((0, Duration::ZERO)) };
}

fn slot<T, const N: usize>(table: &[T; N], key: usize) -> &T {
    &table[((key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - N.ilog2())) as usize]
}

fn with_samples<T>(work: impl FnOnce(&mut Samples) -> T) -> Option<T> {
    own(|| SAMPLES.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map(work))
}

impl Class {
    /// For as long again as the run has lasted, which reaches the next of anything periodic.
    fn start_sampling(&self) {
        self.sampled_until.store(STEP.load(Relaxed).saturating_mul(2).saturating_add(4), Relaxed);
    }
}

/// Starts afresh, or stops.
pub(crate) fn switch(is_on: bool) {
    IS_ON.store(false, Relaxed);
    own(|| {
        let mut samples = SAMPLES.lock().unwrap_or_else(PoisonError::into_inner);
        *samples = is_on.then(Samples::default);
        SAMPLED.iter().for_each(|count| count.store(0, Relaxed));
    });
    for class in &CLASSES {
        [&class.alive, &class.most, &class.most_at_step_end]
            .iter()
            .for_each(|count| count.store(0, Relaxed));
        class.sampled_until.store(THOROUGH_STEPS, Relaxed);
    }
    STEP.store(0, Relaxed);
    IS_IN_STEP.store(false, Relaxed);
    for Budget { interval, credit_ns } in &BUDGETS {
        interval.store(LEAST_INTERVAL, Relaxed);
        credit_ns.store(FIRST_CREDIT_NS, Relaxed);
    }
    IS_ON.store(is_on, Relaxed);
}

pub(crate) fn begin_step(step: u32) {
    STEP.store(step, Relaxed);
    IS_IN_STEP.store(true, Relaxed);
}

pub(crate) fn end_step(took: Duration) {
    IS_IN_STEP.store(false, Relaxed);
    for class in &CLASSES {
        let alive = class.alive.load(Relaxed);
        if alive > class.most_at_step_end.load(Relaxed) {
            class.most_at_step_end.store(alive, Relaxed);
            class.start_sampling();
        }
    }
    // The thorough steps' debt is forgiven, or a short run would sample nothing after them.
    let floor = if STEP.load(Relaxed) <= THOROUGH_STEPS { FIRST_CREDIT_NS } else { i64::MIN };
    let earned = (took / 100).max(LEAST_EARNED).as_nanos() as i64;
    for Budget { interval, credit_ns } in &BUDGETS {
        let credit = credit_ns.load(Relaxed).saturating_add(earned).clamp(floor, MOST_CREDIT_NS);
        credit_ns.store(credit, Relaxed);
        if credit > 0 {
            let shrink = if credit >= FIRST_CREDIT_NS { 64 } else { 2 };
            interval.store((interval.load(Relaxed) / shrink).max(LEAST_INTERVAL), Relaxed);
        }
    }
}

#[inline]
pub(crate) fn allocated(address: usize, layout: Layout) {
    if !IS_ON.load(Relaxed) {
        return;
    }
    let class = slot(&CLASSES, layout.size());
    let alive = class.alive.fetch_add(1, Relaxed).wrapping_add(1);
    if alive > class.most.load(Relaxed) {
        class.most.store(alive, Relaxed);
        class.start_sampling();
    }
    if STEP.load(Relaxed) <= class.sampled_until.load(Relaxed) {
        consider(address, layout);
    }
}

#[inline]
pub(crate) fn freed(address: usize, size: usize) {
    if !IS_ON.load(Relaxed) {
        return;
    }
    slot(&CLASSES, size).alive.fetch_sub(1, Relaxed);
    let sampled = slot(&SAMPLED, address);
    if sampled.load(Relaxed) > 0 {
        with_samples(|samples| {
            samples.by_address.remove(&address).map(|_| sampled.fetch_sub(1, Relaxed))
        });
    }
}

#[inline(never)]
fn consider(address: usize, layout: Layout) {
    let (step, size, (seed, spent)) = (STEP.load(Relaxed), layout.size() as u64, THREAD.get());
    let Budget { interval, credit_ns } = &BUDGETS[usize::from(IS_IN_STEP.load(Relaxed))];
    let most = if step <= THOROUGH_STEPS && size >= 1 << 10 { THOROUGH_INTERVAL } else { u64::MAX };
    let chance =
        ((size + LEAST_INTERVAL) as f64 / interval.load(Relaxed).min(most) as f64).min(1.0);
    let mut rng = fastrand::Rng::with_seed(seed);
    let is_drawn = rng.f64() < chance;
    THREAD.set((rng.get_seed(), spent));
    if !is_drawn {
        return;
    }
    let (started, on_processor) = (Instant::now(), ThreadTime::try_now());
    // Before the lock: tracing has a lock of its own, whose holder may allocate.
    with_stack(|frames| {
        with_samples(|samples| {
            let (stack, is_in_step) = (samples.stack(frames), IS_IN_STEP.load(Relaxed));
            let sample = Sample {
                stack,
                size,
                count: chance.recip(),
                least_chance: LEAST_INTERVAL as f64 / interval.load(Relaxed) as f64,
                step,
                is_in_step,
                is_pooled: is_pooled(layout),
            };
            if samples.by_address.insert(address, sample).is_none() {
                slot(&SAMPLED, address).fetch_add(1, Relaxed);
            }
            samples.note_level(above_baseline(&LIVE));
            for dropped in samples.thin(&mut rng) {
                slot(&SAMPLED, dropped).fetch_sub(1, Relaxed);
            }
        })
    });
    let took = started.elapsed();
    THREAD.set((rng.get_seed(), spent + took));
    // On a busy machine, one wait for a processor would use up the credit of a thousand steps.
    let cost = on_processor.and_then(|since| since.try_elapsed()).unwrap_or(took);
    if credit_ns.fetch_sub(cost.as_nanos() as i64, Relaxed) < 0 {
        let old = interval.load(Relaxed);
        interval.store(old.saturating_add(old / 16), Relaxed);
    }
}

/// Calls `work` with this thread's return addresses.
pub(crate) fn with_stack<T>(work: impl FnOnce(&[usize]) -> T) -> T {
    let (mut frames, mut len) = ([0; MOST_FRAMES], 0);
    own(|| {
        backtrace::trace(|frame| {
            frames[len] = frame.ip().addr();
            len += 1;
            len < MOST_FRAMES
        });
    });
    work(&frames[..len])
}

/// The time that this thread has spent on backtraces.
pub(crate) fn time_spent() -> Duration {
    THREAD.get().1
}

/// The samples alive now, and those at the peak. They are the meter's own memory.
pub(crate) fn now_and_at_peak() -> Option<[Vec<Sample>; 2]> {
    with_samples(|samples| [samples.by_address.values().cloned().collect(), samples.peak.1.clone()])
}
