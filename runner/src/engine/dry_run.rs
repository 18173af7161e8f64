//! Asks a GPU backend itself for a job's peak. CubeCL compiles the kernels and keeps its books, but
//! runs nothing and takes no memory, so padding and fusion are exactly those of a real run.

use super::backend::Backend;
use super::measure::Purpose;
use super::predictor::{PredictionError, Predictor};
use burn_meter::{RunRow, Status};
use burn_repro_model::Job;
use std::time::Duration;

pub const TIMEOUT: Duration = Duration::from_secs(300);
/// What later steps add is left to the rules.
const STEPS: u32 = 3;

/// Autotune would run its candidates for real, and need the memory for them.
pub fn is_possible(backend: Backend) -> bool {
    backend.is_cubecl() && backend.check_built(None).is_ok() && !cfg!(feature = "autotune")
}

/// How many bytes the backend needs beyond what the rules say, or why it could not be asked.
pub fn peak_difference(
    predictor: &Predictor,
    job: &Job,
    backend: Backend,
) -> Result<i64, PredictionError> {
    let scenario = predictor.scenario;
    let job = Job {
        steps: scenario
            .model
            .fixed_steps(&job.variant, &job.settings)
            .unwrap_or(job.steps.min(STEPS)),
        ..job.clone()
    };
    let purpose = Purpose { skips_kernels: true, ..Default::default() };
    let run =
        predictor.engine.measure(scenario, &job, backend, purpose, RunRow::default()).finish().run;
    let peak = run
        .peak_bytes
        .filter(|_| run.status == Status::Ok)
        .ok_or(PredictionError::Failed(run.error))?;
    Ok(peak.wrapping_sub(predictor.forecast(&job)?.prediction.peak()) as i64)
}
