//! What the runner tells a worker.
//!
//! The runner writes one [`Order`] as a line of JSON to the worker's input and keeps that pipe open.
//! The worker answers with events, and ends as soon as the pipe closes, so that none outlives the runner.

use super::backend::Backend;
use crate::exchange::ExchangeOrder;
use crate::planning::Goal;
use burn_meter::events::Pass;
use burn_repro_model::{Job, Precision};
use burn_repro_plan::Target;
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
    /// The worker stays for further orders on the same device.
    pub awaits_more: bool,
}

impl Order {
    /// That has to be chosen before the device is opened.
    pub fn uses_driver_pool(&self) -> bool {
        self.backend.base() == Backend::Cuda
            && self.work.as_ref().is_some_and(|work| work.job.is_lean())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Work {
    pub scenario_source: String,
    pub job: Job,
    /// For PyTorch: the source of the model's reference.
    pub reference: String,
    /// For PyTorch: [`optimizers`](super::python::optimizers).
    pub optimizers: serde_json::Value,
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
    /// Whether Burn's backward pass takes the layers one at a time, as PyTorch's does.
    pub is_ordered: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Topic {
    /// Answered with a [`crate::planning::Forecast`].
    Forecast,
    /// Answered with a [`crate::cures::Outlook`].
    Cures,
    /// Answered with a [`crate::planning::Plan`].
    Plan(Option<Goal>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub topic: Topic,
    pub scenario_source: String,
    pub job: Job,
    pub target: Target,
}
