//! A high-water mark for CubeCL's memory pools, which keep none themselves.
//!
//! A kernel's inputs, outputs and scratch are all allocated by the time it launches, so reading
//! the pools before every launch sees the peak.

use super::limit::{self, Exhausted};
use super::{Gauge, gpu::Gpu};
use crate::event::Reading;
use crate::trace::Level;
use burn::cubecl::logging::{LaunchObservation, LaunchObserver};
use burn::cubecl::{MemoryScope, client::Client};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

struct Probe {
    client: Client,
    limit: Option<u64>,
    in_phase: AtomicBool,
    live: AtomicU64,
    peak: AtomicU64,
    lap_peak: AtomicU64,
    reserved: AtomicU64,
    launches: AtomicU64,
}

impl Probe {
    fn sample(&self) {
        let usage = self.client.memory_report(MemoryScope::Device).usage();
        if self.limit.is_some_and(|limit| usage.bytes_in_use > limit) {
            let live = self.live.load(Relaxed);
            let requested = usage.bytes_in_use.saturating_sub(live);
            limit::report(Exhausted { live, requested, limit: self.limit });
        }
        self.live.store(usage.bytes_in_use, Relaxed);
        self.peak.fetch_max(usage.bytes_in_use, Relaxed);
        self.lap_peak.fetch_max(usage.bytes_in_use, Relaxed);
        self.reserved.fetch_max(usage.bytes_reserved, Relaxed);
    }
}

impl LaunchObserver for Probe {
    fn launched(&self, _kernel: &'static str) {
        if self.in_phase.load(Relaxed) {
            self.launches.fetch_add(1, Relaxed);
            self.sample();
        }
    }
}

pub(crate) struct PoolGauge {
    gpu: Gpu,
    probe: Arc<Probe>,
    _observation: LaunchObservation,
}

impl Gpu {
    pub fn gauge(self, limit: Option<u64>) -> PoolGauge {
        let probe = Arc::new(Probe {
            client: self.client(),
            limit,
            in_phase: false.into(),
            live: 0.into(),
            peak: 0.into(),
            lap_peak: 0.into(),
            reserved: 0.into(),
            launches: 0.into(),
        });
        PoolGauge { gpu: self, _observation: LaunchObservation::new(probe.clone()), probe }
    }
}

impl Gauge for PoolGauge {
    fn open(&self) {
        self.probe.peak.store(0, Relaxed);
        self.probe.lap_peak.store(0, Relaxed);
        self.probe.reserved.store(0, Relaxed);
        self.probe.sample();
        self.probe.in_phase.store(true, Relaxed);
    }

    fn lap(&self) -> Level {
        self.probe.sample();
        let live = self.probe.live.load(Relaxed);
        Level { live, peak: self.probe.lap_peak.swap(live, Relaxed), ..Default::default() }
    }

    fn peek(&self) -> Reading {
        let (process_bytes, process_peak_bytes) = self.gpu.process_bytes();
        Reading {
            live_bytes: Some(self.probe.live.load(Relaxed)),
            peak_bytes: Some(self.probe.peak.load(Relaxed)),
            reserved_bytes: Some(self.probe.reserved.load(Relaxed)),
            launches: Some(self.probe.launches.load(Relaxed)),
            process_bytes,
            process_peak_bytes,
        }
    }

    fn close(&self) -> Reading {
        self.probe.sample();
        self.probe.in_phase.store(false, Relaxed);
        let reading = self.peek();
        self.probe.launches.store(0, Relaxed);
        reading
    }
}
