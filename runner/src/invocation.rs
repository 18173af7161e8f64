//! The runs of one command: it measures each job, and stores each row.

use crate::Exit;
use crate::cli::{self, Logging};
use crate::engine::process::is_interrupted;
use crate::engine::{Backend, Decision, Engine, Kind, Purpose};
use crate::planning::Forecast;
use crate::views;
use crate::views::progress::{self, tell};
use anyhow::{Result, anyhow};
use burn_meter::events::Failure;
use burn_meter::ledger::Ledger;
use burn_meter::{Record, RunRow, Status};
use burn_repro_model::{Job, Variant, text::bytes};
use burn_repro_plan::card::CardNeed;
use burn_repro_scenarios::Scenario;

/// What a run has found beyond its row.
#[derive(Default)]
pub struct Traced {
    pub ledger: Ledger,
    /// What was predicted, on a GPU.
    pub need: Option<CardNeed>,
}

/// The runs of one invocation, each stored as soon as it ends.
pub struct Invocation<'a> {
    pub engine: &'a Engine,
    logging: &'a Logging,
    invocation_id: String,
    pub records: Vec<Record>,
    pub exit: Exit,
}

impl<'a> Invocation<'a> {
    /// Fails if the results could not be stored.
    pub fn open(engine: &'a Engine, logging: &'a Logging) -> Result<Self> {
        burn_repro_results::check_appendable(&logging.results)
            .map_err(|error| anyhow!("{error} (see --results)"))?;
        Ok(Self {
            engine,
            logging,
            invocation_id: burn_meter::rows::blank_run().invocation_id,
            records: Vec::new(),
            exit: Exit::Measured,
        })
    }

    pub fn blank_row(&self, scenario: &Scenario, job: &Job, backend: Backend) -> RunRow {
        let mut row = burn_meter::rows::blank_run();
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
        row.memory_limit_bytes = self.engine.options.memory_limit;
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
    pub fn trace(&mut self, scenario: &Scenario, job: &Job, backend: Backend) -> Traced {
        self.execute(scenario, job, backend, true)
    }

    fn warn_unless_it_fits(&self, row: &RunRow, need: Option<&CardNeed>, backend: Backend) {
        let on_host = || {
            let available = burn_meter::events::available_memory();
            let limit = self.engine.options.memory_limit.into_iter().chain(available).min()?;
            let peak = row
                .predicted_bytes
                .filter(|peak| *peak > limit && backend.kind() == Kind::BurnCpu)?;
            Some(format!("should need {}, and there are {}", bytes(peak), bytes(limit)))
        };
        if let Some(shortage) = need.map_or_else(on_host, views::card::shortage) {
            tell(format_args!(
                "warning: {} {} {shortage}; `plan --budget` finds what fits",
                row.scenario, row.variant
            ));
        }
    }

    fn execute(
        &mut self,
        scenario: &Scenario,
        job: &Job,
        backend: Backend,
        is_traced: bool,
    ) -> Traced {
        if is_interrupted() {
            self.exit = self.exit.max(Exit::Failed);
            return Traced::default();
        }
        let mut row = self.blank_row(scenario, job, backend);
        let Decision { job, forecast } = match self.engine.decide(scenario, job, backend) {
            Ok(decision) => decision,
            Err(failure) => {
                self.store_row(row, Err(failure));
                return Traced::default();
            }
        };
        let mut warnings = scenario.model.warnings(&job.settings);
        if backend.is_pytorch() && job.variant == Variant::CHECKPOINTING.name {
            warnings.push("PyTorch has no such switch, so this is its stock".to_owned());
        }
        if !backend.is_pytorch() && job.variant == Variant::COMPILED.name {
            warnings.push("Burn has no such compiler, so this is its stock".to_owned());
        }
        let mut need = None;
        match forecast {
            Some(Ok(Forecast { prediction, need: of_the_card })) => {
                need = of_the_card;
                warnings.extend(prediction.warnings());
                row.predicted_bytes = Some(prediction.peak());
            }
            Some(Err(cause)) => warnings.push(format!("the peak was not predicted: {cause}")),
            None => {}
        }
        warnings.iter().for_each(|text| row.warn(text));
        self.warn_unless_it_fits(&row, need.as_ref(), backend);
        let fold = self.engine.measure(
            scenario,
            &job,
            backend,
            Purpose { is_traced, ..Default::default() },
            row,
        );
        let (ledger, mut record) = (fold.ledger.clone(), fold.finish());
        let oom = Failure::of(&record.run).filter(|failure| failure.status == Status::Oom);
        if let Some((oom, need)) = oom.zip(need.as_ref()) {
            record.run.error += &match oom.is_buffer_limit() {
                true => views::card::about_refusal(need, &oom.error),
                false => views::card::about_pages(need),
            };
        }
        self.store(record);
        Traced { ledger, need }
    }

    /// Stores a run that has no phases.
    pub fn store_row(&mut self, mut row: RunRow, outcome: Result<(), Failure>) {
        if let Err(Failure { status, error }) = outcome {
            (row.status, row.error) = (status, burn_meter::rows::scrub(&error));
        }
        self.store(Record::new(row, Vec::new()));
    }

    fn store(&mut self, record: Record) {
        progress::summarise(&record);
        if !matches!(record.run.status, Status::Ok | Status::Oom) {
            self.exit = self.exit.max(Exit::Failed);
        }
        if let Err(error) = burn_meter::append(&self.logging.results, &record) {
            let row = serde_json::to_string(&record.run).unwrap_or_default();
            tell(format_args!("error: this run could not be stored: {error}\n{row}"));
            self.exit = self.exit.max(Exit::Failed);
        }
        self.records.push(record);
    }
}
