//! A high-water mark for CubeCL's memory pools, which keep none themselves.
//!
//! A kernel's inputs, outputs and scratch are all allocated by the time it launches, so reading
//! the pools before every launch sees the peak. The tuner's launches have a mark of their own.

use super::card::{Pools, refusal};
use super::{Gauge, gpu::Gpu, limit};
use crate::card::{Card, Occupancy};
use crate::event::Reading;
use crate::options::Options;
use crate::trace::Level;
use burn::cubecl::dry_run::{DryRun, launch_mode};
use burn::cubecl::logging::{LaunchObservation, LaunchObserver};
use burn::cubecl::{MemoryScope, client::Client};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Default)]
struct Marks {
    in_phase: bool,
    /// At the latest reading that was the model's own.
    latest: Pools,
    peak: u64,
    lap_peak: u64,
    reserved: u64,
    launches: u64,
    /// `launches` at the latest lap.
    lap_launches: u64,
    tuning: Option<u64>,
    /// The largest buffer that first appeared in tuning.
    tuned_buffer: u64,
    has_warned: bool,
}

struct Probe {
    client: Client,
    /// The card to imitate.
    card: Option<Card>,
    is_alone: bool,
    skips_convolution_tuning: bool,
    /// Never held while waiting for the device, whose thread also launches.
    marks: Mutex<Marks>,
}

impl Probe {
    fn marks(&self) -> MutexGuard<'_, Marks> {
        self.marks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pools(&self) -> Pools {
        self.client.memory_report(MemoryScope::Device).into()
    }

    /// CubeCL marks the tuner's launches only so that a dry run spares them. Opening one is
    /// harmless while no other thread works, as after a reading that has waited for the device.
    fn is_tuning(&self) -> bool {
        self.is_alone && cfg!(feature = "autotune") && {
            let _asking = DryRun::new();
            !launch_mode().is_skipped()
        }
    }

    fn note_tuning(&self, pools: Pools) {
        let mut marks = self.marks();
        marks.tuning = marks.tuning.max(Some(pools.in_use));
        if pools.largest_buffer > marks.latest.largest_buffer {
            marks.tuned_buffer = pools.largest_buffer;
        }
    }

    fn note_model(&self, mut pools: Pools) {
        let (before, tuned_buffer) = {
            let marks = self.marks();
            (marks.latest, marks.tuned_buffer)
        };
        let refusal = self.card.as_ref().and_then(|card| {
            refusal(card, [before, pools], tuned_buffer, || {
                // If it fails, the pages stay and the next read of a tensor says why.
                let _ = self.client.memory_cleanup();
                pools.reserved = self.pools().reserved;
                pools
            })
        });
        refusal.into_iter().for_each(limit::report);
        let mut marks = self.marks();
        marks.latest = pools;
        marks.peak = marks.peak.max(pools.in_use);
        marks.lap_peak = marks.lap_peak.max(pools.in_use);
        marks.reserved = marks.reserved.max(pools.reserved);
    }
}

impl LaunchObserver for Probe {
    fn launched(&self, kernel: &'static str) {
        let pools = self.pools();
        let in_phase = {
            let mut marks = self.marks();
            marks.launches += u64::from(marks.in_phase);
            marks.in_phase
        };
        let is_probing_the_card = kernel.contains("::throughput::");
        if is_probing_the_card || self.is_tuning() {
            if self.skips_convolution_tuning && kernel.contains("conv") {
                abandon_tuning();
            }
            self.note_tuning(pools);
        } else if in_phase {
            self.note_model(pools);
        }
    }
}

/// Makes the tuner give up on the op that it is timing. CubeCL has no switch for that, but it catches
/// the unwinding and then settles on its first candidate. For each pass of a convolution, that is
/// the kernel which a build without autotune runs.
fn abandon_tuning() -> ! {
    std::panic::resume_unwind(Box::new("this op is not to be tuned"))
}

pub(crate) struct PoolGauge {
    gpu: Gpu,
    probe: Arc<Probe>,
    _observation: LaunchObservation,
}

impl Gpu {
    pub fn gauge(self, options: &Options) -> PoolGauge {
        let probe = Arc::new(Probe {
            client: self.client(),
            card: options.imitated_card,
            is_alone: options.is_alone,
            skips_convolution_tuning: options.skips_convolution_tuning,
            marks: Mutex::default(),
        });
        PoolGauge { gpu: self, _observation: LaunchObservation::new(probe.clone()), probe }
    }
}

impl PoolGauge {
    fn sample(&self) -> MutexGuard<'_, Marks> {
        self.probe.note_model(self.probe.pools());
        self.probe.marks()
    }
}

impl Gauge for PoolGauge {
    fn open(&self) {
        let marks = &mut *self.sample();
        (marks.peak, marks.lap_peak) = (marks.latest.in_use, marks.latest.in_use);
        (marks.reserved, marks.in_phase) = (marks.latest.reserved, true);
        (marks.launches, marks.lap_launches) = (0, 0);
    }

    fn lap(&self) -> Level {
        let mut marks = self.sample();
        let (Pools { in_use: live, page, largest_buffer, .. }, launches) =
            (marks.latest, marks.launches);
        Level {
            launches: Some(launches - std::mem::replace(&mut marks.lap_launches, launches)),
            live,
            peak: std::mem::replace(&mut marks.lap_peak, live),
            is_gpu: true,
            page,
            largest_buffer,
            is_largest_from_tuning: largest_buffer == marks.tuned_buffer,
            ..Default::default()
        }
    }

    fn release_cache(&self) -> Option<Occupancy> {
        let before = self.probe.pools();
        self.probe.client.memory_cleanup().ok()?;
        let after = self.probe.pools();
        Some(Occupancy {
            live_bytes: after.in_use,
            unusable_bytes: after.reserved.saturating_sub(after.in_use),
            cache_bytes: before.reserved.saturating_sub(after.reserved),
            context_bytes: 0,
        })
    }

    fn peek(&self) -> Reading {
        let (process_bytes, process_peak_bytes) = self.gpu.process_bytes();
        let marks = self.probe.marks();
        Reading {
            live_bytes: Some(marks.latest.in_use),
            peak_bytes: Some(marks.peak),
            reserved_bytes: Some(marks.reserved),
            launches: Some(marks.launches),
            tuning_bytes: marks.tuning,
            process_bytes,
            process_peak_bytes,
            ..Default::default()
        }
    }

    fn close(&self) -> Reading {
        self.sample().in_phase = false;
        self.peek()
    }

    fn take_warnings(&self) -> Vec<String> {
        let mut marks = self.probe.marks();
        let is_in_doubt =
            self.probe.card.is_some_and(|card| marks.tuned_buffer > card.buffer_limit());
        let warning = "tuning tried a buffer above a quarter of the limit, so the limit was held \
                       against the bytes in use alone; a card of that size may choose other kernels";
        let is_new = is_in_doubt && !std::mem::replace(&mut marks.has_warned, true);
        Vec::from_iter(is_new.then(|| warning.to_owned()))
    }
}
