//! Turns flags into jobs, jobs into records, and records into rows.

use crate::backend::Backend;
use crate::cli::{self, Logging, Machine, Workload};
use crate::machine::Purpose;
use crate::planning::Forecast;
use crate::predictor::Predictor;
use crate::views;
use crate::views::progress::{Progress, tell};
use crate::{Exit, Fallible, worker};
use burn_meter::events::Failure;
use burn_meter::ledger::Ledger;
use burn_meter::{Record, RunRow, Status};
use burn_repro_model::{Job, Settings, Variant, text::bytes};
use burn_repro_plan::card::CardNeed;
use burn_repro_scenarios::Scenario;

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

/// For what runs the exported program, which is `stock`.
pub fn stock_job(scenario: &Scenario, workload: &Workload) -> Fallible<Job> {
    match single_job(scenario, workload)? {
        job if job.variant == Variant::STOCK.name => Ok(job),
        job => Err(format!("only `stock` can be exported, and not --variant {}", job.variant)),
    }
}

pub fn job(scenario: &Scenario, variant: &str, settings: &Settings, workload: &Workload) -> Job {
    Job::new(
        variant,
        settings.clone(),
        scenario.steps(variant, settings, workload.steps),
        workload.seed,
    )
}

/// The job in the form in which it is run, and what it needs. `None` for a backend that has no rules.
pub fn predict(
    machine: &Machine,
    scenario: &Scenario,
    job: &Job,
    backend: Backend,
) -> Option<Fallible<Forecast>> {
    machine.target(backend).map(|target| Predictor::new(scenario, target).forecast(job))
}

/// What a run has found beyond its row.
#[derive(Default)]
pub struct Traced {
    pub ledger: Ledger,
    /// What was predicted, on a GPU.
    pub need: Option<CardNeed>,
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
        burn_meter::rows::check_appendable(&logging.results)
            .map_err(|error| format!("{error} (see --results)"))?;
        Ok(Self {
            machine,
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
    pub fn trace(&mut self, scenario: &Scenario, job: &Job, backend: Backend) -> Traced {
        self.execute(scenario, job, backend, true)
    }

    fn warn_unless_it_fits(&self, row: &RunRow, need: Option<&CardNeed>, backend: Backend) {
        let on_host = || {
            let available = burn_meter::events::available_memory();
            let limit = self.machine.memory_limit.into_iter().chain(available).min()?;
            let peak =
                row.predicted_bytes.filter(|peak| *peak > limit && backend == Backend::Flex)?;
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
        if worker::is_interrupted() {
            self.exit = self.exit.max(Exit::Failed);
            return Traced::default();
        }
        let (mut job, mut row) = (job.clone(), self.blank_row(scenario, job, backend));
        let mut warnings = scenario.model.warnings(&job.settings);
        if backend.is_pytorch() && job.variant == Variant::CHECKPOINTING.name {
            warnings.push("PyTorch has no such switch, so this is its stock".to_owned());
        }
        if !backend.is_pytorch() && job.variant == Variant::COMPILED.name {
            warnings.push("Burn has no such compiler, so this is its stock".to_owned());
        }
        let mut need = None;
        match predict(self.machine, scenario, &job, backend) {
            Some(Ok(Forecast { prediction, need: of_the_card })) => {
                need = of_the_card;
                warnings.extend(prediction.warnings());
                (row.predicted_bytes, job) = (Some(prediction.peak()), prediction.job);
            }
            Some(Err(cause)) => warnings.push(format!("the peak was not predicted: {cause}")),
            None => {}
        }
        warnings.iter().for_each(|text| row.warn(text));
        self.warn_unless_it_fits(&row, need.as_ref(), backend);
        let fold = self.machine.measure(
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

    pub fn store(&mut self, record: Record) {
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
    }
}
