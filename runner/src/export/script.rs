//! One Python file that needs only `torch`. A handwritten PyTorch reference gets a small session to run on.

use super::caption;
use crate::engine::python::optimizers;
use burn_repro_codegen::python::joined;
use burn_repro_model::Job;
use burn_repro_scenarios::Scenario;

const MEASURE: &str = include_str!("../../python/script/measure.py");
const RECOMPUTING: &str = include_str!("../../python/recomputing.py");
const SESSION: &str = include_str!("../../python/script/stock_session.py");

pub fn script(scenario: &Scenario, job: &Job) -> String {
    let main = |body: &str| format!("if __name__ == \"__main__\":\n    {body}");
    let text = match scenario.model.pytorch_export(job) {
        Some(net) => joined(&[
            MEASURE,
            if net.contains("recomputed(self") { RECOMPUTING } else { "" },
            &net,
            &main("main(train)"),
        ]),
        None => {
            let (sizes, steps) = (serde_json::json!(job.settings), job.steps);
            let call =
                format!("main(lambda meter: train(Session(meter, {sizes}, {steps}, optimizers)))");
            let body = format!("optimizers = {}\n    {call}", optimizers());
            joined(&[MEASURE, SESSION, &scenario.model.pytorch_reference(job), &main(&body)])
        }
    };
    // Python would take the second line's text for the name of an encoding.
    format!("\n# {}\n{text}", caption(scenario, job))
}
