//! Finds what fits into a given number of bytes.

mod sizes;

use crate::card::CardNeed;
use crate::{Error, Prediction, Target, or_plain, predict, predict_best};
use burn_repro_model::{Job, Knob, Model, Variant};
use serde::{Deserialize, Serialize};
use sizes::Sizes;
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

/// In KiB, after the default. Below these a GPU spends its time on launches.
const GPU_WORKSPACES: [u64; 2] = [64 << 10, 16 << 10];
/// The most that a thread keeps for its matmuls. Only some shapes take it, so a larger size can need less.
const THREAD_BUFFER: u64 = 2 << 20;

/// A way to run the job, as flags for `run`.
#[derive(Serialize, Deserialize)]
pub struct Choice {
    pub assignments: Vec<String>,
    pub prediction: Prediction,
    /// What to hold against the budget, from [`Search::need`].
    pub need: Option<u64>,
}

/// The largest value of a size, and the settings of `lean` with which it fits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Largest {
    pub size: u64,
    pub assignments: Vec<String>,
}

/// The job of a variant with further `KEY=VALUE`s, or why there is none.
pub type JobOf<'a> = &'a dyn Fn(&str, &[String]) -> Result<Job, Error>;

pub struct Search<'a> {
    pub model: &'a dyn Model,
    pub job: JobOf<'a>,
    /// For a GPU, with a card of the budget's size.
    pub target: Target,
    pub budget: u64,
    /// Is told each variant and its `KEY=VALUE`s, before they are predicted.
    pub on_try: &'a dyn Fn(&str, &[String]),
    /// The prediction at the sizes as given, if the caller has it.
    pub as_given: Option<&'a Prediction>,
}

