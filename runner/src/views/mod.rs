//! Everything that people read. Views take records only, so they work the same for a crashed run,
//! for PyTorch, and for a file from another machine.

pub mod breakdown;
pub mod budget;
pub mod by_layer;
pub mod card;
mod charts;
pub mod checks;
pub mod comparison;
pub mod cures;
mod diagnosis;
pub mod document;
pub mod perfetto;
pub mod progress;
pub mod report;
pub mod runs;
pub mod sweep;

use burn_meter::{Record, RunRow, Status};
use serde_json::Value;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static OUTPUT_FAILED: AtomicBool = AtomicBool::new(false);

/// To standard output. A reader that has gone, such as `head`, is no error.
pub fn print(text: impl std::fmt::Display) {
    let mut output = std::io::stdout();
    if let Err(error) = writeln!(output, "{text}").and_then(|()| output.flush())
        && error.kind() != std::io::ErrorKind::BrokenPipe
        && !OUTPUT_FAILED.swap(true, Relaxed)
    {
        progress::tell(format_args!("error: the output could not be written: {error}"));
    }
}

pub fn output_failed() -> bool {
    OUTPUT_FAILED.load(Relaxed)
}

pub fn print_json(value: &impl serde::Serialize) {
    print(serde_json::to_string_pretty(value).unwrap_or_default());
}

pub fn json_row(run: &RunRow) -> Value {
    let mut row = serde_json::to_value(run).unwrap_or_default();
    if !run.layers.is_empty() {
        row["layers"] = serde_json::json!(burn_meter::ledger::unpack_layers(&run.layers));
    }
    row
}

pub fn json_rows(records: &[Record]) -> Vec<Value> {
    records.iter().map(|record| json_row(&record.run)).collect()
}

/// A figure, or a dash where it is unknown.
fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "–".to_owned(), show)
}

/// A name with its settings, if it has any, and its dtype.
pub fn heading(name: &str, settings: &str, dtype: impl std::fmt::Display) -> String {
    let settings = if settings.is_empty() { String::new() } else { format!(" ({settings})") };
    match dtype.to_string().as_str() {
        "" => format!("{name}{settings}"),
        dtype => format!("{name}{settings} in {dtype}"),
    }
}

pub fn titled(name: &str, run: &RunRow) -> String {
    heading(name, &run.settings, &run.dtype)
}

/// The status, and where the run failed.
fn ending(run: &RunRow) -> String {
    match (run.status, run.failed_step, run.failed_phase) {
        (Status::Ok, ..) | (_, None, _) => run.status.to_string(),
        (status, Some(step), None) => format!("{status} at step {step}, outside any phase"),
        (status, Some(0), Some(phase)) => format!("{status} in {phase}"),
        (status, Some(step), Some(phase)) => format!("{status} in step {step}, {phase}"),
    }
}
