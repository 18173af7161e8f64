//! Unpacks the PyTorch worker and the importer, which ship inside the binary.

use burn_repro_model::Rule;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

const HARNESS: [(&str, &str); 7] = [
    ("worker.py", include_str!("../../python/worker.py")),
    ("card.py", include_str!("../../python/card.py")),
    ("session.py", include_str!("../../python/session.py")),
    ("meter.py", include_str!("../../python/meter.py")),
    ("layers.py", include_str!("../../python/layers.py")),
    ("recomputing.py", include_str!("../../python/recomputing.py")),
    ("events.py", include_str!("../../python/events.py")),
];
const EXCHANGE: (&str, &str) = ("exchange.py", include_str!("../../python/exchange.py"));

macro_rules! importer {
    ($($name:literal)*) => { [$((concat!($name, ".py"), include_str!(concat!("../../python/importer/", $name, ".py")))),*] };
}

const IMPORTER: [(&str, &str); 24] = importer!(
    "importer" "aten_complex" "aten_math" "aten_modules" "aten_recurrent" "aten_shapes" "checking"
    "constants" "conversion" "converter" "folding" "limits" "masks" "net" "regions" "sources"
    "spellings" "tracing" "writing" "aten_fixed" "aten_scatter" "many_axes" "recognising" "saving"
);

/// A command, and the folder that must outlive it.
type Unpacked = std::io::Result<(Command, TempDir)>;

/// Runs the first of `files`.
fn unpacked(interpreter: Option<&Path>, files: &[(&str, &str)]) -> Unpacked {
    let folder = tempfile::tempdir()?;
    for (name, source) in files {
        std::fs::write(folder.path().join(name), source)?;
    }
    let from_environment = std::env::var_os("BURN_REPRO_PYTHON").map(PathBuf::from);
    let default = if cfg!(windows) { "python" } else { "python3" };
    let mut command =
        Command::new(interpreter.or(from_environment.as_deref()).unwrap_or(Path::new(default)));
    // Windows would otherwise read the order and the user's files in its local code page.
    command.env("PYTHONUTF8", "1").arg(folder.path().join(files[0].0));
    Ok((command, folder))
}

pub fn worker(interpreter: Option<&Path>) -> Unpacked {
    let (mut command, folder) = unpacked(interpreter, &[&HARNESS[..], &[EXCHANGE]].concat())?;
    let threads =
        burn_meter::events::Platform::of(&burn::tensor::Device::flex()).threads.unwrap_or(1);
    command.arg(threads.to_string());
    Ok((command, folder))
}

/// For a Python session: each optimizer's class in `torch.optim` and that class's keyword arguments, by name.
pub fn optimizers() -> serde_json::Value {
    let entry = |rule: Rule| {
        let (class, options) = rule.pytorch();
        (rule.name(), serde_json::json!([class, serde_json::Value::from_iter(options)]))
    };
    Rule::ALL.into_iter().map(entry).collect()
}

pub fn importer(interpreter: Option<&Path>) -> Unpacked {
    unpacked(interpreter, &[&IMPORTER[..], &[EXCHANGE]].concat())
}
