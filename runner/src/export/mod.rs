//! A scenario as a program that needs nothing of this tool.

mod project;
mod script;

pub use project::{OWN_BURN, Project};
pub use script::script;

use burn_repro_model::Job;
use burn_repro_scenarios::Scenario;

/// What is exported, as the text of a comment.
fn caption(scenario: &Scenario, job: &Job) -> String {
    let title = if scenario.title.is_empty() { &scenario.name } else { &scenario.title };
    let title = burn_meter::rows::scrub(title);
    let is_visible = |c: char| "'\"\\".contains(c) || c.escape_debug().len() == 1;
    let title: String =
        title.chars().take(200).map(|c| if is_visible(c) { c } else { ' ' }).collect();
    format!("{} ({})", title.trim(), job.settings).trim_start().to_owned()
}
