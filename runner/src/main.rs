//! Why does this training step take so much memory, and what do I do about it?

mod analysis;
mod burn_version;
mod cli;
mod commands;
mod condition;
mod cuda_release;
mod cures;
mod engine;
mod exchange;
mod export;
mod hunt;
mod input_shape;
mod invocation;
mod jobs;
mod output_file;
mod planning;
mod shell;
mod shrink;
mod stamp;
mod verifier;
mod verify;
mod versions;
mod views;
mod worker;

use clap::Parser;
use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;

/// The exit status, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Exit {
    /// Every run was measured and recorded; running out of memory is a finding.
    Measured = 0,
    Failed = 1,
    BadInput = 2,
}

fn main() -> ExitCode {
    // An error is bad input or a missing backend.
    let exit = commands::dispatch(cli::Cli::parse().command).unwrap_or_else(|error| {
        views::progress::tell(format_args!("error: {error:#}"));
        Exit::BadInput
    });
    let of_output = if views::output_failed() { Exit::Failed } else { Exit::Measured };
    ExitCode::from(exit.max(of_output) as u8)
}
