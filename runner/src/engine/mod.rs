//! Opens backends, predicts and measures, each in a supervised process. It knows neither the command line nor the views.

mod backend;
pub mod dry_run;
pub mod importer;
mod measure;
pub mod order;
mod predictor;
pub mod process;
mod progress;
pub mod python;
pub mod timeout;
mod watchdog;
mod worker;

pub use backend::{Backend, Choice, Kind, Unavailable};
pub use measure::Purpose;
pub use predictor::{Decision, PredictionError, Predictor};
pub use progress::{Progress, RunProgress};

use burn_meter::events::{Event, Platform};
use burn_meter::ledger::Card;
use burn_meter::rows::scrub;
use burn_repro_model::Precision;
use burn_repro_plan::Target;
use order::{Order, Work};
use process::Deadline;
use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;
use worker::Worker;

const PROBE_TIMEOUT: Duration = Duration::from_secs(180);

/// Where to train, and within what.
#[derive(Clone)]
pub struct Options {
    pub device: Option<usize>,
    pub memory_limit: Option<u64>,
    /// For each run. Without one, it goes by the job's work.
    pub timeout: Option<Duration>,
    pub python: Option<PathBuf>,
}

impl Options {
    pub fn unlimited(timeout: Duration) -> Self {
        Self { device: None, memory_limit: None, timeout: Some(timeout), python: None }
    }

    fn timeout_or_usual(&self) -> Duration {
        self.timeout.unwrap_or(timeout::USUAL)
    }
}

#[derive(Clone)]
pub struct Engine {
    pub options: Options,
    progress: &'static dyn Progress,
    /// What each backend's device has told of its memory. Opening one takes a second.
    cards: Rc<RefCell<HashMap<Backend, Option<Card>>>>,
    waiting: Rc<worker::Waiting>,
    reuses_all_workers: bool,
}

/// A backend that works.
pub struct Probed {
    pub platform: Platform,
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("the {backend} backend is not available: {cause}")]
pub struct BackendError {
    pub backend: Backend,
    cause: Unavailable,
}

impl Engine {
    pub fn new(options: Options, progress: &'static dyn Progress) -> Self {
        Self {
            options,
            progress,
            cards: Rc::default(),
            waiting: Rc::default(),
            reuses_all_workers: false,
        }
    }

    /// Runs that only compare values share a worker on PyTorch's CPU backend, which is slow to start. With this they do on
    /// every backend. A GPU's worker keeps its memory between runs, so it is for small nets.
    pub fn reusing_workers(self) -> Self {
        Self { waiting: Rc::default(), reuses_all_workers: true, ..self }
    }

    /// The card that the backend's device describes, if it has one that works.
    pub fn card(&self, backend: Backend) -> Option<Card> {
        if backend.is_cubecl() && !self.cards.borrow().contains_key(&backend) {
            drop(self.probe(backend, Precision::F32));
        }
        self.cards.borrow().get(&backend).copied().flatten()
    }

    /// What a run here is predicted for. `None` where there are no rules.
    pub fn target(&self, backend: Backend) -> Option<Target> {
        let limit = self.options.memory_limit.unwrap_or(u64::MAX);
        backend.target(self.card(backend).map(|card| card.at_most(limit)))
    }

    fn order(&self, backend: Backend, precision: Precision, work: Option<Work>) -> Order {
        // A little is left, so that the machine stays responsive.
        let host_available =
            burn_meter::events::available_memory().map(|bytes| bytes - (bytes / 32).min(512 << 20));
        let Options { device, memory_limit, .. } = self.options;
        Order {
            backend,
            precision,
            device,
            memory_limit,
            host_available,
            work,
            question: None,
            awaits_more: false,
        }
    }

    /// Opens the backend in a worker, or says why that fails and what to do.
    pub fn probe(&self, backend: Backend, precision: Precision) -> Result<Probed, Unavailable> {
        backend.check_built(self.options.device)?;
        let worker = Worker {
            python: self.options.python.as_deref(),
            waiting: None,
            deadline: Deadline::after(PROBE_TIMEOUT),
        };
        let mut outcome = Err("its worker reported nothing".to_owned());
        let (mut warnings, mut has_loaded) = (Vec::new(), false);
        worker.run(
            &Order { memory_limit: None, ..self.order(backend, precision, None) },
            &mut |event| match event {
                Event::Started(platform) => outcome = Ok(platform.clone()),
                Event::Failed(failure) => outcome = Err(scrub(&failure.error)),
                Event::Loaded => has_loaded = true,
                Event::Warning { text } => warnings.push(scrub(text)),
                _ => {}
            },
        );
        self.cards
            .borrow_mut()
            .insert(backend, outcome.as_ref().ok().and_then(|platform| platform.card));
        let unavailable = if backend.is_pytorch() && !has_loaded {
            Unavailable::NoPytorch
        } else {
            Unavailable::Refused
        };
        outcome.map(|platform| Probed { platform, warnings }).map_err(unavailable)
    }

    /// A backend that works here. One that was asked for by name never falls back to another.
    pub fn resolve(&self, choice: Choice, precision: Precision) -> Result<Backend, BackendError> {
        let Choice::Named(backend) = choice else {
            let Err(cause) = self.probe(Backend::Cuda, precision) else { return Ok(Backend::Cuda) };
            self.progress
                .tell(&format!("Using flex, the CPU backend. CUDA is not available: {cause}."));
            return self.resolve(Choice::Named(Backend::Flex), precision);
        };
        let checked = match backend.kind() {
            Kind::BurnCpu => backend.check_built(self.options.device),
            _ => self.probe(backend, precision).map(drop),
        };
        checked.map(|()| backend).map_err(|cause| BackendError { backend, cause })
    }
}
