//! Decides whether a scenario shows the condition.

use crate::cli::ShrinkArgs;
use crate::condition::Condition;
use crate::engine::process::Deadline;
use crate::engine::{Engine, Kind, Purpose};
use crate::jobs;
use crate::verify::{Candidate, TOLERANCE, Verification};
use anyhow::{Result, anyhow, bail, ensure};
use burn_meter::events::Failure;
use burn_meter::{RunRow, Status};
use burn_repro_model::{Job, Settings, Variant};
use burn_repro_plan::Prediction;
use burn_repro_scenarios::Scenario;

/// Below these, a ratio tells of fixed costs, which would be another problem.
const LEAST_PEAK: f64 = (8 << 20) as f64;
const LEAST_STEP_MS: f64 = 10.0;
/// How often in a row a ratio of times must hold.
const TIMINGS: usize = 3;
/// One draw with an error above this is taken for a mismatch, until the end.
const PLAIN_ERROR: f64 = 1e-2;

/// The error says why the condition does not hold.
pub type Finding = Result<()>;

pub struct Judge<'a> {
    args: &'a ShrinkArgs,
    pub condition: Condition,
    /// The one that fails, or the two of a ratio. At first, any that might fail.
    pub subjects: Vec<Candidate>,
    /// A quicker subject with the same mismatch, which trials use until the end.
    guide: Option<Candidate>,
    pub trials: usize,
    engine: &'a Engine,
    deadline: Deadline,
    /// The rest is what the first trial showed: the error without its numbers, and the ratio's
    /// numerator or the mismatch's size.
    first_error: Option<String>,
    first_figure: Option<f64>,
    is_thorough: bool,
}

fn subjects(args: &ShrinkArgs, engine: &Engine, scenario: &Scenario) -> Result<Vec<Candidate>> {
    let resolved = args.backends.iter().map(|backend| engine.resolve(*backend, Default::default()));
    let (backends, named) = (resolved.collect::<Result<Vec<_>, _>>()?, &args.workload.variants);
    let is_ratio = matches!(args.condition, Condition::PeakRatio(_) | Condition::TimeRatio(_));
    let variants = match named.is_empty()
        && args.condition != Condition::Mismatch
        && !(is_ratio && backends.len() == 1)
    {
        true => vec![Variant::STOCK],
        false => scenario.variants(named)?,
    };
    let on = |variant: &Variant| {
        Vec::from_iter(backends.iter().map(|&backend| Candidate {
            backend,
            variant: variant.name,
            is_plain: false,
        }))
    };
    let mut all = Vec::from_iter(
        variants
            .iter()
            .filter(|variant| variant.is_equivalent || args.condition != Condition::Mismatch)
            .flat_map(on),
    );
    all.retain(|subject| args.condition != Condition::Mismatch || *subject != Candidate::REFERENCE);
    match all.len() {
        0 => {
            bail!("stock on flex is the reference; name another --variant or other --backends")
        }
        count if is_ratio && count != 2 => {
            bail!("a ratio needs two --backends and one --variant, or one backend and two variants")
        }
        _ => Ok(all),
    }
}

impl<'a> Judge<'a> {
    pub fn new(args: &'a ShrinkArgs, engine: &'a Engine, scenario: &Scenario) -> Result<Self> {
        let deadline = Deadline::after(args.machine.timeout_or_usual());
        let (condition, subjects) = (args.condition, subjects(args, engine, scenario)?);
        Ok(Self {
            args,
            condition,
            subjects,
            guide: None,
            trials: 0,
            engine,
            deadline,
            first_error: None,
            first_figure: None,
            is_thorough: false,
        })
    }

    pub fn check_time(&self) -> Result<(), Failure> {
        self.deadline.check()
    }

    /// Whether trials have been cutting their test short until now.
    pub fn be_thorough(&mut self) -> bool {
        self.condition == Condition::Mismatch && !std::mem::replace(&mut self.is_thorough, true)
    }

    /// The error is a reason to stop.
    pub fn holds(&mut self, scenario: &Scenario, settings: &Settings) -> Result<Finding, Failure> {
        let trial = Trial {
            args: self.args,
            scenario,
            settings,
            engine: self.engine,
            deadline: self.deadline,
        };
        if self.trials > 0 && self.is_hopeless(&trial) {
            return Ok(Err(anyhow!("its prediction is far from it")));
        }
        self.trials += 1;
        let finding = match self.condition {
            Condition::PeakRatio(limit) => {
                self.ratio(&trial, limit, LEAST_PEAK, |run| Some(run.peak_bytes? as f64))
            }
            Condition::TimeRatio(limit) => (0..TIMINGS).try_for_each(|_| {
                self.ratio(&trial, limit, LEAST_STEP_MS, |run| {
                    run.step_ms_min.or(run.first_step_ms)
                })
            }),
            _ => self.any_fails(&trial),
        };
        self.check_time().map(|()| finding)
    }

