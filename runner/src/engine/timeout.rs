//! How long a run may take where `--timeout` is not given.

use super::backend::Kind;
use std::time::Duration;

pub const USUAL: Duration = Duration::from_secs(30 * 60);

/// Multiply-adds in a second, on a slow device of each kind. The limit is there to end a run that hangs.
const SLOW_CPU: f64 = 2e10;
const SLOW_GPU: f64 = 2e12;
/// A run goes through its steps up to four times: for memory and for time, in all and by layer.
const MOST_ROUNDS: f64 = 4.0;
const MOST_HOURS: f64 = 24.0 * 365.0;

/// The usual limit, or the whole hours that so much work may take. At the longest sequence that
/// fits a card, a single step can take a quarter of an hour.
pub fn for_work(multiply_adds: f64, kind: Kind) -> Duration {
    let speed = match kind {
        Kind::BurnCpu | Kind::PytorchCpu => SLOW_CPU,
        Kind::BurnGpu { .. } | Kind::PytorchGpu => SLOW_GPU,
    };
    let seconds = MOST_ROUNDS * multiply_adds / speed;
    if seconds <= USUAL.as_secs_f64() {
        return USUAL;
    }
    Duration::from_hours((seconds / 3600.0).ceil().min(MOST_HOURS) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(tokens: u64, kind: Kind) -> Duration {
        let scenario = burn_repro_scenarios::Scenario::load("llama-135m").unwrap();
        let sizes = ["batch=64".to_owned(), format!("tokens={tokens}")];
        let settings = scenario.settings(false, &sizes).unwrap();
        for_work(3.0 * scenario.model.step_work(&settings).unwrap(), kind)
    }

    #[test]
    fn only_a_long_job_gets_more_than_the_usual_time() {
        assert_eq!(limit(128, Kind::PytorchGpu), USUAL);
        // Its attention alone has 30 layers x 64 sequences x 2 x 576 x 32,768^2 multiply-adds in a
        // forward pass, which is an hour in three steps of a card that does 6e12 in a second.
        assert!(limit(32_768, Kind::PytorchGpu) > Duration::from_hours(1));
        assert!(limit(32_768, Kind::PytorchCpu) > limit(32_768, Kind::PytorchGpu));
    }
}