impl Search<'_> {
    /// Whether a prediction takes a good part of a second. The search then ends within 1% of the
    /// largest size, and trusts that the last of `lean`'s settings needs least.
    fn is_costly(&self) -> bool {
        self.as_given.is_some_and(|prediction| prediction.op_count > 15_000)
    }

    /// On the CPU the peak with a safety margin of 3%, and on a GPU the size of the card.
    /// `None` if no memory is enough.
    pub fn need(&self, prediction: &Prediction) -> Option<u64> {
        let peak = prediction.peak();
        match self.target {
            Target::Flex => Some(peak.saturating_add((peak / 32).clamp(3 << 19, 256 << 20))),
            Target::Gpu(gpu) => CardNeed::of(prediction, gpu).card_bytes,
        }
    }

    pub fn fits(&self, need: Option<u64>) -> bool {
        need.is_some_and(|need| need <= self.budget)
    }

    /// Runs `search` over the values of `key`, with the other keys as in `assignments`.
    fn over<T>(
        &self,
        key: &str,
        variant: &str,
        assignments: &[String],
        search: impl FnOnce(&Sizes) -> T,
    ) -> T {
        let with = |size: u64| [assignments, &[format!("{key}={size}")]].concat();
        let can_be_built = |size| (self.job)(variant, &with(size)).is_ok();
        let form = Cell::new(None);
        let predict_need = |size| {
            (self.on_try)(variant, &with(size));
            let job = (self.job)(variant, &with(size)).ok()?;
            if let Some(known) = self.as_given.filter(|known| known.job == job) {
                return self.need(known);
            }
            let prediction = match form.get() {
                Some(is_plain) => predict(self.model, &Job { is_plain, ..job }, self.target),
                None => predict_best(self.model, &job, self.target),
            };
            // A run takes the form with the lower peak, so keeping to one form errs on the safe side.
            let prediction = prediction.ok()?;
            form.set(self.is_costly().then_some(prediction.job.is_plain));
            self.need(&prediction)
        };
        let known = RefCell::new(HashMap::new());
        let need = |size| *known.borrow_mut().entry(size).or_insert_with(|| predict_need(size));
        let (budget, is_rough) = (self.budget, self.is_costly());
        let dip = match self.target {
            Target::Flex => rayon::current_num_threads() as u64 * THREAD_BUFFER,
            Target::Gpu(_) => 0,
        };
        search(&Sizes { can_be_built: &can_be_built, need: &need, budget, dip, is_rough })
    }

    /// With the variant's default settings. `None` if the scenario has no such key, or no value of it fits.
    pub fn largest(&self, key: &str, variant: &str) -> Option<Largest> {
        let size = self.largest_above(None, key, variant, &[])?;
        Some(Largest { size, assignments: Vec::new() })
    }

    fn largest_above(
        &self,
        known: Option<u64>,
        key: &str,
        variant: &str,
        assignments: &[String],
    ) -> Option<u64> {
        let given = *(self.job)(variant, &[]).ok()?.settings.0.get(key)?;
        self.over(key, variant, assignments, |sizes| {
            let low = known.unwrap_or(0);
            // Some nets cannot run on a single sample, or on a small image.
            let next = sizes.buildable_near(low + 1, low, u64::MAX);
            let least = next.into_iter().chain((given > low).then_some(given)).min()?;
            // The size as given is nearer to the answer than the least, as a rule.
            sizes.largest_from(least, if self.is_costly() { given.max(least) } else { least })
        })
    }

    /// The largest value at any of `lean`'s settings. `by_default` is what [`Self::largest`] gave,
    /// if it was asked.
    pub fn largest_lean(&self, key: &str, by_default: Option<Largest>) -> Option<Largest> {
        let (mut best, lean) = (by_default, Variant::LEAN.name);
        // The last needs least as a rule, so each of the others takes one prediction to rule out.
        let tried = if self.is_costly() { 1 } else { usize::MAX };
        for assignments in self.combinations().ok()?.into_iter().rev().take(tried) {
            let known = best.as_ref().map(|best| best.size);
            if let Some(size) = self.largest_above(known, key, lean, &assignments) {
                best = Some(Largest { size, assignments });
            }
        }
        best
    }

    /// Every combination of the values of `lean`'s knobs, the quickest first.
    fn combinations(&self) -> Result<Vec<Vec<String>>, Error> {
        let settings = (self.job)(Variant::LEAN.name, &[])?.settings;
        let mut combinations: Vec<(usize, Vec<String>)> = vec![(0, Vec::new())];
        for knob in self.model.knobs(&settings).into_iter().filter(|knob| !knob.values.is_empty()) {
            let set = |value: &u64| vec![format!("{}={value}", knob.key)];
            let values: Vec<Vec<String>> = match self.target {
                Target::Gpu(_) if knob.key == Knob::WORKSPACE => {
                    [Vec::new()].into_iter().chain(GPU_WORKSPACES.iter().map(set)).collect()
                }
                _ => knob.values.iter().map(set).collect(),
            };
            let with = |(cost, earlier): (usize, Vec<String>)| {
                let all = values.iter().enumerate();
                Vec::from_iter(
                    all.map(|(rank, value)| (cost + rank, [&earlier[..], value].concat())),
                )
            };
            combinations = combinations.into_iter().flat_map(with).collect();
        }
        combinations.sort_by_key(|(cost, _)| *cost);
        Ok(combinations.into_iter().map(|(_, assignments)| assignments).collect())
    }

    /// Every setting of lean's knobs that makes a difference, the quickest first.
    fn settings(&self) -> Result<impl Iterator<Item = Result<(Vec<String>, Job), Error>>, Error> {
        // A model that counts its extra work has its knob for that first, and values of it may lead to one plan.
        let mut seen = HashSet::new();
        let is_new = move |found: &Result<(Vec<String>, Job), Error>| {
            let Ok((assignments, job)) = found else { return true };
            let remedy = self.model.remedy(job);
            remedy.extra_work.is_none()
                || seen.insert((remedy.recomputed, assignments[1..].to_vec()))
        };
        let jobs = self.combinations()?.into_iter().map(|assignments| {
            (self.job)(Variant::LEAN.name, &assignments).map(|job| (assignments, job))
        });
        Ok(jobs.filter(is_new))
    }

    /// The prediction for each of those settings.
    pub fn predictions(&self) -> Result<impl Iterator<Item = Result<Prediction, Error>>, Error> {
        Ok(self.settings()?.map(|found| predict_best(self.model, &found?.1, self.target)))
    }

    /// The settings that each need less than every quicker one, up to the first that fits or else
    /// the least. Each that is passed over needs more than the budget, so a smaller budget never gets a larger need.
    pub fn curve(&self) -> Result<Vec<Choice>, Error> {
        let mut curve: Vec<Choice> = Vec::new();
        for found in self.settings()? {
            let (assignments, job) = found?;
            (self.on_try)(Variant::LEAN.name, &assignments);
            // Once the library's ops have won, only a choice that may be the answer is held against
            // Burn's own again.
            let has_won = curve.first().is_some_and(|first| !first.prediction.job.is_plain);
            let prediction =
                if has_won { predict } else { predict_best }(self.model, &job, self.target);
            let mut prediction = prediction?;
            let mut need = self.need(&prediction);
            if has_won && self.fits(need) {
                prediction = or_plain(self.model, prediction, self.target)?;
                need = self.need(&prediction);
            }
            let bytes = |need: Option<u64>| need.unwrap_or(u64::MAX);
            if curve.last().is_none_or(|last| bytes(need) < bytes(last.need)) {
                curve.push(Choice { assignments, prediction, need });
            }
            if self.fits(need) {
                break;
            }
        }
        Ok(curve)
    }
}
