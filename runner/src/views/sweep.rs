//! A sweep's runs along one key.

use super::{cell, document::Document, ending};
use crate::analysis::{first_and_later_launches, growth::Series};
use burn_meter::Status;
use burn_repro_model::Table;
use burn_repro_model::text::{bytes, count, milliseconds};

pub fn table(document: &mut Document, series: &Series) {
    let header = [
        &series.key,
        "peak",
        "reserved",
        "first step",
        "later steps",
        "first launches",
        "later launches",
        "status",
    ];
    let (mut table, mut errors) = (Table::new(&header), Vec::new());
    for point in &series.points {
        let (run, (first, later)) = (&point.record.run, first_and_later_launches(point.record));
        // The peak of a run that failed is only how far it got.
        let if_finished =
            |value: Option<u64>| cell(value.filter(|_| run.status == Status::Ok), bytes);
        table.rows.push(vec![
            count(point.value),
            if_finished(run.peak_bytes),
            if_finished(run.reserved_bytes),
            cell(run.first_step_ms, milliseconds),
            cell(run.step_ms, milliseconds),
            cell(first, count),
            cell(later, count),
            ending(run),
        ]);
        errors.extend(
            (run.status != Status::Ok)
                .then(|| format!("{}={}: {}", series.key, point.value, run.error)),
        );
    }
    document.subheading(format!(
        "{} {} over {}",
        series.points[0].record.run.scenario, series.name, series.key
    ));
    document.table(table);
    document.list(errors);
}
