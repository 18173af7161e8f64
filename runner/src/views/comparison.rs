//! Backends and variants in one table, with ratios.

use super::{cell, document::Document, ending};
use crate::analysis::grouped;
use crate::analysis::summary::{Summary, Timing, label};
use burn_meter::RunRow;
use burn_repro_model::Table;
use burn_repro_model::text::{bytes, milliseconds};

const HEADER: [&str; 11] = [
    "backend/variant",
    "where",
    "runs",
    "peak",
    "ratio",
    "reserved",
    "process",
    "first step",
    "step (range)",
    "ratio",
    "status",
];

/// One table for each scenario and size.
pub fn tables(
    document: &mut Document,
    summaries: &[Summary],
    unavailable: &[RunRow],
    relative_to: Option<&str>,
) {
    let mut groups =
        grouped(summaries, |summary| (&summary.first().scenario, &summary.first().settings));
    if groups.is_empty() {
        groups.push(Vec::new());
    }
    for rows in groups {
        let Some(first) = rows.first().map(|row| row.first()).or(unavailable.first()) else {
            continue;
        };
        document.subheading(super::titled(&first.scenario, first));
        let reference = reference(&rows, relative_to);
        let (mut table, mut remarks) = (Table::new(&HEADER), Vec::new());
        let places = places(&rows);
        for (summary, place) in rows.iter().zip(&places) {
            table.rows.push(row(summary, place.clone(), reference));
            remarks
                .extend(summary.failure().map(|run| format!("{}: {}", at(run, place), run.error)));
            let name = at(summary.first(), place);
            remarks.extend(summary.warnings().iter().map(|text| format!("{name}: {text}")));
        }
        for run in unavailable {
            let mut cells = vec![String::new(); HEADER.len()];
            (cells[0], cells[HEADER.len() - 1]) = (run.backend.clone(), "unavailable".into());
            table.rows.push(cells);
            remarks.push(run.error.clone());
        }
        document.table(table);
        let is_reference =
            |row: &&Summary| reference.is_some_and(|named| std::ptr::eq(named, *row));
        if let Some(row) = rows.iter().position(is_reference).filter(|_| rows.len() > 1) {
            let name = at(rows[row].first(), &places[row]);
            document
                .paragraph(format!("Ratios are to {name}. ≈ marks a difference inside the noise."));
        }
        document.list(remarks);
    }
}

fn at(run: &RunRow, place: &str) -> String {
    if place.is_empty() { label(run) } else { format!("{} ({place})", label(run)) }
}

/// The named row, a named backend's fastest, or else the first that finished.
fn reference<'a>(rows: &[&'a Summary<'a>], name: Option<&str>) -> Option<&'a Summary<'a>> {
    let mut finished = rows.iter().copied().filter(|row| row.finished().next().is_some());
    let Some(name) = name else { return finished.next() };
    let time = |row: &Summary| row.step().map_or(f64::INFINITY, |step| step.median);
    finished
        .filter(|row| row.first().backend == name || label(row.first()) == name)
        .min_by(|a, b| time(a).total_cmp(&time(b)))
}

/// Whatever tells rows apart beyond their backend and variant.
fn places(rows: &[&Summary]) -> Vec<String> {
    let traits: [fn(&RunRow) -> String; 9] = [
        |run| run.device.clone(),
        |run| {
            if crate::analysis::is_own_loop(run) {
                format!("run {}", run.run_id)
            } else {
                String::new()
            }
        },
        |run| run.threads.map_or_else(String::new, |threads| format!("{threads} threads")),
        |run| run.framework_version.clone(),
        |run| run.features.clone(),
        |run| run.driver.clone(),
        |run| run.git_commit.clone(),
        |run| run.steps.map_or_else(String::new, |steps| format!("{steps} steps")),
        |run| {
            run.memory_limit_bytes
                .map_or_else(String::new, |limit| format!("limit {}", bytes(limit)))
        },
    ];
    let twins = grouped(rows, |row| label(row.first()));
    let varies = |of: &fn(&RunRow) -> String, rows: &[&&Summary]| {
        rows.iter().any(|row| of(row.first()) != of(rows[0].first()))
    };
    let all: Vec<_> = rows.iter().collect();
    let shown: Vec<_> = traits
        .iter()
        .enumerate()
        .filter(|(at, of)| {
            (*at == 0 && varies(of, &all)) || twins.iter().any(|twins| varies(of, twins))
        })
        .collect();
    let place = |row: &&Summary| {
        shown
            .iter()
            .map(|(_, of)| of(row.first()))
            .filter(|text| !text.is_empty())
            .collect::<Vec<_>>()
            .join(", ")
    };
    rows.iter().map(place).collect()
}

fn ratio(value: f64) -> String {
    if value < 0.1 { format!("{value:.3}") } else { format!("{value:.2}") }
}

fn row(summary: &Summary, place: String, reference: Option<&Summary>) -> Vec<String> {
    let peak = |summary: &Summary| summary.bytes(|run| run.peak_bytes);
    let is_reference = reference.is_some_and(|reference| std::ptr::eq(reference, summary));
    let quiet_step = |summary: &Summary| summary.step().filter(|step| !step.was_busy);
    let time_ratio = |(own, other): (Timing, Timing)| {
        let mark = if !is_reference && own.is_within_noise_of(&other) { "≈ " } else { "" };
        format!("{mark}{}", ratio(own.median / other.median))
    };
    vec![
        label(summary.first()),
        place,
        summary.runs.len().to_string(),
        cell(peak(summary), bytes),
        cell(peak(summary).zip(reference.and_then(peak)), |(own, other)| {
            ratio(own as f64 / other as f64)
        }),
        cell(summary.bytes(|run| run.reserved_bytes), bytes),
        cell(summary.bytes(|run| run.process_bytes), bytes),
        cell(summary.first_step(), milliseconds),
        cell(summary.step(), |step| {
            format!(
                "{} ({} – {})",
                milliseconds(step.median),
                milliseconds(step.min),
                milliseconds(step.max)
            )
        }),
        cell(quiet_step(summary).zip(reference.and_then(quiet_step)), time_ratio),
        summary.failure().map_or_else(String::new, ending),
    ]
}
