//! Unpacks the PyTorch worker, which ships inside the binary.

use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

const HARNESS: [(&str, &str); 6] = [
    ("card.py", include_str!("../../python/card.py")),
    ("worker.py", include_str!("../../python/worker.py")),
    ("session.py", include_str!("../../python/session.py")),
    ("meter.py", include_str!("../../python/meter.py")),
    ("events.py", include_str!("../../python/events.py")),
    ("exchange.py", include_str!("../../python/exchange.py")),
];

/// The command, and the folder that must outlive it.
pub fn command(interpreter: Option<&Path>, twin: &str) -> std::io::Result<(Command, TempDir)> {
    let folder = tempfile::tempdir()?;
    for (name, source) in HARNESS.into_iter().chain([("twin.py", twin)]) {
        std::fs::write(folder.path().join(name), source)?;
    }
    let from_environment = std::env::var_os("BURN_REPRO_PYTHON").map(PathBuf::from);
    let default = if cfg!(windows) { "python" } else { "python3" };
    let mut command =
        Command::new(interpreter.or(from_environment.as_deref()).unwrap_or(Path::new(default)));
    let threads =
        burn_meter::events::Platform::of(&burn::tensor::Device::flex()).threads.unwrap_or(1);
    command.arg(folder.path().join("worker.py")).arg(threads.to_string());
    Ok((command, folder))
}
