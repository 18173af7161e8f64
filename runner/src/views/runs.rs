//! One scenario's runs: their figures, their phases and the verdict.

use super::{cell, document::Document, ending};
use crate::analysis::{first_and_later_launches, scenario_of};
use burn_meter::{Phase, Record, Status};
use burn_repro_model::text::{bytes, count, milliseconds};
use burn_repro_model::{Evidence, Outcome, Table};
use burn_repro_scenarios::Scenario;
use std::collections::HashMap;

type Line = (&'static str, fn(&Record) -> String);

const LINES: [Line; 14] = [
    ("status", |r| ending(&r.run)),
    ("parameters", |r| cell(r.run.params, count)),
    ("peak", |r| cell(r.run.peak_bytes, bytes)),
    ("  in forward", |r| phase_peak(r, Phase::Forward)),
    ("  in backward", |r| phase_peak(r, Phase::Backward)),
    ("  in optimizer", |r| phase_peak(r, Phase::Optimizer)),
    ("predicted peak", |r| cell(r.run.predicted_bytes, bytes)),
    ("while tuning", |r| cell(r.run.tuning_bytes, bytes)),
    ("reserved", |r| cell(r.run.reserved_bytes, bytes)),
    ("process", |r| cell(r.run.process_bytes, bytes)),
    ("first step", |r| cell(r.run.first_step_ms, milliseconds)),
    ("later steps", |r| cell(r.run.step_ms, milliseconds)),
    ("launches per step", |r| cell(first_and_later_launches(r).1, count)),
    ("loss", |r| cell(r.run.loss, |loss| format!("{loss:.4}"))),
];

fn phase_peak(record: &Record, phase: Phase) -> String {
    cell(
        record
            .phases
            .iter()
            .filter(|row| row.phase == phase)
            .filter_map(|row| row.peak_bytes)
            .max(),
        bytes,
    )
}

pub fn side_by_side(document: &mut Document, title: &str, runs: &[Record]) {
    let Some(Record { run, .. }) = runs.first() else { return };
    document.heading(if title.is_empty() {
        run.scenario.clone()
    } else {
        format!("{}: {title}", run.scenario)
    });
    let about = [&run.device, &run.dtype, &run.settings, &run.runtime_config];
    let about: Vec<&str> =
        about.into_iter().filter(|part| !part.is_empty()).map(String::as_str).collect();
    document.paragraph(format!("{} on {}", run.backend, about.join(", ")));
    let header: Vec<&str> =
        [""].into_iter().chain(runs.iter().map(|record| record.run.variant.as_str())).collect();
    let mut table = Table::new(&header);
    for (name, show) in LINES {
        let cells: Vec<String> = runs.iter().map(show).collect();
        if cells.iter().any(|cell| cell != "–") {
            table.rows.push([vec![name.to_owned()], cells].concat());
        }
    }
    document.table(table);
    let notes = runs.iter().flat_map(|Record { run, .. }| {
        let error = (run.status != Status::Ok).then_some(run.error.as_str());
        error.into_iter().chain(run.warnings.lines()).map(|text| format!("{}: {text}", run.variant))
    });
    document.list(notes.collect());
}

/// For runs of one size on one backend.
pub fn verdict(document: &mut Document, scenario: &Scenario, runs: &[Record], stored: &[Record]) {
    let Some(Record { run: first, .. }) = runs.first() else { return };
    let Ok(settings) = scenario.stored_settings(&first.settings) else { return };
    let mut families = HashMap::new();
    let is_related = |Record { run, .. }: &&Record| {
        let family = || scenario_of(run).map(|other| other.family);
        [&run.backend, &run.device, &run.features, &run.framework_version]
            == [&first.backend, &first.device, &first.features, &first.framework_version]
            && families
                .entry((run.scenario.clone(), run.scenario_file.clone()))
                .or_insert_with(family)
                .as_ref()
                == Some(&scenario.family)
    };
    let history: Vec<Record> = stored.iter().filter(is_related).cloned().collect();
    let evidence = Evidence { runs, settings: &settings, history: &history };
    let mut verdict = scenario.model.verdict(&evidence);
    verdict.findings.extend(cure(&evidence));

    if let Some(table) = verdict.table {
        document.table(table);
    }
    if !scenario.reported.is_empty() {
        document.paragraph(format!("Reported: {}", scenario.reported));
    }
    if !verdict.findings.is_empty() {
        document.paragraph(format!("Here, on {}:", first.backend));
        document.list(verdict.findings);
    }
    let at_other_sizes = scenario.settings(false, &[]).is_ok_and(|full| full != settings);
    let place =
        format!("on {}{}", first.backend, if at_other_sizes { " at these sizes" } else { "" });
    document.paragraph(match verdict.outcome {
        Outcome::Reproduces if scenario.reported.is_empty() => {
            format!(
                "Verdict: there is memory to save {place}; `explain` names the cause and the cure."
            )
        }
        Outcome::DoesNotReproduce if scenario.reported.is_empty() => {
            format!("Verdict: nothing unusual shows {place}.")
        }
        Outcome::Reproduces => format!("Verdict: reproduces {place}."),
        Outcome::DoesNotReproduce => format!("Verdict: does not reproduce {place}."),
        Outcome::Undecided => {
            "Verdict: undecided. It takes a run of stock that gets through its steps.".to_owned()
        }
    });
}

fn cure(evidence: &Evidence) -> Option<String> {
    let [stock, lean] =
        [evidence.finished("stock")?, evidence.finished("lean")?].map(|record| &record.run);
    let (peak, share) = (lean.peak_bytes?, lean.peak_bytes? as f64 / stock.peak_bytes? as f64);
    let time = lean
        .step_ms
        .zip(stock.step_ms)
        .filter(|_| !lean.was_busy() && !stock.was_busy())
        .map(|(lean, stock)| format!(", in {:.0}% of its time", 100.0 * lean / stock));
    Some(format!(
        "lean peaks at {}: {:.1}% of stock's memory{}.",
        bytes(peak),
        100.0 * share,
        time.unwrap_or_default()
    ))
}

pub fn phases(record: &Record) -> Table {
    let mut table =
        Table::new(&["step", "phase", "time", "live", "peak", "reserved", "process", "launches"]);
    for row in &record.phases {
        let mut cells =
            vec![row.step.to_string(), row.phase.to_string(), cell(row.time_ms, milliseconds)];
        cells.extend(
            [row.live_bytes, row.peak_bytes, row.reserved_bytes, row.process_bytes]
                .map(|value| cell(value, bytes)),
        );
        cells.push(cell(row.launches, count));
        table.rows.push(cells);
    }
    table
}
