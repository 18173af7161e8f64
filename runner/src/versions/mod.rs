//! Builds the exported program against other versions of Burn, and runs it.

mod build;

use crate::cli::CompareArgs;
use crate::engine::process::{self, is_interrupted};
use crate::engine::{Backend, Choice, Kind};
use crate::export::Project;
use crate::invocation::Invocation;
use crate::{Exit, jobs};
use anyhow::{Result, bail};
use build::Built;
use burn_meter::events::Failure;
use burn_meter::{RunRow, Status};
use burn_repro_scenarios::Scenario;
use std::process::Command;
use std::time::Duration;

/// Stores a row for each run, and one for each version that cannot be built.
pub fn measure(args: &CompareArgs, scenario: &Scenario, invocation: &mut Invocation) -> Result<()> {
    let job = jobs::stock(scenario, &args.workload)?;
    if let Some(backend) = args
        .backends
        .iter()
        .filter_map(|choice| choice.named())
        .find(|backend| backend.is_pytorch())
    {
        bail!("--burn builds for flex, wgpu or cuda, and not for {backend}");
    }
    let (project, folder) = (Project::new(scenario, &job)?, tempfile::tempdir()?);
    let (mut ready, mut seen) = (Vec::new(), Vec::new());
    for &choice in if args.backends.is_empty() { &[Choice::Auto] } else { &args.backends[..] } {
        // A backend that is named need not be part of this build.
        let backend = choice
            .named()
            .map_or_else(|| invocation.engine.resolve(choice, Default::default()), Ok)?;
        for version in &args.burn {
            if is_interrupted() || seen.contains(&(backend, version)) {
                continue;
            }
            seen.push((backend, version));
            let (features, program) =
                (backend.features(), folder.path().join(format!("program{}", seen.len())));
            let Built { name, outcome } = build::build(&project, version, &features, &program)?;
            let blank = |invocation: &Invocation| {
                let mut row = invocation.blank_row(scenario, &job, backend);
                // The program takes no seed, and does not say which card it found.
                (row.framework_version, row.features, row.seed) =
                    (name.clone(), features.join(" "), None);
                row.dtype = scenario.model.precision(&job.settings).to_string();
                if backend.kind() == Kind::BurnCpu {
                    row.device = row.cpu.clone();
                    row.threads =
                        burn_meter::events::Platform::of(&burn::tensor::Device::flex()).threads;
                }
                row
            };
            match outcome {
                Ok(()) => ready.push((program, blank(invocation))),
                Err(failure) => invocation.store_row(blank(invocation), Err(failure)),
            }
        }
    }
    // Interleaved, so that a change in the machine's speed hits every version alike.
    for (program, row) in (0..args.repeat).flat_map(|_| &ready).take_while(|_| !is_interrupted()) {
        let (mut row, fresh) = (row.clone(), burn_meter::rows::blank_run());
        (row.run_id, row.started_at) = (fresh.run_id, fresh.started_at);
        let outcome = run(Command::new(program), args.machine.timeout_or_usual(), &mut row);
        invocation.store_row(row, outcome);
    }
    invocation.exit =
        invocation.exit.max(if is_interrupted() { Exit::Failed } else { Exit::Measured });
    Ok(())
}

fn run(mut program: Command, timeout: Duration, row: &mut RunRow) -> Result<(), Failure> {
    program.env("RUST_BACKTRACE", "0").env_remove("BURN_DEVICE");
    let ended = process::run(program, "", timeout)?;
    let number = |key: &str| {
        let mut pairs =
            ended.stdout.split_whitespace().rev().filter_map(|word| word.split_once('='));
        pairs.find(|(name, _)| *name == key)?.1.parse::<f64>().ok()
    };
    let Some(peak) = number("peak_bytes").map(|bytes| bytes as u64) else {
        let lines = ended
            .stderr
            .lines()
            .filter(|line| !line.trim().is_empty() && !line.starts_with("note:"));
        let cause = Vec::from_iter(lines.take(3)).join(" ");
        return Err(match cause.starts_with("memory allocation of") {
            true => Failure::new(Status::Oom, cause),
            false => {
                Failure::from_device(&format!("the program ended with {}: {cause}", ended.status))
            }
        });
    };
    (row.params, row.step_ms, row.loss) =
        (number("params").map(|count| count as u64), number("step_ms"), number("loss"));
    row.steps_done = row.steps;
    if Backend::kind_of(row) == Some(Kind::BurnCpu) {
        (row.peak_bytes, row.memory_source) = (Some(peak), "exported-allocator".to_owned());
    } else {
        row.reserved_bytes = Some(peak);
    }
    match ended.stdout.lines().find(|line| line.starts_with("mismatch")) {
        Some(line) => Err(Failure::new(Status::Crashed, line)),
        None => Ok(()),
    }
}