    fn is_hopeless(&self, trial: &Trial) -> bool {
        let peak = |at: usize| {
            let subject: Candidate = self.subjects[at];
            Some(trial.predict(subject)?.peak() as f64)
        };
        match (self.condition, self.args.machine.memory_limit) {
            (Condition::Oom, Some(limit)) => {
                // A GPU runs out by its pages and by its largest buffer, long before its bytes in use say so.
                let share =
                    if self.subjects[0].backend.kind() == Kind::BurnCpu { 0.9 } else { 0.1 };
                peak(0).is_some_and(|peak| peak + f64::from(4 << 20) < share * limit as f64)
            }
            (Condition::PeakRatio(limit), _) => {
                peak(0).zip(peak(1)).is_some_and(|(a, b)| a < 0.5 * limit * b)
            }
            _ => false,
        }
    }

    fn ratio(
        &mut self,
        trial: &Trial,
        limit: f64,
        least: f64,
        figure: fn(&RunRow) -> Option<f64>,
    ) -> Finding {
        let measure = |subject: Candidate| {
            let run = trial.run(subject, Purpose::default());
            figure(&run).filter(|_| run.status == Status::Ok).ok_or_else(|| ending(subject, &run))
        };
        let above = measure(self.subjects[0])?;
        if above < least.min(*self.first_figure.get_or_insert(above) / 2.0) {
            bail!("it is too small to tell");
        }
        let ratio = above / measure(self.subjects[1])?;
        ensure!(ratio > limit, "the ratio is {ratio:.2}");
        Ok(())
    }

    /// The first subject that fails becomes the only one.
    fn any_fails(&mut self, trial: &Trial) -> Finding {
        let mut reasons = Vec::new();
        for subject in self.subjects.clone() {
            let finding = if self.condition == Condition::Mismatch {
                self.differs(trial, subject)
            } else {
                self.ends_badly(trial, subject)
            };
            let Err(reason) = finding else {
                self.subjects = vec![subject];
                return Ok(());
            };
            reasons.push(reason.to_string());
        }
        bail!(reasons.join("; "))
    }

    fn ends_badly(&mut self, trial: &Trial, subject: Candidate) -> Finding {
        // A run near the limit, or one that depends on its threads, ends either way.
        (0..2).try_for_each(|_| {
            let run = trial.run(subject, Purpose::default());
            let words = String::from_iter(run.error.chars().filter(|c| c.is_alphabetic()));
            let holds = match self.condition {
                Condition::Oom => run.status == Status::Oom,
                _ => {
                    run.status == Status::Crashed
                        && *self.first_error.get_or_insert(words.clone()) == words
                }
            };
            if holds { Ok(()) } else { Err(ending(subject, &run)) }
        })
    }

    fn differs(&mut self, trial: &Trial, subject: Candidate) -> Finding {
        let execute = |candidate, exchange| {
            Failure::of(
                &trial.run(candidate, Purpose { exchange: Some(exchange), ..Default::default() }),
            )
            .map_or(Ok(()), Err)
        };
        let verification = Verification::start(&execute)?;
        let agrees =
            || anyhow!("{}/{} agrees with stock on flex", subject.backend, subject.variant);
        if let Some(first) = self.first_figure.filter(|_| !self.is_thorough) {
            let error = verification.first_error(self.guide.unwrap_or(subject))?;
            return if error > (first / 4.0).clamp(TOLERANCE, PLAIN_ERROR) {
                Ok(())
            } else {
                Err(agrees())
            };
        }
        // Where `lean` on flex differs as much, the fault is the reference's, and no other backend need start.
        let lean = Candidate { variant: Variant::LEAN.name, ..Candidate::REFERENCE };
        if self.first_figure.is_none() {
            self.guide = verification
                .first_error(lean)
                .is_ok_and(|error| error > PLAIN_ERROR)
                .then_some(lean);
        }
        let check = verification.check_all(&[subject], None)?.remove(0);
        check.error.map_or(Ok(()), |error| Err(anyhow!(error)))?;
        if check.passed {
            return Err(agrees());
        }
        self.first_figure.get_or_insert(check.worst.map_or(0.0, |worst| worst.error));
        Ok(())
    }
}

fn ending(subject: Candidate, run: &RunRow) -> anyhow::Error {
    let text =
        format!("{}/{} ends as {} {}", subject.backend, subject.variant, run.status, run.error);
    anyhow!(text.trim_end().to_owned())
}

struct Trial<'a> {
    args: &'a ShrinkArgs,
    scenario: &'a Scenario,
    settings: &'a Settings,
    engine: &'a Engine,
    deadline: Deadline,
}

impl Trial<'_> {
    fn job(&self, subject: Candidate) -> Job {
        jobs::of_variant(self.scenario, subject.variant, self.settings, &self.args.workload)
    }

    fn predict(&self, subject: Candidate) -> Option<Prediction> {
        let predictor = self.engine.predictor(self.scenario, self.engine.target(subject.backend)?);
        Some(predictor.forecast(&self.job(subject)).ok()?.prediction)
    }

    fn run(&self, subject: Candidate, purpose: Purpose) -> RunRow {
        let (mut job, mut engine, mut row) =
            (self.job(subject), self.engine.clone(), RunRow::default());
        engine.options.timeout = Some(self.deadline.time_left());
        if purpose.exchange.is_some() {
            job.steps = 1;
        } else if job.is_lean() {
            match engine.decide(self.scenario, &job, subject.backend) {
                Ok(decision) => job = decision.job,
                Err(failure) => {
                    (row.status, row.error) = (failure.status, failure.error);
                    return row;
                }
            }
        }
        engine.measure(self.scenario, &job, subject.backend, purpose, row).finish().run
    }
}
