//! What a measured process reports, one JSON object per line.

use crate::trace::{Level, Mark};
use crate::{Phase, Status};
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
    pub threads: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub status: Status,
    pub error: String,
}

impl Failure {
    pub fn new(status: Status, error: impl Into<String>) -> Self {
        Self { status, error: error.into() }
    }

    /// Burn passes a device's errors on as text, so the text tells a lack of memory from the rest.
    pub fn from_device(message: &str) -> Self {
        const OUT_OF_MEMORY: [&str; 8] = [
            "buffer_binding_size",
            "maximum buffer size",
            "out of memory",
            "outofmemory",
            "out_of_memory",
            "can't allocate buffer",
            "buffertoobig",
            "capacity overflow",
        ];
        let lowercase = message.to_lowercase();
        let is_oom = OUT_OF_MEMORY.iter().any(|phrase| lowercase.contains(phrase));
        let is_trace = |line: &&str| line.contains("backtrace") || line.starts_with("0: ");
        let lines = message.lines().map(str::trim).take_while(|line| !is_trace(line));
        let summary = lines.filter(|line| !line.is_empty()).take(12).collect::<Vec<_>>().join(" ");
        Self::new(if is_oom { Status::Oom } else { Status::Crashed }, summary)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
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
    /// As text, because JSON has no NaN.
    Loss {
        value: String,
    },
    StepEnded {
        step: u32,
    },
    Failed(Failure),
    Finished,
}
