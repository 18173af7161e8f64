//! One run as it is stored: a row of `runs.csv` and its rows of `phases.csv`.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The version of the results format that this crate writes.
pub(crate) const SCHEMA: u32 = 2;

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
    /// The forward and the backward pass together, where the loop does not part them.
    Passes,
}

impl Phase {
    /// Its place within a step.
    pub(crate) fn order(self) -> u8 {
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

/// A row of `runs.csv`. An unknown value is `None` or empty, never 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RunRow {
    /// The version of the file format.
    pub schema: u32,
    /// Unique, and sorts by start time.
    pub run_id: String,
    /// RFC 3339, in UTC.
    pub started_at: String,
    /// What was trained.
    pub scenario: String,
    /// Which way of training it.
    pub variant: String,
    /// `flex`, `wgpu`, `cuda`, `pytorch` or `pytorch-cuda`.
    pub backend: String,
    /// The card or processor.
    pub device: String,
    /// The floating-point type.
    pub dtype: String,
    /// Every resolved key, as `key=value` separated by spaces.
    pub settings: String,
    /// The seed of weights and inputs.
    pub seed: Option<u64>,
    /// Steps asked for.
    pub steps: Option<u32>,
    /// Steps finished.
    pub steps_done: Option<u32>,
    /// How the run ended.
    pub status: Status,
    /// The first error.
    pub error: String,
    /// Trainable parameters.
    pub params: Option<u64>,
    /// The most bytes that tensors and scratch held at one moment, apart from tuning.
    pub peak_bytes: Option<u64>,
    /// The phase that first reached the peak.
    pub peak_phase: Option<Phase>,
    /// The most bytes that the device's allocator held.
    pub reserved_bytes: Option<u64>,
    /// The most bytes that the OS or the driver charged.
    pub process_bytes: Option<u64>,
    /// How the peak was obtained.
    pub memory_source: String,
    /// The first step, which compiles and tunes.
    pub first_step_ms: Option<f64>,
    /// The median of the steady steps: the later ones that compiled nothing.
    pub step_ms: Option<f64>,
    /// The fastest of the steady steps.
    pub step_ms_min: Option<f64>,
    /// The slowest of the steady steps.
    pub step_ms_max: Option<f64>,
    /// The loss of the last finished step.
    pub loss: Option<f64>,
    /// The framework and its version.
    pub framework_version: String,
    /// The Cargo features of the build, separated by spaces.
    pub features: String,
    /// The version of the program that measured.
    pub tool_version: String,
    /// The commit that it was built from.
    pub git_commit: String,
    /// The operating system.
    pub os: String,
    /// The processor.
    pub cpu: String,
    /// Threads that compute on the host.
    pub threads: Option<u32>,
    /// The GPU driver.
    pub driver: String,
    /// The command that repeats the run.
    pub command: String,
    /// The user's note.
    pub note: String,
    /// The step in which the run failed; 0 is set-up.
    pub failed_step: Option<u32>,
    /// The phase in which the run failed.
    pub failed_phase: Option<Phase>,
    /// The limit that the user set.
    pub memory_limit_bytes: Option<u64>,
    /// The peak that was predicted before the run.
    pub predicted_bytes: Option<u64>,
    /// What was alive at the peak, as JSON.
    pub breakdown: String,
    /// The text of the user's scenario file.
    pub scenario_file: String,
    /// The most bytes in use while kernels were tuned or the card was probed, the model's included.
    pub tuning_bytes: Option<u64>,
    /// The framework's run-time settings, as `key=value` separated by spaces.
    pub runtime_config: String,
    /// What to know before trusting the figures, one to a line.
    pub warnings: String,
    /// For a loop of the user's own: growth, and the source lines that allocate, as JSON.
    pub diagnosis: String,
    /// Shared by the runs of one command.
    pub invocation_id: String,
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

/// A row of `phases.csv`. A phase that comes several times in a step has one row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PhaseRow {
    /// The run that this belongs to.
    pub run_id: String,
    /// From 1; 0 is the set-up before the first step.
    pub step: u32,
    /// The phase.
    pub phase: Phase,
    /// Unknown if the phase did not finish.
    pub time_ms: Option<f64>,
    /// Bytes in use at its end.
    pub live_bytes: Option<u64>,
    /// The most bytes in use within it.
    pub peak_bytes: Option<u64>,
    /// The most bytes that the device's allocator held within it.
    pub reserved_bytes: Option<u64>,
    /// Bytes that the OS or the driver charged at its end.
    pub process_bytes: Option<u64>,
    /// GPU kernel launches.
    pub launches: Option<u64>,
    /// Kernels that were launched for the first time within `time_ms`.
    pub compiles: Option<u64>,
    /// The part of `live_bytes` that is buffers which kernels keep for reuse.
    pub pooled_bytes: Option<u64>,
    /// The processor time of all threads within `time_ms`.
    pub cpu_ms: Option<f64>,
    /// The version of the file format. It comes last, so that a cut-off row shows.
    pub schema: u32,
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
    /// The row of one phase of one step.
    pub fn phase(&self, step: u32, phase: Phase) -> Option<&PhaseRow> {
        self.phases.iter().find(|row| row.step == step && row.phase == phase)
    }
}
