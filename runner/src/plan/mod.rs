//! Predicts a job's memory without allocating a tensor.
//!
//! The model's own training loop runs on a capture device. Its ops are then played on memory that is
//! only counted, by rules for what the backend's kernels keep and borrow.

pub mod budget;
mod capture;
mod memory;
mod replay;
mod rules;

pub use capture::Recording;

use crate::backend::Backend;
use burn_meter::internal::{Breakdown, Kind};
use burn_repro_model::Job;
use burn_repro_scenarios::Scenario;

/// Steps that are played. From the second on, a loop repeats itself or grows evenly.
const PLAYED_STEPS: u32 = 3;
/// The least that wgpu guarantees, and a quarter of a 16 GiB card.
const WGPU_BUFFER: u64 = 128 << 20;
const CUDA_BUFFER: u64 = 4 << 30;

/// A build with no GPU backend predicts for Burn's default.
const IS_FUSED: bool = cfg!(any(feature = "fusion", not(any(feature = "cuda", feature = "wgpu"))));

/// The job, cut to the steps that differ from each other.
pub fn played(scenario: &Scenario, job: &Job) -> Job {
    let distinct = PLAYED_STEPS.max(scenario.model.distinct_steps(&job.settings));
    Job { steps: job.steps.min(distinct), ..job.clone() }
}

pub fn predict(scenario: &Scenario, job: &Job, backend: Backend) -> Result<Breakdown, String> {
    let model = &scenario.model;
    let (rules, gpu_buffer): (&dyn rules::Rules, _) = match backend {
        Backend::Flex => (&rules::Flex::new(rayon::current_num_threads()), None),
        Backend::Wgpu => (&rules::Gpu::wgpu(IS_FUSED), Some(WGPU_BUFFER)),
        Backend::Cuda => (&rules::Gpu::cuda(IS_FUSED), Some(CUDA_BUFFER)),
        _ => return Err(format!("there are no rules for {backend}; use flex, wgpu or cuda")),
    };
    let played = played(scenario, job);
    let (steps, recording) = (played.steps, Recording::of(scenario, &played, gpu_buffer));
    let ledger = replay::replay(
        &recording.map_err(|cause| format!("the model cannot be captured: {cause}"))?,
        rules,
    );
    let mut breakdown = ledger.breakdown().ok_or("the model allocates nothing")?;
    if model.fixed_steps(&job.variant, &job.settings).is_none() && steps < job.steps {
        let at_end = |step: u32| {
            ledger
                .spans
                .iter()
                .rfind(|span| span.at.step == step)
                .map_or(0, |span| span.held[Kind::EarlierGraphs])
        };
        let growth = at_end(steps)
            .saturating_sub(at_end(steps - 1))
            .saturating_mul(u64::from(job.steps - steps));
        if growth > 0 {
            breakdown.by_kind[Kind::EarlierGraphs] =
                breakdown.by_kind[Kind::EarlierGraphs].saturating_add(growth);
            breakdown.at.step += job.steps - steps;
        }
    }
    breakdown.timeline.clear();
    Ok(breakdown)
}

pub fn peak(scenario: &Scenario, job: &Job, backend: Backend) -> Option<u64> {
    // Even a panic in the prediction must not keep the run from being measured.
    let predicted = capture::quietly(|| predict(scenario, job, backend)).ok()?;
    predicted.ok().map(|breakdown| breakdown.by_kind.total())
}

/// Has `lean` keep Burn's own ops where the library's would not lower the peak.
pub fn choose_form(scenario: &Scenario, job: &Job, backend: Backend) -> Job {
    let plain = Job { is_plain: true, ..job.clone() };
    let is_better = || {
        let [own, plain] = [job, &plain].map(|job| peak(scenario, job, backend));
        // At about the same peak, a prediction's error could hide that the library's is the higher.
        own.zip(plain).is_some_and(|(own, plain)| own + own / 50 + (64 << 10) > plain)
    };
    if job.is_lean() && scenario.model.has_plain_form() && is_better() {
        plain
    } else {
        job.clone()
    }
}
