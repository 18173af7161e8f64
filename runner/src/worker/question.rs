//! Predictions are made in a worker, so that one that is slow or too large costs only itself.

use crate::engine::order::{Question, Topic};
use crate::{cures, planning};
use anyhow::Result;
use burn_repro_scenarios::Scenario;

pub(super) fn answer(question: &Question, on_stage: &dyn Fn(String)) -> Result<serde_json::Value> {
    // The runner enforces the cap on memory by watching this process.
    burn_meter::events::stop_counting();
    let (scenario, job) = (&Scenario::parse("", &question.scenario_source)?, &question.job);
    let answer = match &question.topic {
        Topic::Forecast => {
            let mut found = planning::forecast(scenario, job, question.target)?;
            found.prediction.breakdown.layers.clear();
            serde_json::to_value(found)
        }
        Topic::Cures => serde_json::to_value(cures::outlook(scenario, job, question.target)?),
        Topic::Plan(goal) => serde_json::to_value(planning::plan(
            scenario,
            job,
            question.target,
            goal.as_ref(),
            on_stage,
        )?),
    };
    Ok(answer?)
}
