//! Turns flags into jobs, jobs into records, and records into rows.

use crate::backend::Backend;
use crate::cli::{self, Logging, Machine, Workload};
use crate::views::progress::{Progress, tell};
use crate::worker::{self, ExchangeOrder, Order, Supervisor, Work};
use crate::{Exit, Fallible, plan};
use burn_meter::internal::{self, Event, Failure, Fold, Ledger, Pass, Platform};
use burn_meter::{Record, RunRow, Status};
use burn_repro_model::{Job, Precision, Settings, text::bytes};
use burn_repro_scenarios::Scenario;
use std::time::{Duration, Instant};

const DEFAULT_STEPS: u32 = 3;
const PROBE_TIMEOUT: Duration = Duration::from_secs(180);

/// One job for each variant that the flags ask for.
pub fn jobs(scenario: &Scenario, workload: &Workload) -> Fallible<Vec<Job>> {
    let settings = scenario.settings(workload.quick, &workload.assignments)?;
    Ok(scenario
        .variants(&workload.variants)?
        .iter()
        .map(|variant| job(scenario, variant.name, &settings, workload))
        .collect())
}

/// For commands that take one variant: `stock`, unless the flags name another.
pub fn single_job(scenario: &Scenario, workload: &Workload) -> Fallible<Job> {
    match &jobs(scenario, workload)?[..] {
        [_, _, ..] if !workload.variants.is_empty() => {
            Err("this command takes one --variant at a time".into())
        }
        jobs => Ok(jobs[0].clone()),
    }
}

/// What a run is for, beyond its figures.
#[derive(Clone, Default)]
pub struct Purpose {
    pub exchange: Option<ExchangeOrder>,
    pub is_traced: bool,
}

pub fn job(scenario: &Scenario, variant: &str, settings: &Settings, workload: &Workload) -> Job {
    let steps = scenario
        .model
        .fixed_steps(variant, settings)
        .or(workload.steps)
        .or_else(|| scenario.model.default_steps(settings));
    Job::new(variant, settings.clone(), steps.unwrap_or(DEFAULT_STEPS), workload.seed)
}

impl Machine {
    fn order(&self, backend: Backend, precision: Precision, work: Option<Work>) -> Order {
        // A little is left, so that the machine stays responsive.
        let host_available =
            internal::available_memory().map(|bytes| bytes - (bytes / 32).min(512 << 20));
        Order {
            backend,
            precision,
            device: self.device,
            memory_limit: self.memory_limit,
            host_available,
            work,
        }
    }

    /// Opens the backend in a worker, or says why that fails and what to do.
    pub fn probe(&self, backend: Backend, precision: Precision) -> Fallible<Platform> {
        backend.check_built(self.device)?;
        let supervisor = Supervisor {
            python: self.python.as_deref(),
            twin: "",
            started: Instant::now(),
            timeout: PROBE_TIMEOUT,
        };
        let mut outcome = Err("its worker reported nothing".to_owned());
        supervisor.run(
            &Order { memory_limit: None, ..self.order(backend, precision, None) },
            &mut |event| match event {
                Event::Started(platform) => outcome = Ok(platform.clone()),
                Event::Failed(failure) => outcome = Err(failure.error.clone()),
                _ => {}
            },
        );
        outcome.map_err(|cause| match backend.is_pytorch() && !cause.contains("--") {
            true => format!("{cause}; install PyTorch (`pip install torch`), or name an interpreter that has it with --python"),
            false => cause,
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
        Purpose { exchange, is_traced }: Purpose,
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
        let execute = |pass, is_traced| {
            let (mut fold, progress) =
                (Fold::new(row.clone()), Progress::new(&scenario.name, job, backend, pass));
            let work = Work {
                scenario_source: scenario.source.clone(),
                job: job.clone(),
                for_twin: for_twin.clone(),
                pass,
                is_traced,
                exchange: exchange.clone(),
            };
            supervisor.run(&self.order(backend, precision, Some(work)), &mut |event| {
                progress.show(event);
                fold.apply(event);
            });
            fold
        };
        let autotunes = backend.is_cubecl() && internal::features().contains(&"autotune");
        if let Some(reason) = scenario.model.defeats_autotune(job).filter(|_| autotunes) {
            let mut fold = Fold::new(row.clone());
            self.probe(backend, precision)
                .into_iter()
                .for_each(|platform| fold.apply(&Event::Started(platform)));
            fold.apply(&Event::Failed(Failure::new(Status::Timeout, reason)));
            return fold;
        }
        if backend == Backend::Flex {
            return execute(Pass::Both, is_traced);
        }
        if exchange.is_some() {
            return execute(Pass::Time, false);
        }
        // The probe slows every op, and a second pass in the same process would find kernels compiled.
        let mut fold = execute(Pass::Memory, is_traced);
        if fold.status() == Status::Ok {
            fold.adopt_times(&execute(Pass::Time, false));
        }
        // Timing layers waits for the device after each, so it would distort the steps' times too.
        if fold.status() == Status::Ok && is_traced {
            fold.ledger.adopt_times(&execute(Pass::Time, true).ledger);
        }
        fold
    }
}

/// The runs of one invocation, each stored as soon as it ends.
pub struct Lab<'a> {
    machine: &'a Machine,
    logging: &'a Logging,
    invocation_id: String,
    pub records: Vec<Record>,
    pub exit: Exit,
}

impl<'a> Lab<'a> {
    /// Fails if the results could not be stored.
    pub fn open(machine: &'a Machine, logging: &'a Logging) -> Fallible<Self> {
        internal::check_appendable(&logging.results)
            .map_err(|error| format!("{error} (see --results)"))?;
        Ok(Self {
            machine,
            logging,
            invocation_id: internal::new_id(),
            records: Vec::new(),
            exit: Exit::Measured,
        })
    }

