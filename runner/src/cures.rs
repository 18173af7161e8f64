//! Finds what would lower a job's peak, by predicting each way of running it.

use crate::shell;
use anyhow::Result;
use burn_meter::{RunRow, Status};
use burn_repro_model::{Job, Knob, Remedy, Variant};
use burn_repro_plan::budget::Search;
use burn_repro_plan::{Error, Prediction, Target, predict_best};
use burn_repro_scenarios::Scenario;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// After this, the best so far stands for the settings that are left.
const SEARCH_TIME: Duration = Duration::from_secs(8);
/// After this, no more savings of single changes are predicted.
const SAVINGS_TIME: Duration = Duration::from_secs(16);

/// A way to compute the same step in less memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cure {
    /// For `run`.
    pub flags: String,
    pub peak_bytes: u64,
    pub saving_bytes: u64,
    pub changes: Vec<String>,
    /// What each change saves once those before it are made. It is empty where that is not known.
    pub change_savings: Vec<i64>,
    /// Whether `export` takes the same flags.
    pub can_be_exported: bool,
    job: Job,
    /// The layers that run twice.
    pub recomputed: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Outlook {
    /// Of the job as it is.
    pub peak_bytes: u64,
    /// Of `lean` with nothing more set.
    pub lean_peak_bytes: u64,
    /// The largest saving first. Each later one recomputes less.
    pub cures: Vec<Cure>,
    /// Changes that make it another computation, and their peaks.
    pub compromises: Vec<(String, u64)>,
}

/// A smaller saving is not worth a change, and the prediction's error would be too much of it.
fn is_clear(from: u64, to: u64) -> bool {
    from.saturating_sub(to) >= (from / 10).max(4 << 20)
}

impl Outlook {
    /// On the CPU, savings are from the peak that was measured. A GPU's rules err alike on both sides.
    pub fn for_run(mut self, run: &RunRow, target: Target) -> Self {
        if let Some(peak) =
            run.peak_bytes.filter(|_| run.status == Status::Ok && target == Target::Flex)
        {
            let error = peak as i64 - std::mem::replace(&mut self.peak_bytes, peak) as i64;
            self.cures
                .iter_mut()
                .filter_map(|cure| cure.change_savings.first_mut())
                .for_each(|first| *first += error);
            self.cures.retain(|cure| cure.peak_bytes < peak);
            self.cures.iter_mut().for_each(|cure| cure.saving_bytes = peak - cure.peak_bytes);
        }
        self
    }
}

