//! What the measurements say about a reported problem.

use crate::Settings;
use burn_meter::{Phase, Record, Status};

/// The runs of one scenario, at one size, on one backend.
pub struct Evidence<'a> {
    pub runs: &'a [Record],
    pub settings: &'a Settings,
    /// Other runs of the same model on the same backend and device, oldest first.
    pub history: &'a [Record],
}

impl Evidence<'_> {
    /// A variant's run, however it ended.
    pub fn run(&self, variant: &str) -> Option<&Record> {
        self.runs.iter().find(|record| record.run.variant == variant)
    }

    pub fn finished(&self, variant: &str) -> Option<&Record> {
        self.run(variant).filter(|record| record.run.status == Status::Ok)
    }

    /// Bytes that the first forward pass left behind for the backward pass.
    pub fn kept_for_backward(record: &Record) -> Option<u64> {
        let tensors = |step, phase| {
            let pooled = record.phase(step, phase)?.pooled_bytes.unwrap_or(0);
            Some(Self::live(record, step, phase)?.saturating_sub(pooled))
        };
        Some(tensors(1, Phase::Forward)?.saturating_sub(tensors(0, Phase::Setup)?))
    }

    /// Live bytes at the end of a phase that finished.
    pub fn live(record: &Record, step: u32, phase: Phase) -> Option<u64> {
        let failed_here =
            (record.run.failed_step, record.run.failed_phase) == (Some(step), Some(phase));
        record.phase(step, phase).filter(|_| !failed_here)?.live_bytes
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    Reproduces,
    DoesNotReproduce,
    /// The runs that would tell are missing, or did not get far enough.
    #[default]
    Undecided,
}

impl From<bool> for Outcome {
    fn from(reproduces: bool) -> Self {
        if reproduces { Self::Reproduces } else { Self::DoesNotReproduce }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(header: &[&str]) -> Self {
        Self { header: header.iter().map(|name| (*name).to_owned()).collect(), rows: Vec::new() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    pub outcome: Outcome,
    pub table: Option<Table>,
    /// What happened here, in whole sentences.
    pub findings: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Remedy {
    /// Each names the layers that it is about.
    pub changes: Vec<String>,
    /// The layers that run again, once for each time, by their names in `stock`. A name stands for those inside it too.
    pub recomputed: Vec<String>,
    /// What those add to a step's work, as a share of it, where that has been counted.
    pub extra_work: Option<f64>,
}

impl Remedy {
    pub const IN_PLACE: &str = "update the weights in place with `burn_lean::Optimizer`";

    pub fn of(changes: &[&str]) -> Self {
        Self {
            changes: changes.iter().map(|change| (*change).to_owned()).collect(),
            ..Self::default()
        }
    }

    pub fn with_checkpoints(mut self, layers: Vec<String>) -> Self {
        if !layers.is_empty() {
            self.changes.insert(
                0,
                format!("recompute {} with `burn_lean::checkpoint`", crate::text::some_of(&layers)),
            );
        }
        Self { recomputed: layers, ..self }
    }
}
