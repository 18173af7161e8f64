//! Predicts a job's memory without allocating a tensor.
//!
//! The model's own training loop runs on a capture device. Its ops are then played on memory that is
//! only counted, by rules for what the backend's kernels save and use as workspace.

mod bookkeeping;
pub mod budget;
mod capture;
pub mod card;
mod lifetimes;
mod memory;
mod replay;
mod rules;
pub mod work;

use burn_meter::ledger::{Breakdown, Card, Kind};
use burn_repro_model::{Job, Model};
use capture::Recording;
use card::trace::{Event, Trace};
use replay::Replayed;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::sync::Arc;

/// Steps that are played. From the second on, a loop repeats itself or grows evenly.
const PLAYED_STEPS: u32 = 3;

/// The backend to predict for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Target {
    Flex,
    Gpu(Gpu),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub card: Card,
    pub is_fused: bool,
    pub is_tuned: bool,
}

impl Target {
    pub fn gpu(self) -> Option<Gpu> {
        if let Self::Gpu(gpu) = self { Some(gpu) } else { None }
    }

    /// On a GPU, the same with a card of this size.
    pub fn with_card_size(self, bytes: u64) -> Self {
        self.gpu().map_or(self, |gpu| Self::Gpu(Gpu { card: gpu.card.with_size(bytes), ..gpu }))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the model cannot be captured: {0}")]
    NotCaptured(String),
    #[error("the model allocates nothing")]
    NoMemory,
    /// A setting that a search tries is not one that the scenario takes.
    #[error(transparent)]
    Settings(Box<dyn std::error::Error + Send + Sync>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prediction {
    /// In the form that was predicted.
    pub job: Job,
    pub breakdown: Breakdown,
    /// Only their results are counted.
    pub ops_without_rule: BTreeSet<String>,
    /// Whether it needs an op that the backend does not have.
    pub lacks_an_op: bool,
    /// How many ops were replayed, which is what a prediction's time goes by.
    #[serde(skip)]
    op_count: usize,
    #[serde(skip)]
    trace: Arc<Trace>,
}

impl Prediction {
    pub fn peak(&self) -> u64 {
        self.breakdown.by_kind.total()
    }

    /// What to know before trusting it.
    pub fn warnings(&self) -> Vec<String> {
        let names = Vec::from_iter(self.ops_without_rule.iter().map(String::as_str)).join(", ");
        let unknown = (!names.is_empty()).then(|| format!("there is no rule for {names}, so the predicted peak counts the results and no workspace"));
        let plain = self.job.is_plain.then(|| {
            "lean keeps Burn's own layers here, since the library's would not lower the peak"
                .to_owned()
        });
        let lacking = self.lacks_an_op.then(|| {
            "this will crash whatever the memory: on a GPU, Burn has a backward pass only for \
             upsampling by the nearest value. `lean` has one of its own"
                .to_owned()
        });
        plain.into_iter().chain(unknown).chain(lacking).collect()
    }
}

/// Predicts the job as it is to be run: `lean` keeps Burn's own ops where the library's would not
/// lower the peak.
pub fn predict_best(model: &dyn Model, job: &Job, target: Target) -> Result<Prediction, Error> {
    or_plain(model, predict(model, job, target)?, target)
}

fn or_plain(model: &dyn Model, own: Prediction, target: Target) -> Result<Prediction, Error> {
    let job = &own.job;
    if !job.is_lean() || !model.can_use_stock_ops() {
        return Ok(own);
    }
    let plain = predict(model, &Job { is_plain: true, ..job.clone() }, target)?;
    // The tuned kernels are the faster, and state their needs. Elsewhere, a prediction's error could
    // hide that the library's peak is the higher.
    let is_better = match target == Target::Flex {
        true => own.peak() <= plain.peak().saturating_add(256 << 10),
        false => own.peak().saturating_add(own.peak() / 50 + (64 << 10)) <= plain.peak(),
    };
    Ok(if is_better { own } else { plain })
}

pub fn predict(model: &dyn Model, job: &Job, target: Target) -> Result<Prediction, Error> {
    let rules: &dyn rules::Rules = match target {
        Target::Flex => &rules::Flex::new(rayon::current_num_threads()),
        Target::Gpu(gpu) if gpu.card.is_cuda() => &rules::Gpu::cuda(gpu.is_fused),
        Target::Gpu(gpu) => &rules::Gpu::wgpu(gpu.is_fused),
    };
    let gpu_buffer = target.gpu().map(|gpu| gpu.card.buffer_limit());
    let steps = job.steps.min(PLAYED_STEPS.max(model.distinct_steps(&job.settings)));
    let recording = Recording::of(model, &Job { steps, ..job.clone() }, gpu_buffer)?;
    let Replayed { ledger, ops_without_rule, mut trace } =
        replay::replay(&recording, rules, gpu_buffer.is_some());
    let lacks_an_op = recording.ops.iter().any(|op| rules.lacks(op));
    let op_count = recording.item_count();
    drop(recording);
    let mut breakdown = ledger.breakdown().ok_or(Error::NoMemory)?;
    if model.fixed_steps(&job.variant, &job.settings).is_none() && steps < job.steps {
        let at_end = |step: u32| {
            let last = ledger.spans.iter().rfind(|span| span.at.step == step);
            last.map_or(0, |span| span.held[Kind::EarlierGraphs])
        };
        let growth = at_end(steps)
            .saturating_sub(at_end(steps - 1))
            .saturating_mul(u64::from(job.steps - steps));
        if growth > 0 {
            breakdown.by_kind.adjust(growth.into(), &[Kind::EarlierGraphs]);
            breakdown.at.step += job.steps - steps;
            // What piles up has unknown sizes, and small buffers are counted as they are.
            let unit = 64 << 10;
            trace
                .events
                .push(Event::Kept { buffers: vec![unit], times: growth as f64 / unit as f64 });
        }
    }
    breakdown.timeline.clear();
    if model.defeats_autotune(job).is_some() {
        trace.events.retain(|event| !matches!(event, Event::Candidate { .. }));
    }
    Ok(Prediction {
        job: job.clone(),
        breakdown,
        ops_without_rule,
        lacks_an_op,
        op_count,
        trace: Arc::new(trace),
    })
}
