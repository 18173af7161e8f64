//! One run as it is stored: a row of `runs.csv` and its rows of `phases.csv`.

use crate::columns::{Cell, Kind, row};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The version of the results format that this crate writes. A new column raises it, and is marked with `since`.
pub const SCHEMA: u32 = 3;

/// A part of a training step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Phase {
    /// Building the model and its inputs.
    #[default]
    Setup,
    /// The forward pass and the loss.
    Forward,
    /// The backward pass.
    Backward,
    /// The update of the weights.
    Optimizer,
    /// Dropping what the run built.
    Teardown,
    /// The forward and the backward pass together, where the loop does not separate them.
    Passes,
}

impl Phase {
    /// Its place within a step.
    #[doc(hidden)]
    pub fn order(self) -> u8 {
        (if self == Self::Passes { Self::Forward } else { self }) as u8
    }
}

/// How a run ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// Every step finished.
    #[default]
    Ok,
    /// It ran out of memory.
    Oom,
    /// It ran out of time.
    Timeout,
    /// It panicked or was killed.
    Crashed,
    /// The user stopped it.
    Interrupted,
    /// It was never started, because it could not have finished.
    Skipped,
}

impl Cell for Phase {
    const KIND: Kind = Kind::Word;
}

impl Cell for Status {
    const KIND: Kind = Kind::Word;
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

row! {
    /// A row of `runs.csv`. An unknown value is `None` or empty, never 0.
    RunRow in "runs.csv" {
        /// The version of the file format.
        schema: u32 => read_as(Kind::Schema(SCHEMA)),
        /// Unique, and sorts by start time.
        run_id: String => read_as(Kind::Id).required(),
        /// RFC 3339, in UTC.
        started_at: String,
        /// What was trained.
        scenario: String => required(),
        /// Which way of training it.
        variant: String => required(),
        /// Such as `flex`, `cuda`, `wgpu:unfused` or `pytorch`.
        backend: String => required(),
        /// The card or processor.
        device: String,
        /// The floating-point type.
        dtype: String,
        /// Every resolved key, as `key=value` separated by spaces.
        settings: String,
        /// The seed of weights and inputs.
        seed: Option<u64>,
        /// Steps asked for.
        steps: Option<u32>,
        /// Steps finished.
        steps_done: Option<u32>,
        /// How the run ended.
        status: Status => required(),
        /// The first error.
        error: String => read_as(Kind::FreeText),
        /// Trainable parameters.
        params: Option<u64>,
        /// The most bytes that tensors and workspace held at one moment, apart from tuning.
        peak_bytes: Option<u64>,
        /// The phase that first reached the peak.
        peak_phase: Option<Phase>,
        /// The most bytes that the device's allocator held.
        reserved_bytes: Option<u64>,
        /// The most bytes that the OS or the driver charged.
        process_bytes: Option<u64>,
        /// How the peak was obtained.
        memory_source: String,
        /// The first step, which compiles and tunes.
        first_step_ms: Option<f64> => read_as(Kind::Duration),
        /// The median of the steady steps: the later ones that compiled nothing.
        step_ms: Option<f64> => read_as(Kind::Duration),
        /// The fastest of the steady steps.
        step_ms_min: Option<f64> => read_as(Kind::Duration),
        /// The slowest of the steady steps.
        step_ms_max: Option<f64> => read_as(Kind::Duration),
        /// The loss of the last finished step.
        loss: Option<f64>,
        /// The framework and its version.
        framework_version: String,
        /// The Cargo features of the build, separated by spaces.
        features: String,
        /// The version of the program that measured.
        tool_version: String,
        /// The commit that it was built from.
        git_commit: String,
        /// The operating system.
        os: String,
        /// The processor.
        cpu: String,
        /// Threads that compute on the host.
        threads: Option<u32>,
        /// The GPU driver.
        driver: String,
        /// The command that repeats the run.
        command: String,
        /// The user's note.
        note: String => read_as(Kind::FreeText),
        /// The step in which the run failed; 0 is set-up.
        failed_step: Option<u32>,
        /// The phase in which the run failed.
        failed_phase: Option<Phase>,
        /// The limit that the user set.
        memory_limit_bytes: Option<u64>,
        /// The peak that was predicted before the run.
        predicted_bytes: Option<u64>,
        /// What was alive at the peak, as JSON.
        breakdown: String,
        /// The text of the user's scenario file.
        scenario_file: String => read_as(Kind::FreeText),
        /// The most bytes in use while kernels were tuned or the card was probed, the model's included.
        tuning_bytes: Option<u64> => since(2),
        /// The framework's run-time settings, as `key=value` separated by spaces.
        runtime_config: String => since(2),
        /// What to know before trusting the figures, one to a line.
        warnings: String => since(2),
        /// For a loop of the user's own: growth, and the source lines that allocate, as JSON.
        diagnosis: String => since(2),
        /// For a run that was measured by layer: each layer's figures, as JSON.
        layers: String => since(3),
        /// Shared by the runs of one command. It comes last, so that a cut-off row shows.
        invocation_id: String => read_as(Kind::Id),
    }
}

impl RunRow {
    /// How the warning about a busy machine begins.
    #[doc(hidden)]
    pub const BUSY: &str = "the machine was busy";

    #[doc(hidden)]
    pub fn was_busy(&self) -> bool {
        self.warnings.lines().any(|line| line.starts_with(Self::BUSY))
    }

    #[doc(hidden)]
    pub fn warn(&mut self, text: &str) {
        if !self.warnings.lines().any(|line| line == text) {
            self.warnings += if self.warnings.is_empty() { "" } else { "\n" };
            self.warnings += text;
        }
    }
}

row! {
    /// A row of `phases.csv`. A phase that comes several times in a step has one row.
    PhaseRow in "phases.csv" {
        /// The run that this belongs to.
        run_id: String => read_as(Kind::Id).required(),
        /// From 1; 0 is the set-up before the first step.
        step: u32 => required(),
        /// The phase.
        phase: Phase => required(),
        /// Unknown if the phase did not finish.
        time_ms: Option<f64> => read_as(Kind::Duration),
        /// Bytes in use at its end.
        live_bytes: Option<u64>,
        /// The most bytes in use within it.
        peak_bytes: Option<u64>,
        /// The most bytes that the device's allocator held within it.
        reserved_bytes: Option<u64>,
        /// Bytes that the OS or the driver charged at its end.
        process_bytes: Option<u64>,
        /// GPU kernel launches.
        launches: Option<u64>,
        /// Kernels that were launched for the first time within `time_ms`.
        compiles: Option<u64> => since(2),
        /// The part of `live_bytes` that is buffers which kernels keep for reuse.
        pooled_bytes: Option<u64> => since(2),
        /// The processor time of all threads within `time_ms`.
        cpu_ms: Option<f64> => read_as(Kind::Duration).since(2),
        /// The version of the file format. It comes last, so that a cut-off row shows.
        schema: u32 => read_as(Kind::Schema(SCHEMA)),
    }
}

/// Everything that is known about one run.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Record {
    /// The summary.
    pub run: RunRow,
    /// The phases, in the order in which they began.
    pub phases: Vec<PhaseRow>,
}

impl Record {
    #[doc(hidden)]
    pub fn new(run: RunRow, phases: Vec<PhaseRow>) -> Self {
        Self { run, phases }
    }

    /// The row of one phase of one step.
    pub fn phase(&self, step: u32, phase: Phase) -> Option<&PhaseRow> {
        self.phases.iter().find(|row| row.step == step && row.phase == phase)
    }
}
