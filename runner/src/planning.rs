//! What a job is predicted to need, and what fits a budget. This runs in a worker.

use anyhow::{Context, Result};
use burn_repro_model::{Job, Remedy, Variant};
use burn_repro_plan::budget::{Choice, Largest, Search};
use burn_repro_plan::card::CardNeed;
use burn_repro_plan::{Error, Prediction, Target, predict_best};
use burn_repro_scenarios::Scenario;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Forecast {
    pub prediction: Prediction,
    /// On a GPU, what the job needs of the target's card.
    pub need: Option<CardNeed>,
}

/// A budget, and the flags from which the jobs that are tried are made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Goal {
    pub bytes: u64,
    /// The size to make as large as fits.
    pub key: String,
    pub is_quick: bool,
    pub assignments: Vec<String>,
    pub steps: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub forecast: Forecast,
    /// On a GPU, the need on the smallest card that runs the job.
    pub smallest: Option<CardNeed>,
    pub within: Option<Within>,
}

/// What fits a budget.
#[derive(Serialize, Deserialize)]
pub struct Within {
    pub stock: Option<Largest>,
    /// For the batch only.
    pub lean_by_default: Option<Largest>,
    /// At any of its settings.
    pub lean: Option<Largest>,
    /// For the sizes as given, up to `choice`.
    pub curve: Vec<Point>,
    /// The quickest settings of `lean` that fit, or else those that need least.
    pub choice: Choice,
    pub fits: bool,
    /// Where nothing fits: the settings that change what is computed, and with which it would.
    pub inexact: Vec<Inexact>,
}

#[derive(Serialize, Deserialize)]
pub struct Inexact {
    /// `KEY=VALUE`s, beside those of the choice.
    pub assignments: Vec<String>,
    pub needs_bytes: u64,
}

/// A setting of `lean`, with its memory and its work.
#[derive(Serialize, Deserialize)]
pub struct Point {
    /// `KEY=VALUE`s.
    pub set: String,
    pub peak_bytes: u64,
    /// What is held against the budget, or `None` if no memory is enough.
    pub needs_bytes: Option<u64>,
    /// As a share of a step without recomputation. It is counted from the shapes.
    pub extra_work: Option<f64>,
}

pub fn forecast(scenario: &Scenario, job: &Job, target: Target) -> Result<Forecast> {
    let prediction = predict_best(&*scenario.model, job, target)?;
    Ok(Forecast { need: target.gpu().map(|gpu| CardNeed::of(&prediction, gpu)), prediction })
}

/// `on_stage` is told what is being predicted.
pub fn plan(
    scenario: &Scenario,
    job: &Job,
    target: Target,
    goal: Option<&Goal>,
    on_stage: &dyn Fn(String),
) -> Result<Plan> {
    let forecast = forecast(scenario, job, target)?;
    let smallest = target.gpu().map(|gpu| {
        on_stage("Finding the smallest card".to_owned());
        CardNeed::smallest(&*scenario.model, &forecast.prediction, gpu)
    });
    let smallest = smallest.transpose()?;
    let within = goal
        .map(|goal| within(scenario, &forecast.prediction, target, goal, on_stage))
        .transpose()?;
    Ok(Plan { forecast, smallest, within })
}

fn within(
    scenario: &Scenario,
    as_given: &Prediction,
    target: Target,
    goal: &Goal,
    on_stage: &dyn Fn(String),
) -> Result<Within> {
    let job = |variant: &str, more: &[String]| {
        let settings = scenario
            .settings(goal.is_quick, &[&goal.assignments, more].concat())
            .map_err(|error| Error::Settings(error.into()))?;
        let steps = scenario.steps(variant, &settings, goal.steps);
        Ok(Job::new(variant, settings, steps, as_given.job.seed))
    };
    let on_try = |variant: &str, assignments: &[String]| {
        on_stage(format!("Trying {variant} {}", assignments.join(" ")).trim_end().to_owned());
    };
    let search = Search {
        model: &*scenario.model,
        job: &job,
        target,
        budget: goal.bytes,
        on_try: &on_try,
        as_given: Some(as_given),
    };
    let stock = search.largest(&goal.key, Variant::STOCK.name);
    let lean_by_default = match goal.key.as_str() {
        "batch" => search.largest(&goal.key, Variant::LEAN.name),
        _ => None,
    };
    let lean = search.largest_lean(&goal.key, lean_by_default.clone());
    let mut choices = search.curve()?;
    let point = |Choice { assignments, prediction, need }: &Choice| {
        let Remedy { recomputed, extra_work, .. } = scenario.model.remedy(&prediction.job);
        Point {
            set: assignments.join(" "),
            peak_bytes: prediction.peak(),
            needs_bytes: *need,
            extra_work: extra_work.or(recomputed.is_empty().then_some(0.0)),
        }
    };
    let curve = choices.iter().map(point).collect();
    let choice = choices.pop().context("lean has no setting")?;
    let fits = search.fits(choice.need);
    let fitting = |assignments: Vec<String>| {
        on_try(Variant::LEAN.name, &assignments);
        let job =
            job(Variant::LEAN.name, &[&choice.assignments[..], &assignments].concat()).ok()?;
        let need = search.need(&predict_best(&*scenario.model, &job, target).ok()?);
        need.filter(|_| search.fits(need)).map(|needs_bytes| Inexact { assignments, needs_bytes })
    };
    let options =
        if fits { Vec::new() } else { scenario.model.inexact_options(&as_given.job.settings) };
    let inexact = options.into_iter().filter_map(fitting).collect();
    Ok(Within { stock, lean_by_default, lean, curve, fits, choice, inexact })
}
