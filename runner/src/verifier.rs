//! Verifies one scenario with the engine's workers, and follows each failure up.

use crate::cli::Workload;
use crate::engine::{Engine, Purpose};
use crate::exchange::ExchangeOrder;
use crate::jobs;
use crate::verify::layers::{self, Layer};
use crate::verify::locate::{Origin, Sign, locate};
use crate::verify::{Candidate, Check, Verification};
use burn_meter::events::{Failure, Fold};
use burn_meter::{RunRow, Status};
use burn_repro_model::{Job, Settings};
use burn_repro_scenarios::Scenario;
use serde::Serialize;
use std::cell::{Cell, RefCell};

pub struct Verifier<'a> {
    engine: &'a Engine,
    scenario: &'a Scenario,
    settings: &'a Settings,
    pub seed: Cell<u64>,
    /// Each candidate whose run has crashed, with the layer that it was in, if any.
    crashes: RefCell<Vec<(Candidate, Option<String>)>>,
}

/// A check, and for one that failed, where and why.
#[derive(Serialize)]
pub struct Followed {
    #[serde(flatten)]
    pub check: Check,
    /// The name of the layer in `origin`, or `optimizer`.
    pub first_layer: Option<String>,
    pub origin: Option<Origin>,
    /// Whether the same backend passes with fusion switched off. `None` where it does not fuse.
    pub is_from_fusion: Option<bool>,
}

impl From<Check> for Followed {
    fn from(check: Check) -> Self {
        Self { check, first_layer: None, origin: None, is_from_fusion: None }
    }
}

impl<'a> Verifier<'a> {
    pub fn new(
        engine: &'a Engine,
        scenario: &'a Scenario,
        settings: &'a Settings,
        seed: u64,
    ) -> Self {
        Self { engine, scenario, settings, seed: seed.into(), crashes: RefCell::default() }
    }

    fn run(&self, candidate: Candidate, purpose: Purpose) -> Fold {
        // Later steps would start from weights that rounding has already driven apart.
        let workload = Workload { steps: Some(1), seed: self.seed.get(), ..Default::default() };
        let job = Job {
            is_plain: candidate.is_plain,
            ..jobs::of_variant(self.scenario, candidate.variant, self.settings, &workload)
        };
        self.engine.measure(self.scenario, &job, candidate.backend, purpose, RunRow::default())
    }

    /// A run that crashes is repeated with a stop after each layer, which shows the layer that it ends in.
    pub fn execute(&self, candidate: Candidate, order: ExchangeOrder) -> Result<(), Failure> {
        let purpose = Purpose { exchange: Some(order), ..Default::default() };
        let Some(failure) = Failure::of(&self.run(candidate, purpose.clone()).finish().run) else {
            return Ok(());
        };
        if failure.status == Status::Crashed
            && self.crashes.borrow().iter().all(|(known, _)| *known != candidate)
        {
            let traced = self.run(candidate, Purpose { is_traced: true, ..purpose });
            let (layer, again) = (traced.ledger.moment().layer, traced.finish().run);
            // Autotune survives the panics of its candidates, and one of those is not the crash.
            let start = String::from_iter(again.error.chars().take(30));
            let layer =
                layer.filter(|_| again.status == Status::Crashed && failure.error.contains(&start));
            self.crashes.borrow_mut().push((candidate, layer));
        }
        Err(failure)
    }

    pub fn has_crashed(&self, candidate: Candidate) -> bool {
        self.crashes.borrow().iter().any(|(known, _)| *known == candidate)
    }

    /// The layer in which the candidate has crashed.
    pub fn crash(&self, candidate: Candidate) -> Option<Origin> {
        let name =
            self.crashes.borrow().iter().find(|(known, _)| *known == candidate)?.1.clone()?;
        // Within a recomputed segment, a layer's name follows the segment's.
        let is_named = |layer: &Layer| {
            name == layer.name
                || name.contains(" to ") && name.ends_with(&format!(".{}", layer.name))
        };
        let known = layers::of_file(self.scenario, self.settings)
            .unwrap_or_default()
            .into_iter()
            .find(is_named);
        Some(Origin {
            layer: known.unwrap_or_else(|| Layer::of_module(&name)),
            sign: Sign::Crash,
            error: None,
        })
    }

    /// Only a run tells the order of a model crate's layers.
    fn modules(&self) -> Vec<Layer> {
        let traced =
            self.run(Candidate::REFERENCE, Purpose { is_traced: true, ..Default::default() });
        let layers = traced.ledger.breakdown().unwrap_or_default().layers;
        layers
            .into_iter()
            .map(|row| Layer { output_shapes: row.output_shapes, ..Layer::of_module(&row.name) })
            .collect()
    }

    /// Finds where a failed check's difference or crash starts.
    pub fn locate(&self, check: Check) -> Followed {
        let (candidate, execute) =
            (check.candidate(), |candidate, order| self.execute(candidate, order));
        if check.passed || check.error.is_some() && !self.has_crashed(candidate) {
            return check.into();
        }
        let differing =
            [&check.worst, &check.worst_in_f64].into_iter().flatten().any(|worst| !worst.holds());
        let origin = self.crash(candidate).or_else(|| {
            let worst = check.worst.as_ref().filter(|_| differing)?;
            let (layers, can_watch) = layers::of_file(self.scenario, self.settings)
                .map_or_else(|| (self.modules(), false), |all| (all, true));
            locate(&execute, candidate, worst, &layers, can_watch).ok()?
        });
        let optimizer = (!differing && check.error.is_none()).then(|| "optimizer".to_owned());
        let first_layer = origin.as_ref().map(|origin| origin.layer.name.clone()).or(optimizer);
        Followed { check, first_layer, origin, is_from_fusion: None }
    }

    /// [`Self::locate`], and whether fusion is the cause.
    pub fn follow_up(&self, check: Check) -> Followed {
        let (candidate, execute) =
            (check.candidate(), |candidate, order| self.execute(candidate, order));
        let is_a_fault = !check.passed && (check.error.is_none() || self.has_crashed(candidate));
        let is_from_fusion =
            candidate.backend.unfused().filter(|_| is_a_fault).and_then(|backend| {
                Some(
                    Verification::start(&execute)
                        .ok()?
                        .check_one(Candidate { backend, ..candidate }, None)
                        .passed,
                )
            });
        Followed { is_from_fusion, ..self.locate(check) }
    }
}
