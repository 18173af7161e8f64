//! Has a worker predict something about a job, within a cap on time and memory.

use super::Engine;
use super::backend::Backend;
use super::order::{Order, Question, Topic};
use super::process::Deadline;
use super::worker::Worker;
use crate::cures::Outlook;
use crate::planning::{Forecast, Goal, Plan};
use burn_meter::Status;
use burn_meter::events::{Event, Failure};
use burn_repro_model::{Job, Precision, text::bytes};
use burn_repro_plan::Target;
use burn_repro_scenarios::Scenario;
use humantime::format_duration;
use std::time::Duration;

const MOST_PREDICTION_BYTES: u64 = 2 << 30;

#[derive(Debug, thiserror::Error)]
pub enum PredictionError {
    #[error("predicting took more than {}", format_duration(*.0))]
    TooSlow(Duration),
    #[error(
        "predicting took too much memory (the cap is {}); its cost grows with the number of layers and time steps",
        bytes(*.0)
    )]
    TooLarge(u64),
    #[error("{0}")]
    Failed(String),
}

/// A job in the form in which it is to run.
pub struct Decision {
    pub job: Job,
    /// `None` on a backend that has no rules.
    pub forecast: Option<Result<Forecast, PredictionError>>,
}

impl Engine {
    pub fn predictor<'a>(&'a self, scenario: &'a Scenario, target: Target) -> Predictor<'a> {
        Predictor { engine: self, scenario, target, timeout: Predictor::TIMEOUT }
    }

    /// Settles whether `lean` runs the library's ops or Burn's own, and predicts the peak.
    ///
    /// A prediction alone may be cut short, but this choice rests on predictions and must not depend on the machine's
    /// speed. So it has as much time as the run, and the run fails if that is not enough.
    pub fn decide(
        &self,
        scenario: &Scenario,
        job: &Job,
        backend: Backend,
    ) -> Result<Decision, Failure> {
        let Some(target) = self.target(backend) else {
            return Ok(Decision { job: job.clone(), forecast: None });
        };
        let has_choice = job.is_lean() && scenario.model.can_use_stock_ops();
        let timeout = if has_choice {
            self.options.timeout_or_usual().max(Predictor::TIMEOUT)
        } else {
            Predictor::TIMEOUT
        };
        decision(
            job,
            has_choice,
            Predictor { timeout, ..self.predictor(scenario, target) }.forecast(job),
        )
    }
}

fn decision(
    job: &Job,
    has_choice: bool,
    forecast: Result<Forecast, PredictionError>,
) -> Result<Decision, Failure> {
    let job = match &forecast {
        Ok(forecast) => forecast.prediction.job.clone(),
        Err(PredictionError::TooSlow(time)) if has_choice => {
            let cause = format!(
                "choosing lean's ops was not finished after {}; raise --timeout",
                format_duration(*time)
            );
            return Err(Failure::new(Status::Timeout, cause));
        }
        Err(_) => job.clone(),
    };
    Ok(Decision { job, forecast: Some(forecast) })
}

pub struct Predictor<'a> {
    pub engine: &'a Engine,
    pub scenario: &'a Scenario,
    pub target: Target,
    pub timeout: Duration,
}

impl Predictor<'_> {
    pub const TIMEOUT: Duration = Duration::from_secs(20);

    pub fn forecast(&self, job: &Job) -> Result<Forecast, PredictionError> {
        self.ask(Topic::Forecast, job, "Predicting the peak")
    }

    pub fn cures(&self, job: &Job) -> Result<Outlook, PredictionError> {
        self.ask(Topic::Cures, job, "Predicting the cures")
    }

    pub fn plan(&self, job: &Job, goal: Option<Goal>) -> Result<Plan, PredictionError> {
        self.ask(Topic::Plan(goal), job, "Predicting the peak")
    }

    fn ask<T: serde::de::DeserializeOwned>(
        &self,
        topic: Topic,
        job: &Job,
        stage: &str,
    ) -> Result<T, PredictionError> {
        let Self { engine, scenario, target, timeout } = *self;
        let question =
            Question { topic, scenario_source: scenario.source.clone(), job: job.clone(), target };
        let order = engine.order(Backend::Flex, Precision::F32, None);
        let cap = MOST_PREDICTION_BYTES.min(order.host_available.unwrap_or(u64::MAX));
        let order = Order {
            question: Some(question),
            host_available: Some(cap),
            memory_limit: None,
            device: None,
            ..order
        };
        let worker = Worker { python: None, waiting: None, deadline: Deadline::after(timeout) };
        let show_stage = engine.progress.of_wait(stage);
        let mut answer = Err(PredictionError::Failed("its worker reported nothing".to_owned()));
        worker.run(&order, &mut |event| match event {
            Event::Stage { text } => show_stage(text),
            Event::Answer { json } => {
                answer =
                    T::deserialize(json).map_err(|error| PredictionError::Failed(error.to_string()))
            }
            Event::Failed(Failure { status: Status::Timeout, .. }) => {
                answer = Err(PredictionError::TooSlow(timeout))
            }
            Event::Failed(Failure { status: Status::Oom, .. }) => {
                answer = Err(PredictionError::TooLarge(cap))
            }
            Event::Failed(failure) => {
                answer = Err(PredictionError::Failed(burn_meter::rows::scrub(&failure.error)))
            }
            _ => {}
        });
        answer
    }
}

#[test]
fn a_slow_prediction_never_chooses_for_lean() {
    let job = Job::new("lean", Default::default(), 1, 0);
    let slow = || Err(PredictionError::TooSlow(Predictor::TIMEOUT));
    assert_eq!(
        decision(&job, true, slow()).err().map(|failure| failure.status),
        Some(Status::Timeout)
    );
    assert_eq!(decision(&job, false, slow()).ok().map(|decision| decision.job), Some(job));
}
