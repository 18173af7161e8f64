//! Builds the exported program against other versions of Burn, and runs it.

mod build;
mod child;

use crate::backend::Backend;
use crate::cli::CompareArgs;
use crate::export::Project;
use crate::lab::{self, Lab};
use crate::{Exit, Fallible, worker};
use build::Built;
use burn_meter::events::Failure;
use burn_meter::rows::scrub;
use burn_meter::{Record, RunRow, Status};
use burn_repro_scenarios::Scenario;
use std::process::Command;
use std::time::Duration;

/// Burn's defaults on a GPU, unless this build has chosen otherwise.
fn features(backend: Backend) -> Vec<String> {
    let has_chosen = cfg!(any(feature = "cuda", feature = "wgpu"));
    let extras = [("fusion", cfg!(feature = "fusion")), ("autotune", cfg!(feature = "autotune"))];
    let extras = extras
        .into_iter()
        .filter(|(_, is_on)| *is_on || !has_chosen)
        .map(|(name, _)| name.to_owned());
    [backend.to_string()].into_iter().chain(extras).filter(|_| backend.is_cubecl()).collect()
}

/// Stores a row for each run, and one for each version that cannot be built.
pub fn measure(args: &CompareArgs, scenario: &Scenario, lab: &mut Lab) -> Fallible<()> {
    let job = lab::stock_job(scenario, &args.workload)?;
    if let Some(backend) = args.backends.iter().find(|backend| backend.is_pytorch()) {
        return Err(format!("--burn builds for flex, wgpu or cuda, and not for {backend}"));
    }
    let (project, folder) =
        (Project::new(scenario, &job)?, tempfile::tempdir().map_err(|error| error.to_string())?);
    let (mut ready, mut seen) = (Vec::new(), Vec::new());
    for &backend in if args.backends.is_empty() { &[Backend::Auto] } else { &args.backends[..] } {
        let backend = if backend == Backend::Auto {
            args.machine.resolve(backend, Default::default())?
        } else {
            backend
        };
        for version in &args.burn {
            if worker::is_interrupted() || seen.contains(&(backend, version)) {
                continue;
            }
            seen.push((backend, version));
            let (features, program) =
                (features(backend), folder.path().join(format!("program{}", seen.len())));
            let Built { name, outcome } = build::build(&project, version, &features, &program)?;
            let blank = |lab: &Lab| {
                let mut row = lab.blank_row(scenario, &job, backend);
                // The program takes no seed, and does not say which card it found.
                (row.framework_version, row.features, row.seed) =
                    (name.clone(), features.join(" "), None);
                row.dtype = scenario.model.precision(&job.settings).to_string();
                if backend == Backend::Flex {
                    row.device = row.cpu.clone();
                    row.threads =
                        burn_meter::events::Platform::of(&burn::tensor::Device::flex()).threads;
                }
                row
            };
            match outcome {
                Ok(()) => ready.push((program, blank(lab))),
                Err(failure) => store(lab, blank(lab), Err(failure)),
            }
        }
    }
    // Interleaved, so that a change in the machine's speed hits every version alike.
    for (program, row) in
        (0..args.repeat).flat_map(|_| &ready).take_while(|_| !worker::is_interrupted())
    {
        let (mut row, fresh) = (row.clone(), burn_meter::rows::blank_run());
        (row.run_id, row.started_at) = (fresh.run_id, fresh.started_at);
        let outcome = run(&mut Command::new(program), args.machine.timeout, &mut row);
        store(lab, row, outcome);
    }
    lab.exit = lab.exit.max(if worker::is_interrupted() { Exit::Failed } else { Exit::Measured });
    Ok(())
}

fn store(lab: &mut Lab, row: RunRow, outcome: Result<(), Failure>) {
    let mut record = Record::default();
    record.run = row;
    if let Err(Failure { status, error }) = outcome {
        (record.run.status, record.run.error) = (status, scrub(&error));
    }
    lab.store(record);
}

fn run(program: &mut Command, timeout: Duration, row: &mut RunRow) -> Result<(), Failure> {
    let ended =
        child::finish(program.env("RUST_BACKTRACE", "0").env_remove("BURN_DEVICE"), timeout)?;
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
    if row.backend == Backend::Flex.to_string() {
        (row.peak_bytes, row.memory_source) = (Some(peak), "exported-allocator".to_owned());
    } else {
        row.reserved_bytes = Some(peak);
    }
    match ended.stdout.lines().find(|line| line.starts_with("mismatch")) {
        Some(line) => Err(Failure::new(Status::Crashed, line)),
        None => Ok(()),
    }
}
