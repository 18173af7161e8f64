//! Each run has a process of its own: GPU pools never shrink, and running out of memory must not
//! take the runner along.
//!
//! The parent writes one [`Order`] as a line of JSON to the worker's input and keeps that pipe open.
//! The worker answers with events, and ends as soon as the pipe closes, so that none outlives the runner.

pub mod burn;
#[cfg(feature = "cuda")]
mod cuda;
pub mod python;
mod question;
mod report;
mod supervise;
mod watchdog;

pub use question::{Question, Topic};
pub use supervise::{Supervisor, catch_interruptions, is_interrupted, reason_to_stop};

use crate::backend::Backend;
use crate::exchange::ExchangeOrder;
use burn_meter::events::Pass;
use burn_repro_model::{Job, Precision};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub backend: Backend,
    pub device: Option<usize>,
    pub precision: Precision,
    /// The user's limit, on whatever memory the backend's tensors are in.
    pub memory_limit: Option<u64>,
    pub host_available: Option<u64>,
    /// With neither this nor a question, the worker only checks that the backend works.
    pub work: Option<Work>,
    pub question: Option<Question>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Work {
    pub scenario_source: String,
    pub job: Job,
    pub for_twin: serde_json::Value,
    /// The job is trained once for each, in one process, so that all run the same tuned kernels.
    pub rounds: Vec<Round>,
    pub exchange: Option<ExchangeOrder>,
    /// On a GPU: compiles the kernels and counts the memory, but runs none and takes none.
    pub skips_kernels: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Round {
    pub pass: Pass,
    pub is_traced: bool,
}
