//! Where a meter's events go.

use crate::event::Event;
use crate::failure::Failure;
use crate::gauge::Gauge;
use crate::own::Shared;
use crate::trace::{Level, Mark};
use burn::tensor::Device;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

#[derive(Clone)]
pub(crate) enum Output {
    Listener(fn(&Event)),
    Own(Arc<Shared>),
}

impl Output {
    pub fn own(&self) -> Option<&Arc<Shared>> {
        if let Self::Own(run) = self { Some(run) } else { None }
    }

    pub fn emit(&self, event: Event) {
        match self {
            Self::Listener(listener) => listener(&event),
            Self::Own(run) => _ = run.with(|run| run.apply(&event)),
        }
    }

    pub fn sync(&self, device: &Device) {
        if let Err(error) = device.sync() {
            self.emit(Event::Failed(Failure::from_device(&error.to_string())));
        }
    }
}

/// Gives each mark the level of the memory at that moment.
pub(crate) struct Tracer {
    pub device: Device,
    pub gauge: Arc<dyn Gauge>,
    pub output: Output,
    /// The end of the previous mark, if layers are timed.
    pub since: Option<Mutex<Instant>>,
}

impl Tracer {
    pub fn mark(&self, mark: Mark) {
        self.output.sync(&self.device);
        let mut since =
            self.since.as_ref().map(|since| since.lock().unwrap_or_else(PoisonError::into_inner));
        let time_ms = since.as_ref().map(|since| since.elapsed().as_secs_f64() * 1e3);
        self.output.emit(Event::Mark { mark, level: Level { time_ms, ..self.gauge.lap() } });
        since.iter_mut().for_each(|since| **since = Instant::now());
    }
}
