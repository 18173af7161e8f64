//! Holds an imported model against its file's `stock` on flex.

use crate::engine::{Backend, Options, Purpose};
use crate::exchange::{ExchangeOrder, Store};
use crate::verify::{Candidate, Check, Verification};
use anyhow::Result;
use burn_meter::{RunRow, events::Failure};
use burn_repro_model::{Job, Settings};
use burn_repro_scenarios::Scenario;
use std::time::Duration;

pub const fn original_on(backend: Backend) -> Candidate {
    Candidate { backend, variant: "original", is_plain: false }
}

pub struct Original<'a> {
    pub candidate: Candidate,
    pub run: &'a dyn Fn(ExchangeOrder) -> Result<(), Failure>,
    /// Stores the weights and inputs that the original dictates, before the file draws the others.
    pub prepare: &'a dyn Fn(&Store) -> Result<(), Failure>,
    pub has_gradients: bool,
}

impl Original<'_> {
    pub fn check(&self, scenario: &Scenario, settings: &Settings) -> Result<Check> {
        self.verifying(scenario, settings, |verification| {
            Ok(verification.check_all(&[self.candidate], None)?.remove(0))
        })
    }

    /// The largest relative error in one draw, which is much quicker than [`Self::check`].
    pub fn first_error(&self, scenario: &Scenario, settings: &Settings) -> Result<f64> {
        self.verifying(scenario, settings, |verification| {
            Ok(verification.first_error(self.candidate)?)
        })
    }

    fn verifying<T>(
        &self,
        scenario: &Scenario,
        settings: &Settings,
        judge: impl FnOnce(Verification) -> Result<T>,
    ) -> Result<T> {
        let engine = crate::commands::engine(Options::unlimited(Duration::from_secs(30 * 60)));
        let job = Job::new(Candidate::REFERENCE.variant, settings.clone(), 1, 0);
        // The optimizer and the norms' momentum are the file's own.
        let is_files_own = |name: &String| {
            name.starts_with("update.")
                || name.starts_with("statistic.")
                || name.starts_with("gradient.") && !self.has_gradients
        };
        let execute = |candidate: Candidate, order: ExchangeOrder| {
            if candidate == self.candidate {
                return (self.run)(order);
            }
            let (given, found) = (Store(order.given.clone()), Store(order.found.clone()));
            if given.names().is_ok_and(|names| names.is_empty()) {
                (self.prepare)(&given)?;
            }
            let purpose = Purpose { exchange: Some(order), ..Default::default() };
            let run = engine
                .measure(scenario, &job, Backend::Flex, purpose, RunRow::default())
                .finish()
                .run;
            found
                .names()
                .unwrap_or_default()
                .into_iter()
                .filter(is_files_own)
                .for_each(|name| found.remove(&name));
            Failure::of(&run).map_or(Ok(()), Err)
        };
        judge(Verification::start(&execute)?)
    }
}
