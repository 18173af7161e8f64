//! Reads a device's memory: the heap for the CPU, CubeCL's pools for a GPU.

pub(crate) mod allocator;
#[cfg(feature = "cubecl")]
mod card;
#[cfg(feature = "cuda")]
mod context;
#[cfg(feature = "cubecl")]
pub(crate) mod gpu;
pub(crate) mod heap;
pub(crate) mod limit;
#[cfg(feature = "cuda")]
mod nvml;
#[cfg(feature = "cubecl")]
mod pools;
mod resident;

use crate::card::Occupancy;
use crate::event::Reading;
use crate::trace::Level;

pub(crate) trait Gauge: Send + Sync {
    /// Starts a phase: the high-water marks drop to the present level.
    fn open(&self);

    /// The figures so far. It never waits for the device, so a failing thread may call it.
    fn peek(&self) -> Reading;

    /// The level now, and the peak since the last lap or the start of the phase. The device must be idle.
    fn lap(&self) -> Level {
        Level::default()
    }

    /// Ends a phase. The device must be idle.
    fn close(&self) -> Reading {
        self.peek()
    }

    /// Returns a GPU's unused pages to the driver, and says what its allocator held until then.
    fn release_cache(&self) -> Option<Occupancy> {
        None
    }

    /// What the figures so far leave in doubt. Each is returned once.
    fn take_warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

/// For the timed pass.
pub(crate) struct Unprobed;

impl Gauge for Unprobed {
    fn open(&self) {}

    fn peek(&self) -> Reading {
        Reading::default()
    }
}
