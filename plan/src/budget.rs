//! Finds what fits into a given number of bytes.

use crate::{Prediction, Target, predict_best};
use burn_repro_model::{Job, Model, Variant};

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

impl Search<'_> {
    fn predict(&self, variant: &str, assignments: &[String]) -> Result<Prediction, String> {
        predict_best(self.model, &(self.job)(variant, assignments)?, self.target)
            .map_err(|error| error.to_string())
    }

    /// `None` if the scenario has no batch, or none fits.
    pub fn largest_batch(&self, variant: &str) -> Option<u64> {
        let need = |batch: u64| {
            self.predict(variant, &[format!("batch={batch}")])
                .ok()
                .map(|prediction| with_margin(&prediction))
        };
        // Some nets cannot run on a single sample.
        let (mut fits, mut at_fit) = [1, 2]
            .into_iter()
            .find_map(|batch| Some((batch, need(batch)?)))
            .filter(|(_, need)| *need <= self.budget)?;
        let (mut too_many, mut slope) = (None::<u64>, None::<f64>);
        // The peak is nearly a straight line in the batch, so following its slope takes a few tries.
        for round in 0.. {
            let along_line = slope.map_or(fits + 1, |slope| {
                fits.saturating_add(((self.budget - at_fit) as f64 / slope.max(1.0)) as u64)
            });
            let batch = match too_many {
                Some(limit) if limit == fits + 1 => break,
                Some(limit) if round > 8 => fits.midpoint(limit),
                Some(limit) => along_line.clamp(fits + 1, limit - 1),
                None => along_line.clamp(fits + 1, fits.saturating_mul(1 << 10)),
            };
            let needed = need(batch);
            slope = needed
                .map(|needed| (needed as f64 - at_fit as f64) / (batch - fits) as f64)
                .or(slope);
            match needed {
                Some(needed) if needed <= self.budget => (fits, at_fit) = (batch, needed),
                _ => too_many = Some(batch),
            }
        }
        Some(fits)
    }

    /// Every setting of lean's knobs, the quickest first.
    pub fn choices(&self) -> Result<impl Iterator<Item = Result<Choice, String>>, String> {
        let settings = (self.job)(Variant::LEAN.name, &[])?.settings;
        let mut combinations: Vec<(usize, Vec<String>)> = vec![(0, Vec::new())];
        for knob in self.model.knobs(&settings) {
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
        Ok(combinations.into_iter().map(|(_, assignments)| {
            Ok(Choice { prediction: self.predict(Variant::LEAN.name, &assignments)?, assignments })
        }))
    }

    /// The quickest setting of lean's knobs that fits, or else the one that needs least.
    /// Each choice passed over needs more than the budget, so a smaller budget never gets a larger peak.
    pub fn cheapest(&self) -> Result<Result<Choice, Choice>, String> {
        let mut least: Option<Choice> = None;
        for choice in self.choices()? {
            let choice = choice?;
            if with_margin(&choice.prediction) <= self.budget {
                return Ok(Ok(choice));
            }
            if least.as_ref().is_none_or(|least| choice.prediction.peak() < least.prediction.peak())
            {
                least = Some(choice);
            }
        }
        least.map(Err).ok_or_else(|| "a knob has no values".to_owned())
    }
}
