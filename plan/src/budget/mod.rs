//! Finds what fits into a given number of bytes.

use crate::{Prediction, Target, or_plain, predict, predict_best};
use burn_repro_model::{Job, Model, Variant};
use std::collections::HashSet;

/// A way to run the job, as flags for `run`.
pub struct Choice {
    pub assignments: Vec<String>,
    pub prediction: Prediction,
}

/// The job of a variant with further `KEY=VALUE`s, or why there is none.
pub type JobOf<'a> = &'a dyn Fn(&str, &[String]) -> Result<Job, String>;

pub struct Search<'a> {
    pub model: &'a dyn Model,
    pub job: JobOf<'a>,
    pub target: Target,
    pub budget: u64,
}

/// A predicted peak with room for the prediction's error.
pub fn with_margin(prediction: &Prediction) -> u64 {
    let peak = prediction.peak();
    peak.saturating_add((peak / 32).clamp(3 << 19, 256 << 20))
}

/// Where the curve through the latest sizes and their peaks reaches `level`. A peak is nearly a line
/// in the batch, and a parabola in a side or a sequence's length.
fn crossing(tried: &[(f64, f64)], level: f64) -> Option<f64> {
    let slope = |a: &(f64, f64), b: &(f64, f64)| (b.1 - a.1) / (b.0 - a.0);
    let [earlier @ .., b, c] = tried else { return None };
    let bend = earlier.last().map_or(0.0, |a| ((slope(b, c) - slope(a, b)) / (c.0 - a.0)).max(0.0));
    let (tangent, room) = ((slope(b, c) + bend * (c.0 - b.0)).max(1.0), level - c.1);
    Some(c.0 + 2.0 * room / (tangent + (tangent * tangent + 4.0 * bend * room).max(0.0).sqrt()))
}

impl Search<'_> {
    fn predict(&self, variant: &str, assignments: &[String]) -> Result<Prediction, String> {
        predict_best(self.model, &(self.job)(variant, assignments)?, self.target)
            .map_err(|error| error.to_string())
    }

    /// `None` if the scenario has no such key, or no value of it fits.
    pub fn largest(&self, key: &str, variant: &str) -> Option<u64> {
        let need = |size: u64| {
            self.predict(variant, &[format!("{key}={size}")])
                .ok()
                .map(|prediction| with_margin(&prediction))
        };
        // Some nets cannot run on a single sample, or on a small image.
        let (mut fits, at_fit) = (0..12)
            .map(|power| 1 << power)
            .find_map(|size| Some((size, need(size)?)))
            .filter(|(_, need)| *need <= self.budget)?;
        let (mut too_many, mut tried) = (None::<u64>, vec![(fits as f64, at_fit as f64)]);
        for round in 0.. {
            let guess = crossing(&tried, self.budget as f64).map_or(fits * 2, |size| size as u64);
            let size = match too_many {
                Some(limit) if limit == fits + 1 => break,
                Some(limit) if round > 8 => fits.midpoint(limit),
                Some(limit) => guess.clamp(fits + 1, limit - 1),
                None => guess.clamp(fits + 1, fits.saturating_mul(1 << 10)),
            };
            let needed = need(size);
            tried.extend(needed.map(|needed| (size as f64, needed as f64)));
            match needed {
                Some(needed) if needed <= self.budget => fits = size,
                _ => too_many = Some(size),
            }
        }
        Some(fits)
    }

    /// Every setting of lean's knobs that makes a difference, the quickest first.
    fn settings(&self) -> Result<impl Iterator<Item = Result<(Vec<String>, Job), String>>, String> {
        let settings = (self.job)(Variant::LEAN.name, &[])?.settings;
        let knobs = Vec::from_iter(
            self.model.knobs(&settings).into_iter().filter(|knob| !knob.values.is_empty()),
        );
        let mut combinations: Vec<(usize, Vec<String>)> = vec![(0, Vec::new())];
        for knob in knobs {
            let with = |(cost, earlier): (usize, Vec<String>)| {
                let values = knob.values.iter().enumerate();
                values
                    .map(|(rank, value)| {
                        (cost + rank, [&earlier[..], &[format!("{}={value}", knob.key)]].concat())
                    })
                    .collect::<Vec<_>>()
            };
            combinations = combinations.into_iter().flat_map(with).collect();
        }
        combinations.sort_by_key(|(cost, _)| *cost);
        // A model that counts its extra work has its knob for that first, and values of it may lead to one plan.
        let mut seen = HashSet::new();
        let is_new = move |found: &Result<(Vec<String>, Job), String>| {
            let Ok((assignments, job)) = found else { return true };
            let remedy = self.model.remedy(job);
            remedy.extra_work.is_none()
                || seen.insert((remedy.recomputed, assignments[1..].to_vec()))
        };
        let jobs = combinations.into_iter().map(|(_, assignments)| {
            (self.job)(Variant::LEAN.name, &assignments).map(|job| (assignments, job))
        });
        Ok(jobs.filter(is_new))
    }

    /// Each of those settings with its prediction.
    pub fn choices(&self) -> Result<impl Iterator<Item = Result<Choice, String>>, String> {
        Ok(self.settings()?.map(|found| {
            let (assignments, job) = found?;
            let prediction =
                predict_best(self.model, &job, self.target).map_err(|error| error.to_string())?;
            Ok(Choice { assignments, prediction })
        }))
    }

    /// The settings that each need less than every quicker one, up to the first that fits or else
    /// the least. Each that is passed over needs more than the budget, so a smaller budget never gets a larger peak.
    pub fn curve(&self) -> Result<Vec<Choice>, String> {
        let mut curve: Vec<Choice> = Vec::new();
        for found in self.settings()? {
            let (assignments, job) = found?;
            // Once the library's ops have won, only the last choice is held against Burn's own again.
            let has_won = curve.first().is_some_and(|first| !first.prediction.job.is_plain);
            let prediction =
                if has_won { predict } else { predict_best }(self.model, &job, self.target);
            let prediction = prediction.map_err(|error| error.to_string())?;
            let fits = with_margin(&prediction) <= self.budget;
            if curve.last().is_none_or(|last| prediction.peak() < last.prediction.peak()) {
                curve.push(Choice { assignments, prediction });
            }
            if fits {
                break;
            }
        }
        if let [first, .., last] = &mut curve[..]
            && !first.prediction.job.is_plain
        {
            last.prediction = or_plain(self.model, last.prediction.clone(), self.target)
                .map_err(|error| error.to_string())?;
        }
        Ok(curve)
    }
}
