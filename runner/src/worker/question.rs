//! Predictions are made in a worker, so that one that is slow or too large costs only itself.

use crate::cures;
use crate::planning::{self, Goal};
use burn_repro_model::Job;
use burn_repro_plan::Target;
use burn_repro_scenarios::Scenario;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Topic {
    /// Answered with a [`planning::Forecast`].
    Forecast,
    /// Answered with a [`cures::Outlook`].
    Cures,
    /// Answered with a [`planning::Plan`].
    Plan(Option<Goal>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub topic: Topic,
    pub scenario_source: String,
    pub job: Job,
    pub target: Target,
}

impl Question {
    pub(super) fn answer(&self, on_stage: &dyn Fn(String)) -> Result<serde_json::Value, String> {
        // The runner enforces the cap on memory by watching this process.
        burn_meter::events::stop_counting();
        let (scenario, job) = (&Scenario::parse("", &self.scenario_source)?, &self.job);
        let answer = match &self.topic {
            Topic::Forecast => {
                let mut found = planning::forecast(scenario, job, self.target)?;
                found.prediction.breakdown.layers.clear();
                serde_json::to_value(found)
            }
            Topic::Cures => serde_json::to_value(cures::outlook(scenario, job, self.target)?),
            Topic::Plan(goal) => serde_json::to_value(planning::plan(
                scenario,
                job,
                self.target,
                goal.as_ref(),
                on_stage,
            )?),
        };
        answer.map_err(|error| error.to_string())
    }
}
