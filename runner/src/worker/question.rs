//! Predictions are made in a worker, so that one that is slow or too large costs only itself.

use crate::backend::Backend;
use crate::cures;
use burn_repro_model::Job;
use burn_repro_scenarios::Scenario;
use serde::{Deserialize, Serialize};

const MOST_BYTES: u64 = 2 << 30;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Topic {
    /// Answered with a [`burn_repro_plan::Prediction`].
    Peak,
    /// Answered with [`cures::Outlook`].
    Cures,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub topic: Topic,
    pub scenario_source: String,
    pub job: Job,
    pub backend: Backend,
}

impl Question {
    pub(super) fn answer(&self, available: Option<u64>) -> Result<serde_json::Value, String> {
        burn_meter::events::limit_heap(MOST_BYTES.min(available.unwrap_or(u64::MAX)));
        let scenario = Scenario::parse("", &self.scenario_source)?;
        let target = self.backend.target().ok_or("this backend has no rules")?;
        let answer = match self.topic {
            Topic::Peak => {
                let mut found = burn_repro_plan::predict_best(&*scenario.model, &self.job, target)
                    .map_err(|error| error.to_string())?;
                found.breakdown.layers.clear();
                serde_json::to_value(found)
            }
            Topic::Cures => serde_json::to_value(cures::outlook(&scenario, &self.job, target)?),
        };
        answer.map_err(|error| error.to_string())
    }
}
