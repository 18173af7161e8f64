//! A finding's folder: its scenario file, a program that needs only Burn, and the text of an issue.

use super::fault::Fault;
use super::state::Finding;
use crate::condition::Condition;
use crate::engine::Backend;
use crate::export::Project;
use crate::shrink::parsed;
use crate::stamp::{Stamp, refusal};
use crate::views::document::Document;
use crate::{jobs, shell};
use anyhow::Result;
use burn_meter::events::Platform;
use burn_meter::rows::blank_run;
use burn_repro_results::atomic_file;
use std::path::Path;

const SCENARIO: &str = "scenario.toml";
/// GitHub takes 65,536 characters.
const ISSUE_LENGTH: usize = 60_000;

/// The command of this tool that shows the fault.
fn command(fault: &Fault) -> String {
    let list = |names: Vec<&str>| {
        if names.first() == names.last() { names[0].to_owned() } else { names.join(",") }
    };
    let backends = list(fault.subjects.iter().map(|subject| subject.backend.name()).collect());
    let variants = list(fault.subjects.iter().map(|subject| subject.variant).collect());
    let name = match fault.condition {
        Condition::Mismatch => "verify",
        Condition::Crashed | Condition::Oom => "run",
        Condition::PeakRatio(_) | Condition::TimeRatio(_) => "compare",
    };
    shell::line(["burn-repro", name, SCENARIO, "--backend", &backends, "--variant", &variants])
}

fn issue(fault: &Fault, project: &Project) -> Document {
    let (subject, mut document) = (fault.subjects[0], Document::default());
    document.heading("Describe the bug");
    document.paragraph([vec![fault.summary()], fault.details.clone()].concat().join(" "));
    if !fault.error.is_empty() {
        document.code("text", &fault.error);
    }
    document.heading("To Reproduce");
    let is_burns_own = subject.variant == "stock" && !subject.backend.is_pytorch();
    document.paragraph(match (is_burns_own, subject.backend) {
        (true, _) => "This program needs only Burn.",
        (false, Backend::Flex | Backend::Pytorch | Backend::PytorchCuda) => {
            "This program needs only Burn. If it fails too, the fault is that of Burn's CPU backend."
        }
        (false, _) => "This program needs only Burn. If it passes, the fault is in burn-lean and not in Burn.",
    });
    document.files(
        "The program".into(),
        project.files.iter().filter(|(name, _)| *name != "rustfmt.toml").cloned().collect(),
    );
    let features = subject.backend.features().join(",");
    document.code(
        "sh",
        format!(
            "cargo run --release{}{features}",
            if features.is_empty() { "" } else { " --features " }
        ),
    );
    document.paragraph(format!("With burn-repro, save this as {SCENARIO}:"));
    document.code("toml", &fault.text);
    document.code("sh", command(fault));
    document.heading("Expected behavior");
    document.paragraph(match fault.condition {
        Condition::Mismatch => "The output and the gradients agree within rounding.",
        Condition::Crashed | Condition::Oom => "The step finishes.",
        Condition::PeakRatio(_) | Condition::TimeRatio(_) => {
            "The two are within a small factor of each other."
        }
    });
    document.heading("Additional context");
    let (host, build) = (blank_run(), Platform::of(&burn::tensor::Device::flex()));
    document.paragraph(format!(
        "{} on {}, {}. It was found by burn-repro {}.",
        build.framework_version, host.os, host.cpu, host.tool_version
    ));
    fault
        .known()
        .iter()
        .for_each(|known| document.paragraph(format!("It is known already, as {}.", known.name)));
    document
}

/// `number` counts the hunt's findings from 1.
pub fn write(output: &Path, number: usize, fault: &Fault) -> Result<Finding> {
    let (name, (scenario, settings)) =
        (format!("{number:02}-{}", fault.cause()), parsed(&fault.text)?);
    let folder = output.join(&name);
    let project = Project::new(
        &scenario,
        &jobs::of_variant(&scenario, "stock", &settings, &Default::default()),
    )?;
    project.write(&folder.join("program")).map_err(|error| refusal(output, error))?;
    Stamp("Shrunk").write(&folder.join(SCENARIO), &fault.text)?;
    atomic_file::write(
        &folder.join("issue.md"),
        issue(fault, &project).to_markdown(ISSUE_LENGTH) + "\n",
    )
    .map_err(|error| refusal(output, error))?;
    Ok(Finding {
        folder: name,
        kind: fault.kind().to_owned(),
        backend: fault.subjects[0].backend,
        variant: fault.subjects[0].variant.to_owned(),
        op: fault.op().to_owned(),
        summary: fault.summary(),
        known: fault.known().map(|known| known.name.to_owned()),
        seeds: Vec::new(),
        causes: Default::default(),
    })
}
