//! One module per command. Each checks all of its input before it runs anything.

mod compare;
mod completions;
mod doctor;
mod explain;
mod export;
mod hunt;
mod import;
mod list;
mod new;
mod plan;
mod report;
mod run;
mod shrink;
mod sweep;
mod verify;

use crate::Exit;
use crate::cli::Command;
use crate::engine::{Engine, Options};
use crate::views::progress::Terminal;
use anyhow::{Result, bail};
use burn_meter::Record;
use std::collections::HashSet;
use std::path::PathBuf;

pub fn dispatch(command: Command) -> Result<Exit> {
    match command {
        Command::List(args) => list::list(&args),
        Command::Run(args) => run::run(&args),
        Command::Compare(args) => compare::compare(&args),
        Command::Sweep(args) => sweep::sweep(&args),
        Command::Verify(args) => verify::verify(&args),
        Command::Report(args) => report::report(&args),
        Command::Explain(args) => explain::explain(&args),
        Command::Plan(args) => plan::plan(&args),
        Command::Import(args) => import::import(&args),
        Command::Export(args) => export::export(&args),
        Command::Shrink(args) => shrink::shrink(&args),
        Command::Hunt(args) => hunt::hunt(&args),
        Command::RandomNet(args) => Ok(hunt::random_net(&args)),
        Command::Completions { shell } => Ok(completions::completions(shell)),
        Command::New(args) => new::new(&args),
        Command::Doctor(args) => Ok(doctor::doctor(&args)),
        Command::Worker => crate::worker::burn::serve(),
    }
}

fn engine(options: impl Into<Options>) -> Engine {
    Engine::new(options.into(), &Terminal)
}

/// The runs in several files, each once, oldest first.
fn stored(paths: &[PathBuf]) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for path in paths {
        records.append(&mut burn_meter::read(path)?);
    }
    let mut seen = HashSet::new();
    records.retain(|record| seen.insert(record.run.run_id.clone()));
    if !records.is_sorted_by_key(|record| &record.run.run_id) {
        records.sort_by_cached_key(|record| record.run.run_id.clone());
    }
    match (records.is_empty(), paths) {
        (true, [first, ..]) => bail!("{} holds no runs", first.display()),
        _ => Ok(records),
    }
}
