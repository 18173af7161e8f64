//! Exact live and peak bytes of the heap, where the CPU backend keeps its tensors.

use super::{Gauge, resident};
use crate::counters::{BASELINE, LIVE, PEAK, POOLED, above_baseline};
use crate::event::Reading;
use crate::trace::Level;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Laps lower `PEAK`; this is the highest of those that the phase has finished.
static EARLIER_LAPS: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn is_installed() -> bool {
    PEAK.load(Relaxed) > 0
}

pub(crate) struct HeapGauge {
    pooled_before: usize,
}

impl HeapGauge {
    pub fn start() -> Self {
        BASELINE.store(LIVE.load(Relaxed), Relaxed);
        PEAK.store(LIVE.load(Relaxed), Relaxed);
        Self { pooled_before: POOLED.load(Relaxed) }
    }
}

impl Gauge for HeapGauge {
    fn open(&self) {
        PEAK.store(LIVE.load(Relaxed), Relaxed);
        EARLIER_LAPS.store(0, Relaxed);
    }

    fn lap(&self) -> Level {
        let (live, peak) = (above_baseline(&LIVE), above_baseline(&PEAK));
        EARLIER_LAPS.fetch_max(PEAK.swap(LIVE.load(Relaxed), Relaxed), Relaxed);
        let pooled = POOLED.load(Relaxed).saturating_sub(self.pooled_before) as u64;
        Level { live, peak, pooled, ..Default::default() }
    }

    fn peek(&self) -> Reading {
        let live_bytes = is_installed().then(|| above_baseline(&LIVE));
        let peak_bytes =
            is_installed().then(|| above_baseline(&PEAK).max(above_baseline(&EARLIER_LAPS)));
        let (process_bytes, process_peak_bytes) = resident::now_and_most();
        let pooled_bytes =
            is_installed().then(|| POOLED.load(Relaxed).saturating_sub(self.pooled_before) as u64);
        Reading {
            live_bytes,
            peak_bytes,
            pooled_bytes,
            process_bytes,
            process_peak_bytes,
            ..Default::default()
        }
    }
}