pub fn outlook(scenario: &Scenario, job: &Job, target: Target) -> Result<Outlook> {
    let (started, model) = (Instant::now(), &*scenario.model);
    let predict = |scenario: &Scenario, job: &Job| predict_best(&*scenario.model, job, target);
    let job_of = |variant: &str, more: &[String]| {
        let settings = scenario
            .settings(false, &[&assignments(job), more].concat())
            .map_err(|error| Error::Settings(error.into()))?;
        let steps = model.fixed_steps(variant, &settings).unwrap_or(job.steps);
        Ok(Job::new(variant, settings, steps, job.seed))
    };
    let peak_bytes = predict(scenario, job)?.peak();
    let lean = predict(scenario, &job_of(Variant::LEAN.name, &[])?)?;
    let search =
        Search { model, job: &job_of, target, budget: 0, on_try: &|_, _| {}, as_given: None };
    let others = search.predictions()?.flatten().take_while(|_| started.elapsed() < SEARCH_TIME);
    let cure = |prediction: Prediction| {
        let Remedy { changes, recomputed, .. } = model.remedy(&prediction.job);
        let saving_bytes = peak_bytes.saturating_sub(prediction.peak());
        Cure {
            flags: flags(scenario, &prediction.job),
            peak_bytes: prediction.peak(),
            saving_bytes,
            changes,
            change_savings: Vec::new(),
            can_be_exported: model.can_export_lean(),
            job: prediction.job,
            recomputed,
        }
    };
    let lean_peak_bytes = lean.peak();
    let all = [lean].into_iter().chain(others);
    let mut cures = worthwhile(peak_bytes, all.map(cure).collect());
    // The cures differ in their last change and their workspace, so they share most of these peaks.
    let mut known = HashMap::new();
    for cure in cures.iter_mut().filter(|_| model.can_apply_changes_in_turn() && !job.is_lean()) {
        let peak_after = |count: usize| {
            let key = (cure.changes[..count].to_vec(), cure.job.knob(Knob::WORKSPACE));
            let partly = Job { changes: Some(count), ..cure.job.clone() };
            let predicted = || {
                (started.elapsed() < SAVINGS_TIME)
                    .then(|| burn_repro_plan::predict(model, &partly, target).ok())?
            };
            *known.entry(key).or_insert_with(|| predicted().map(|found| found.peak()))
        };
        let between: Option<Vec<u64>> = (1..cure.changes.len()).map(peak_after).collect();
        let peaks = between
            .map(|between| [&[peak_bytes], &between[..], &[cure.peak_bytes]].concat())
            .unwrap_or_default();
        cure.change_savings =
            peaks.windows(2).map(|pair| pair[0] as i64 - pair[1] as i64).collect();
    }

    let mut compromises = Vec::new();
    if cures.is_empty() {
        let batch = job
            .settings
            .0
            .get("batch")
            .filter(|batch| **batch > 1)
            .map(|batch| format!("batch={}", batch / 2));
        let smaller = batch.and_then(|batch| {
            let job = job_of(&job.variant, std::slice::from_ref(&batch)).ok()?;
            Some((format!("half the batch (--set {batch})"), predict(scenario, &job)))
        });
        let narrower = job_of(&job.variant, &["dtype=bf16".to_owned()])
            .ok()
            .map(|job| ("half precision (--set dtype=bf16)".to_owned(), predict(scenario, &job)));
        let predicted = smaller
            .into_iter()
            .chain(narrower)
            .filter_map(|(change, found)| Some((change, found.ok()?.peak())));
        compromises.extend(predicted.filter(|(_, peak)| is_clear(peak_bytes, *peak)));
        compromises.sort_by_key(|(_, peak)| *peak);
    }
    Ok(Outlook { peak_bytes, lean_peak_bytes, cures, compromises })
}

/// Drops each cure that is not clearly below one that recomputes less or comes earlier.
fn worthwhile(peak_bytes: u64, mut all: Vec<Cure>) -> Vec<Cure> {
    all.sort_by_key(|cure| cure.recomputed.len());
    let mut kept: Vec<Cure> = Vec::new();
    for cure in all {
        if is_clear(kept.last().map_or(peak_bytes, |last| last.peak_bytes), cure.peak_bytes) {
            kept.pop_if(|last| last.recomputed.len() == cure.recomputed.len());
            kept.push(cure);
        }
    }
    // The two ends, and one between.
    if kept.len() > 3 {
        kept = [0, kept.len() / 2, kept.len() - 1].map(|at| kept[at].clone()).to_vec();
    }
    kept.reverse();
    kept
}

fn assignments(job: &Job) -> Vec<String> {
    job.settings.assignments().map(|(_, assignment)| assignment).collect()
}

/// The fewest flags with which `run` runs this job.
pub fn flags(scenario: &Scenario, job: &Job) -> String {
    let from = |is_quick: bool| {
        let base = scenario.settings(is_quick, &[]).unwrap_or_default();
        let pairs = job.settings.0.iter().zip(assignments(job));
        let changed = pairs.filter(|((key, value), _)| base.0.get(*key) != Some(value));
        let changed = Vec::from_iter(changed.map(|(_, assignment)| assignment));
        // A key may follow one that has changed.
        let suffices =
            scenario.settings(is_quick, &changed).is_ok_and(|found| found == job.settings);
        let sets = if suffices { changed } else { assignments(job) };
        let sets = sets.into_iter().flat_map(|assignment| ["--set".to_owned(), assignment]);
        Vec::from_iter(is_quick.then(|| "--quick".to_owned()).into_iter().chain(sets))
    };
    let mut words = vec!["--variant".to_owned(), job.variant.clone()];
    words.extend(std::cmp::min_by_key(from(false), from(true), Vec::len));
    if job.steps != scenario.steps(&job.variant, &job.settings, None) {
        words.extend(["--steps".to_owned(), job.steps.to_string()]);
    }
    shell::line(words)
}
