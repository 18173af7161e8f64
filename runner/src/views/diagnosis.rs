//! What a meter has found in a loop of the user's own.

use super::document::Document;
use burn_meter::rows::{Diagnosis, Line};
use burn_meter::{RunRow, Status};
use burn_repro_model::{Table, text::bytes};

fn table(lines: &[Line], unit: &str) -> Table {
    let mut table = Table::new(&["allocated at", unit]);
    table.rows.extend(lines.iter().map(|line| vec![line.place(), bytes(line.bytes)]));
    table
}

pub fn show(document: &mut Document, run: &RunRow, diagnosis: &Diagnosis) {
    if let Some(growth) = &diagnosis.growth {
        document.paragraph(growth.sentences().join(" "));
        if !growth.lines.is_empty() {
            document.table(table(&growth.lines, "a step"));
        }
    }
    if !diagnosis.lines.is_empty() {
        let moment = if run.status == Status::Oom { "when memory ran out" } else { "at the peak" };
        document.paragraph(format!("Alive {moment}, estimated from sampled backtraces:"));
        document.table(table(&diagnosis.lines, "bytes"));
    }
    document.list(diagnosis.gaps.clone());
}
