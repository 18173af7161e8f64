//! What to do about a peak: each cure with its saving, its cost and its command.

use super::document::Document;
use crate::analysis::grouped;
use crate::cures::{Cure, Outlook};
use crate::engine::PredictionError;
use crate::shell;
use burn_meter::RunRow;
use burn_meter::ledger::Breakdown;
use burn_repro_model::Table;
use burn_repro_model::text::{bytes, milliseconds, percent};
use std::collections::HashMap;

/// What the layers that a cure runs twice took in the measured forward pass.
fn extra_ms(cure: &Cure, measured: &Breakdown) -> Option<f64> {
    let mut again = HashMap::<&str, f64>::new();
    cure.recomputed.iter().for_each(|name| *again.entry(name).or_default() += 1.0);
    let times = |name: &str| {
        again
            .get(name)
            .or_else(|| name.match_indices('.').find_map(|(at, _)| again.get(&name[..at])))
    };
    let added =
        measured.layers.iter().filter_map(|layer| Some(layer.forward_ms? * times(&layer.name)?));
    added.reduce(|sum, time| sum + time).or(again.is_empty().then_some(0.0))
}

fn saving(saved: &i64) -> String {
    /// Less is within the error of a prediction.
    const LEAST: u64 = 1 << 20;
    match saved.unsigned_abs() {
        ..LEAST => " (the peak stays)".to_owned(),
        size => format!(" ({} {})", if *saved > 0 { "saves" } else { "adds" }, bytes(size)),
    }
}

/// One table of the cures, and each change once.
fn exact<'a>(
    document: &mut Document,
    outlook: &'a Outlook,
    scenario: &str,
    run: &RunRow,
    measured: &Breakdown,
) {
    let (cures, mut table) =
        (&outlook.cures, Table::new(&["cure", "expected peak", "saves", "recomputing adds"]));
    for (number, cure) in (1..).zip(cures) {
        let cost = match extra_ms(cure, measured) {
            _ if cure.recomputed.is_empty() => "nothing".to_owned(),
            Some(time) => format!("about {}", milliseconds(time)),
            None => "those layers' forward time".to_owned(),
        };
        let saving = format!(
            "{} ({})",
            bytes(cure.saving_bytes),
            percent(cure.saving_bytes, outlook.peak_bytes)
        );
        table.rows.push(vec![format!("Cure {number}"), bytes(cure.peak_bytes), saving, cost]);
    }
    let step = run
        .step_ms
        .map_or_else(String::new, |step| format!(" A step takes {} now.", milliseconds(step)));
    document.paragraph(format!("A cure lowers the peak and gives the same gradients.{step}"));
    document.table(table);
    let described = |cure: &'a Cure| {
        cure.changes.iter().enumerate().map(|(at, change)| {
            change.clone() + &cure.change_savings.get(at).map_or_else(String::new, saving)
        })
    };
    let changes = cures
        .iter()
        .zip(1..)
        .flat_map(|(cure, number)| described(cure).map(move |change| (change, number)));
    let line = |uses: Vec<(String, u32)>| match Vec::from_iter(
        uses.iter().map(|(_, number)| number.to_string()),
    ) {
        numbers if numbers.len() == cures.len() => uses[0].0.clone(),
        numbers => format!("in cure {}: {}", numbers.join(" and "), uses[0].0),
    };
    let mut changes = grouped(changes, |(change, _)| change.clone());
    changes.sort_by_key(|uses| uses.len() < cures.len());
    if cures.iter().any(|cure| !cure.change_savings.is_empty()) {
        document
            .paragraph("Each change is shown with what it saves once those before it are made:");
    }
    document.list(changes.into_iter().map(line).collect());
    let command =
        |cure: &Cure| shell::run(scenario, &format!("--backend {} {}", run.backend, cure.flags));
    document.paragraph(if cures.len() > 1 {
        "These run the cures, in their order:"
    } else {
        "This runs it:"
    });
    document.code("sh", Vec::from_iter(cures.iter().map(command)).join("\n"));
    if cures[0].can_be_exported {
        let export =
            |cure: &Cure| command(cure).replacen(" run ", " export ", 1) + " --output cured";
        document.paragraph(if cures.len() > 1 {
            "These write them as source code:"
        } else {
            "This writes it as source code:"
        });
        document.code("sh", Vec::from_iter(cures.iter().map(export)).join("\n"));
    }
}

/// `scenario` is its name or path, for the commands.
pub fn show(
    document: &mut Document,
    outlook: &Result<Outlook, PredictionError>,
    scenario: &str,
    run: &RunRow,
    measured: &Breakdown,
) {
    let outlook = match outlook {
        Ok(outlook) => outlook,
        Err(cause) => return document.paragraph(format!("No cure was predicted: {cause}.")),
    };
    if !outlook.cures.is_empty() {
        exact(document, outlook, scenario, run, measured);
    }
    if outlook.cures.is_empty() {
        let others = match outlook.compromises.is_empty() {
            true => {
                "Nor does half the batch or half precision; only a smaller model or input would."
            }
            false => "These would, though they change what is computed:",
        };
        document.paragraph(format!(
            "No exact cure lowers this peak by both a tenth and 4 MiB. {others}"
        ));
        let line = |(change, peak): &(String, u64)| format!("{change}: a peak of {}", bytes(*peak));
        document.list(outlook.compromises.iter().map(line).collect());
    }
}

pub fn json(outlook: &Outlook, measured: &Breakdown) -> serde_json::Value {
    let cure = |cure: &Cure| {
        serde_json::json!({
            "flags": cure.flags,
            "peak_bytes": cure.peak_bytes,
            "saving_bytes": cure.saving_bytes,
            "extra_ms": extra_ms(cure, measured),
            "changes": cure.changes,
            "change_savings": cure.change_savings,
        })
    };
    outlook.cures.iter().map(cure).collect()
}
