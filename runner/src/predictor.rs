//! Has a worker predict something about a job, within a cap on time and memory.

use crate::Fallible;
use crate::backend::Backend;
use crate::cli::Machine;
use crate::cures::Outlook;
use crate::planning::{Forecast, Goal, Plan};
use crate::views::progress::Activity;
use crate::worker::{Order, Question, Supervisor, Topic};
use burn_meter::Status;
use burn_meter::events::{Event, Failure};
use burn_repro_model::{Job, Precision, text::bytes};
use burn_repro_plan::Target;
use burn_repro_scenarios::Scenario;
use std::time::{Duration, Instant};

const MOST_PREDICTION_BYTES: u64 = 2 << 30;

pub struct Predictor<'a> {
    pub scenario: &'a Scenario,
    pub target: Target,
    pub timeout: Duration,
}

impl<'a> Predictor<'a> {
    pub const TIMEOUT: Duration = Duration::from_secs(20);

    pub fn new(scenario: &'a Scenario, target: Target) -> Self {
        Self { scenario, target, timeout: Self::TIMEOUT }
    }

    pub fn forecast(&self, job: &Job) -> Fallible<Forecast> {
        self.ask(Topic::Forecast, job, "Predicting the peak")
    }

    pub fn cures(&self, job: &Job) -> Fallible<Outlook> {
        self.ask(Topic::Cures, job, "Predicting the cures")
    }

    pub fn plan(&self, job: &Job, goal: Option<Goal>) -> Fallible<Plan> {
        self.ask(Topic::Plan(goal), job, "Predicting the peak")
    }

    fn ask<T: serde::de::DeserializeOwned>(
        &self,
        topic: Topic,
        job: &Job,
        stage: &str,
    ) -> Fallible<T> {
        let Self { scenario, target, timeout } = *self;
        let remedy = if matches!(topic, Topic::Plan(_)) { "; --timeout allows more" } else { "" };
        let question =
            Question { topic, scenario_source: scenario.source.clone(), job: job.clone(), target };
        let order = Machine::unlimited(timeout).order(Backend::Flex, Precision::F32, None);
        let cap = MOST_PREDICTION_BYTES.min(order.host_available.unwrap_or(u64::MAX));
        let order = Order { question: Some(question), host_available: Some(cap), ..order };
        let supervisor = Supervisor { python: None, twin: "", started: Instant::now(), timeout };
        let activity = Activity::new(stage);
        let mut answer = Err("its worker reported nothing".to_owned());
        supervisor.run(&order, &mut |event| match event {
            Event::Stage { text } => activity.show(text),
            Event::Answer { json } => {
                answer = T::deserialize(json).map_err(|error| error.to_string());
            }
            Event::Failed(Failure { status: Status::Timeout, .. }) => {
                let time = humantime::format_duration(timeout);
                answer = Err(format!("predicting took more than {time}{remedy}"));
            }
            Event::Failed(Failure { status: Status::Oom, .. }) => {
                answer = Err(format!(
                    "predicting took too much memory (the cap is {}); its cost grows with the \
                     number of layers and time steps",
                    bytes(cap)
                ));
            }
            Event::Failed(failure) => answer = Err(burn_meter::rows::scrub(&failure.error)),
            _ => {}
        });
        answer
    }
}