    pub fn blank_row(&self, scenario: &Scenario, job: &Job, backend: Backend) -> RunRow {
        let mut row = internal::blank_run();
        row.scenario.clone_from(&scenario.name);
        row.variant.clone_from(&job.variant);
        row.backend = backend.to_string();
        row.settings = job.settings.to_string();
        row.seed = Some(job.seed);
        row.steps = Some(job.steps);
        row.tool_version = env!("CARGO_PKG_VERSION").to_owned();
        row.git_commit = env!("BURN_REPRO_COMMIT").to_owned();
        row.command = cli::shareable_command(
            std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()),
        );
        row.note.clone_from(&self.logging.note);
        row.memory_limit_bytes = self.machine.memory_limit;
        row.invocation_id.clone_from(&self.invocation_id);
        if !scenario.is_built_in {
            row.scenario_file.clone_from(&scenario.source);
        }
        row
    }

    /// Does nothing once the user has interrupted.
    pub fn run(&mut self, scenario: &Scenario, job: &Job, backend: Backend) {
        self.execute(scenario, job, backend, false);
    }

    /// Runs with the memory measured at the border of every layer.
    pub fn trace(&mut self, scenario: &Scenario, job: &Job, backend: Backend) -> Ledger {
        self.execute(scenario, job, backend, true)
    }

    fn warn_unless_it_fits(&self, row: &RunRow, backend: Backend) {
        let on_host = internal::available_memory().filter(|_| backend == Backend::Flex);
        let limit = self.machine.memory_limit.into_iter().chain(on_host).min();
        if let Some((peak, limit)) =
            row.predicted_bytes.zip(limit).filter(|(peak, limit)| peak > limit)
        {
            let (name, peak, limit) =
                (format!("{} {}", row.scenario, row.variant), bytes(peak), bytes(limit));
            tell(format_args!(
                "warning: {name} should need {peak}, and there are {limit}; `plan --budget` finds what fits"
            ));
        }
    }

    fn execute(
        &mut self,
        scenario: &Scenario,
        job: &Job,
        backend: Backend,
        is_traced: bool,
    ) -> Ledger {
        if worker::is_interrupted() {
            self.exit = self.exit.max(Exit::Failed);
            return Ledger::default();
        }
        let (job, mut row) =
            (plan::choose_form(scenario, job, backend), self.blank_row(scenario, job, backend));
        row.predicted_bytes = plan::peak(scenario, &job, backend);
        self.warn_unless_it_fits(&row, backend);
        let fold = self.machine.measure(
            scenario,
            &job,
            backend,
            Purpose { exchange: None, is_traced },
            row,
        );
        let (ledger, record) = (fold.ledger.clone(), fold.finish());
        Progress::summarise(&record);
        if !matches!(record.run.status, Status::Ok | Status::Oom) {
            self.exit = self.exit.max(Exit::Failed);
        }
        if let Err(error) = burn_meter::append(&self.logging.results, &record) {
            let row = serde_json::to_string(&record.run).unwrap_or_default();
            tell(format_args!("error: this run could not be stored: {error}\n{row}"));
            self.exit = self.exit.max(Exit::Failed);
        }
        self.records.push(record);
        ledger
    }
}
