//! Opens backends and measures jobs, in workers.

use crate::Fallible;
use crate::backend::Backend;
use crate::cli::Machine;
use crate::exchange::ExchangeOrder;
use crate::views::progress::{Progress, tell};
use crate::worker::{Order, Round, Supervisor, Work};
use burn_meter::events::{Event, Fold, Pass, Platform};
use burn_meter::ledger::Card;
use burn_meter::{RunRow, Status};
use burn_repro_model::{Job, Precision};
use burn_repro_plan::Target;
use burn_repro_scenarios::Scenario;
use std::collections::HashMap;
use std::sync::{MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const PROBE_TIMEOUT: Duration = Duration::from_secs(180);

/// What a run is for, beyond its figures.
#[derive(Clone, Default)]
pub struct Purpose {
    pub exchange: Option<ExchangeOrder>,
    pub is_traced: bool,
    /// Only the memory is wanted, and a GPU is to run nothing for it.
    pub skips_kernels: bool,
}

/// A backend that works.
pub struct Probed {
    pub platform: Platform,
    pub warnings: Vec<String>,
}

impl Machine {
    pub fn unlimited(timeout: Duration) -> Self {
        Self { device: None, memory_limit: None, timeout, python: None, cards: Default::default() }
    }

    /// The card that the backend's device describes, if it has one that works.
    pub fn card(&self, backend: Backend) -> Option<Card> {
        if backend.is_cubecl() && !self.known_cards().contains_key(&backend) {
            drop(self.probe(backend, Precision::F32));
        }
        self.known_cards().get(&backend).copied().flatten()
    }

    fn known_cards(&self) -> MutexGuard<'_, HashMap<Backend, Option<Card>>> {
        self.cards.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What a run here is predicted for. `None` where there are no rules.
    pub fn target(&self, backend: Backend) -> Option<Target> {
        let limit = self.memory_limit.unwrap_or(u64::MAX);
        backend.target(self.card(backend).map(|card| card.at_most(limit)))
    }

    pub fn order(&self, backend: Backend, precision: Precision, work: Option<Work>) -> Order {
        // A little is left, so that the machine stays responsive.
        let host_available =
            burn_meter::events::available_memory().map(|bytes| bytes - (bytes / 32).min(512 << 20));
        Order {
            backend,
            precision,
            device: self.device,
            memory_limit: self.memory_limit,
            host_available,
            work,
            question: None,
        }
    }

    /// Opens the backend in a worker, or says why that fails and what to do.
    pub fn probe(&self, backend: Backend, precision: Precision) -> Fallible<Probed> {
        backend.check_built(self.device)?;
        let supervisor = Supervisor {
            python: self.python.as_deref(),
            twin: "",
            started: Instant::now(),
            timeout: PROBE_TIMEOUT,
        };
        let mut outcome = Err("its worker reported nothing".to_owned());
        let (mut warnings, mut has_started) = (Vec::new(), false);
        supervisor.run(
            &Order { memory_limit: None, ..self.order(backend, precision, None) },
            &mut |event| match event {
                Event::Started(platform) => outcome = Ok(platform.clone()),
                Event::Failed(failure) => outcome = Err(burn_meter::rows::scrub(&failure.error)),
                Event::Loaded => has_started = true,
                Event::Warning { text } => warnings.push(burn_meter::rows::scrub(text)),
                _ => {}
            },
        );
        self.known_cards()
            .insert(backend, outcome.as_ref().ok().and_then(|platform| platform.card));
        outcome.map(|platform| Probed { platform, warnings }).map_err(|cause| match has_started || !backend.is_pytorch() {
            true => cause,
            false => format!("{cause}; install PyTorch (`pip install torch`), or name an interpreter that has it with --python"),
        })
    }

    /// A backend that works here. One that was asked for by name never falls back to another.
    pub fn resolve(&self, backend: Backend, precision: Precision) -> Fallible<Backend> {
        let checked = match backend {
            Backend::Auto => match self.probe(Backend::Cuda, precision) {
                Ok(_) => return Ok(Backend::Cuda),
                Err(cause) => {
                    tell(format_args!(
                        "Using flex, the CPU backend. CUDA is not available: {cause}."
                    ));
                    return self.resolve(Backend::Flex, precision);
                }
            },
            Backend::Flex => backend.check_built(self.device),
            _ => self.probe(backend, precision).map(drop),
        };
        checked
            .map(|()| backend)
            .map_err(|cause| format!("the {backend} backend is not available: {cause}"))
    }

    /// Runs a job in fresh workers and folds their events into `row`.
    pub fn measure(
        &self,
        scenario: &Scenario,
        job: &Job,
        backend: Backend,
        Purpose { exchange, is_traced, skips_kernels }: Purpose,
        row: RunRow,
    ) -> Fold {
        let supervisor = Supervisor {
            python: self.python.as_deref(),
            twin: scenario.model.twin(),
            started: Instant::now(),
            timeout: self.timeout,
        };
        let precision = match &exchange {
            Some(exchange) if exchange.in_f64 => Precision::F64,
            // Half precision would hide a wrong gradient in its rounding.
            Some(_) => Precision::F32,
            None => scenario.model.precision(&job.settings),
        };
        let for_twin =
            if backend.is_pytorch() { scenario.model.for_twin(job) } else { Default::default() };
        // One fold for each round that began.
        let execute = |rounds: &[Round]| {
            let work = Work {
                scenario_source: scenario.source.clone(),
                job: job.clone(),
                for_twin: for_twin.clone(),
                rounds: rounds.to_vec(),
                exchange: exchange.clone(),
                skips_kernels,
            };
            let (mut folds, mut begun) = (vec![Fold::new(row.clone())], 0);
            let progress = Progress::new(&scenario.name, job, backend);
            supervisor.run(&self.order(backend, precision, Some(work)), &mut |event| {
                if matches!(event, Event::Started(_)) {
                    progress.begin(rounds.get(begun).map(|round| round.pass));
                    begun += 1;
                    folds.resize(begun, Fold::new(row.clone()));
                }
                progress.show(event);
                folds[begun.max(1) - 1].apply(event);
            });
            folds
        };
        let [both, memory] = [Pass::Both, Pass::Memory].map(|pass| Round { pass, is_traced });
        let [timed, by_layer] =
            [false, true].map(|is_traced| Round { pass: Pass::Time, is_traced });
        match backend {
            Backend::Flex => execute(&[both]).remove(0),
            _ if skips_kernels => execute(&[memory]).remove(0),
            _ if exchange.is_some() => execute(&[timed]).remove(0),
            Backend::Pytorch => {
                // The profiler's memory would count toward the timed process.
                let mut fold = execute(&[memory]).remove(0);
                if fold.status() == Status::Ok {
                    let timed = execute(&[timed]).remove(0);
                    fold.adopt_times(&timed, ..);
                    fold.adopt_outcome(&timed);
                }
                fold
            }
            Backend::PytorchCuda => warm_after_cold(execute(&[both, both])),
            // Timing layers waits for the device after each, which would distort the steps' times.
            _ if is_traced => timed_after_probed(execute(&[both, timed, by_layer])),
            _ => timed_after_probed(execute(&[both, timed])),
        }
    }
}

/// The probe slows every launch, so steady times come from the round after it. The first step's
/// time stays the probed round's, since only that one compiles and tunes.
fn timed_after_probed(mut folds: Vec<Fold>) -> Fold {
    let mut fold = folds.remove(0);
    let no_times = Fold::new(RunRow::default());
    fold.adopt_times(folds.first().unwrap_or(&no_times), 2..);
    folds.iter().for_each(|later| fold.adopt_outcome(later));
    fold.ledger.adopt_times(&folds.get(1).unwrap_or(&no_times).ledger);
    fold
}

/// cuDNN tries its algorithms in the first round, so the second has the model's own memory.
fn warm_after_cold(mut folds: Vec<Fold>) -> Fold {
    let cold = folds.remove(0);
    let Some(mut warm) = folds.pop() else { return cold };
    warm.adopt_times(&cold, ..2);
    warm.adopt_tuning(&cold);
    warm
}
