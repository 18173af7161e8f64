//! Predicts a job's memory without allocating a tensor.
//!
//! The model's own training loop runs on a capture device. Its ops are then played on memory that is
//! only counted, by rules for what the backend's kernels keep and borrow.

pub mod budget;
mod capture;
mod memory;
mod replay;
mod rules;
pub mod work;

use burn_meter::ledger::{Breakdown, Kind};
use burn_repro_model::{Job, Model};
use capture::Recording;

/// Steps that are played. From the second on, a loop repeats itself or grows evenly.
const PLAYED_STEPS: u32 = 3;
/// The least that wgpu guarantees, and a quarter of a 16 GiB card.
const WGPU_BUFFER: u64 = 128 << 20;
const CUDA_BUFFER: u64 = 4 << 30;

/// The backend to predict for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Flex,
    Wgpu { is_fused: bool },
    Cuda { is_fused: bool },
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the model cannot be captured: {0}")]
    NotCaptured(String),
    #[error("the model allocates nothing")]
    NoMemory,
}

/// The job, cut to the steps that differ from each other.
pub fn played(model: &dyn Model, job: &Job) -> Job {
    let distinct = PLAYED_STEPS.max(model.distinct_steps(&job.settings));
    Job { steps: job.steps.min(distinct), ..job.clone() }
}

pub fn predict(model: &dyn Model, job: &Job, target: Target) -> Result<Breakdown, Error> {
    let (rules, gpu_buffer): (&dyn rules::Rules, _) = match target {
        Target::Flex => (&rules::Flex::new(rayon::current_num_threads()), None),
        Target::Wgpu { is_fused } => (&rules::Gpu::wgpu(is_fused), Some(WGPU_BUFFER)),
        Target::Cuda { is_fused } => (&rules::Gpu::cuda(is_fused), Some(CUDA_BUFFER)),
    };
    let played = played(model, job);
    let recording = Recording::of(model, &played, gpu_buffer).map_err(Error::NotCaptured)?;
    let (steps, ledger) = (played.steps, replay::replay(&recording, rules));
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
        }
    }
    breakdown.timeline.clear();
    Ok(breakdown)
}

pub fn peak(model: &dyn Model, job: &Job, target: Target) -> Option<u64> {
    // Even a panic in the prediction must not keep the run from being measured.
    let predicted = capture::quietly(|| predict(model, job, target)).ok()?;
    predicted.ok().map(|breakdown| breakdown.by_kind.total())
}

/// Has `lean` keep Burn's own ops where the library's would not lower the peak.
pub fn choose_form(model: &dyn Model, job: &Job, target: Target) -> Job {
    let plain = Job { is_plain: true, ..job.clone() };
    let is_better = || {
        let [own, plain] = [job, &plain].map(|job| peak(model, job, target));
        // At about the same peak, a prediction's error could hide that the library's is the higher.
        own.zip(plain).is_some_and(|(own, plain)| own + own / 50 + (64 << 10) > plain)
    };
    if job.is_lean() && model.has_plain_form() && is_better() { plain } else { job.clone() }
}
