//! One Python file that needs only `torch`: the model's PyTorch reference, and a small session for it.

use super::caption;
use crate::engine::python::optimizers;
use burn_repro_codegen::python::joined;
use burn_repro_model::Job;
use burn_repro_scenarios::Scenario;

const MEASURE: &str = include_str!("../../python/script/measure.py");
const SESSION: &str = include_str!("../../python/script/stock_session.py");

pub fn script(scenario: &Scenario, job: &Job) -> String {
    let main = format!(
        "if __name__ == \"__main__\":\n    optimizers = {}\n    main(lambda meter: train(Session(meter, {}, {}, optimizers)))",
        optimizers(),
        serde_json::json!(job.settings),
        job.steps
    );
    let text = joined(&[MEASURE, SESSION, &scenario.model.pytorch_export(job), &main]);
    // Python would take the second line's text for the name of an encoding.
    format!("\n# {}\n{text}", caption(scenario, job))
}
