//! The CSV files: `runs.csv` and `phases.csv`.

mod migrate;
mod read;
#[cfg(unix)]
mod signals;
pub(crate) mod unfinished;
mod write;

pub use read::read;
pub use write::{append, check_appendable};

use crate::{PhaseRow, RunRow};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use std::path::{Path, PathBuf};

/// Why results could not be read or written. The message names the file, the row and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct ResultsError {
    path: PathBuf,
    cause: String,
}

impl ResultsError {
    fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string() }
    }
}

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

/// The row of one of the files.
trait Row: Serialize + DeserializeOwned + Default {
    const FILE: &str;
    /// Columns without which a row means nothing.
    const REQUIRED: &[&str];
    /// The columns that schema 1 lacks.
    const ADDED: &[&str];

    fn columns() -> Vec<String> {
        Self::default().fields().into_iter().map(|(name, _)| name).collect()
    }

    fn fields(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(fields)) => fields,
            _ => Map::new(),
        }
    }
}

impl Row for RunRow {
    const FILE: &str = "runs.csv";
    const REQUIRED: &[&str] = &["run_id", "scenario", "variant", "backend", "status"];
    const ADDED: &[&str] = &["tuning_bytes", "runtime_config", "warnings", "diagnosis"];
}

impl Row for PhaseRow {
    const FILE: &str = "phases.csv";
    const REQUIRED: &[&str] = &["run_id", "step", "phase"];
    const ADDED: &[&str] = &["compiles", "pooled_bytes", "cpu_ms"];
}

fn newer_schema(found: u64) -> Option<String> {
    let known = u64::from(crate::record::SCHEMA);
    (found > known).then(|| {
        format!(
            "schema {found} is newer than this version knows ({known}); upgrade to use the file"
        )
    })
}
