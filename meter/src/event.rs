//! What a measured process reports, one JSON object per line.

use crate::Phase;
use crate::card::{Card, Occupancy};
use crate::failure::Failure;
use crate::trace::{Level, Mark};
use serde::{Deserialize, Serialize};

/// What one execution of a job measures. Where probing costs time, a run takes two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    #[default]
    Both,
    Memory,
    Time,
}

/// Memory figures of the current phase; the fields mean what they do in [`crate::PhaseRow`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    pub live_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub process_bytes: Option<u64>,
    pub process_peak_bytes: Option<u64>,
    pub launches: Option<u64>,
    pub compiles: Option<u64>,
    pub pooled_bytes: Option<u64>,
    pub cpu_ms: Option<f64>,
    /// Since the meter started.
    pub tuning_bytes: Option<u64>,
}

/// Where a run executes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Platform {
    pub backend: String,
    /// Empty for the host's processor.
    pub device: String,
    pub driver: String,
    pub dtype: String,
    pub framework_version: String,
    pub features: String,
    pub memory_source: String,
    pub runtime_config: String,
    pub threads: Option<u32>,
    pub card: Option<Card>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// An interpreter has found its framework.
    Loaded,
    /// Opens a pass.
    Started(Platform),
    /// The resident bytes of an interpreter that has loaded its framework and nothing else.
    Idle {
        process_bytes: u64,
    },
    Params {
        count: u64,
    },
    PhaseStarted {
        step: u32,
        phase: Phase,
    },
    PhaseEnded {
        time_ms: Option<f64>,
        reading: Reading,
    },
    /// The figures so far of a phase that will not end.
    PhaseCut {
        reading: Reading,
    },
    /// The border of a layer or a phase, in a traced run.
    Mark {
        mark: Mark,
        level: Level,
    },
    /// What a GPU's allocator held just before a cleanup, at the start or the end of the teardown.
    CacheReleased(Occupancy),
    /// As text, because JSON has no NaN.
    Loss {
        value: String,
    },
    StepStarted {
        step: u32,
    },
    StepEnded {
        step: u32,
    },

    /// One more entry of `runtime_config`, which was not known at the start.
    Setting {
        text: String,
    },
    Warning {
        text: String,
    },
    /// What a worker that does not train is busy with.
    Stage {
        text: String,
    },
    /// What a worker that does not train was asked for.
    Answer {
        json: serde_json::Value,
    },
    Failed(Failure),
    Finished,
}
