//! Reads results, as they were written or as a spreadsheet saved them.

use super::unfinished;
use crate::columns::Row;
use crate::error::ResultsError;
use crate::id::time_of_id;
use crate::record::{PhaseRow, Record, RunRow};
use crate::spreadsheet;
use std::collections::HashMap;
use std::path::Path;

/// Reads the runs in a results folder, or in a `runs.csv` under any name.
///
/// Phases come from the file beside it whose name has `phases` in place of `runs`, if there is one.
/// Encoding, separators, column order and number formats may be a spreadsheet's. A last row that
/// a killed writer left unfinished is skipped, and a killed run that a meter
/// left in the folder is included.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<Record>, ResultsError> {
    let path = path.as_ref();
    let path = if path.is_dir() { path.join(RunRow::FILE) } else { path.to_owned() };
    let runs: Vec<RunRow> = read_rows(&path)?;

    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let phases_path = path.with_file_name(name.replace("runs", "phases"));
    let mut phases: HashMap<String, Vec<PhaseRow>> = HashMap::new();
    if phases_path != path && phases_path.is_file() {
        for row in read_rows::<PhaseRow>(&phases_path)? {
            phases.entry(row.run_id.clone()).or_default().push(row);
        }
    }
    let record = |mut run: RunRow| {
        // Spreadsheets respell dates, often ambiguously; the id holds the same moment.
        if !run.started_at.ends_with('Z')
            && let Some(time) = time_of_id(&run.run_id)
        {
            run.started_at = time;
        }
        let mut phases = phases.remove(&run.run_id).unwrap_or_default();
        phases.sort_by_key(|row| (row.step, row.phase.order()));
        Record { run, phases }
    };
    let mut records: Vec<Record> = runs.into_iter().map(record).collect();
    if let Some(folder) = path.parent().filter(|_| name == RunRow::FILE) {
        for orphan in unfinished::orphans(folder) {
            if records.iter().all(|record| record.run.run_id != orphan.record.run.run_id) {
                records.push(orphan.record);
            }
        }
    }
    Ok(records)
}

fn read_rows<R: Row>(path: &Path) -> Result<Vec<R>, ResultsError> {
    let bytes = std::fs::read(path).map_err(|error| ResultsError::new(path, error))?;
    spreadsheet::rows(&spreadsheet::decode(&bytes)).map_err(|cause| ResultsError::new(path, cause))
}
