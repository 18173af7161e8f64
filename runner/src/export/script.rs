//! One Python file that needs only `torch`.

use super::{caption, imports};
use burn_repro_model::Job;
use burn_repro_scenarios::Scenario;

const MEASURE: &str = include_str!("../../python/script/measure.py");
const SESSION: &str = include_str!("../../python/script/stock_session.py");
const IMPORTS: &str = "from collections.abc import Callable
from functools import partial
import torch
import torch.nn.functional as F
from torch import Tensor, nn";

pub fn script(scenario: &Scenario, job: &Job) -> String {
    let main = |call: &str| format!("if __name__ == \"__main__\":\n    main({call})");
    let text = match scenario.model.script(job) {
        Some(net) => imports::of_python(&[IMPORTS, MEASURE, &net, &main("train")]),
        None => {
            let sizes = serde_json::json!(job.settings);
            let call = format!("lambda meter: train(Session(meter, {sizes}, steps={}))", job.steps);
            imports::of_python(&[MEASURE, SESSION, scenario.model.twin(), &main(&call)])
        }
    };
    // Python would take the second line's text for the name of an encoding.
    format!("\n# {}\n{text}", caption(scenario, job))
}
