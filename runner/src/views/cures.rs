//! What to do about a peak: each cure with its saving, its cost and its command.

use super::document::Document;
use crate::cures::{Cure, Outlook};
use crate::engine::PredictionError;
use crate::shell;
use burn_meter::RunRow;
use burn_meter::ledger::Breakdown;
use burn_repro_model::text::{bytes, milliseconds, percent};
use std::collections::HashSet;

/// What the layers that a cure runs twice took in the measured forward pass.
fn extra_ms(cure: &Cure, measured: &Breakdown) -> Option<f64> {
    let twice: HashSet<&str> = cure.recomputed.iter().map(String::as_str).collect();
    let is_inside = |name: &str| name.match_indices('.').any(|(at, _)| twice.contains(&name[..at]));
    let layers = measured
        .layers
        .iter()
        .filter(|layer| twice.contains(&*layer.name) || is_inside(&layer.name));
    let time = layers.filter_map(|layer| layer.forward_ms).reduce(|sum, time| sum + time);
    time.or(twice.is_empty().then_some(0.0))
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
    for (number, cure) in (1..).zip(&outlook.cures) {
        let of_step = run
            .step_ms
            .map_or_else(String::new, |step| format!(" to a step of {}", milliseconds(step)));
        let cost = match extra_ms(cure, measured) {
            _ if cure.recomputed.is_empty() => {
                "No layer runs twice, so it adds no work.".to_owned()
            }
            Some(time) => format!("Recomputing adds about {}{of_step}.", milliseconds(time)),
            None => "Recomputing adds those layers' forward time, which this run did not measure."
                .to_owned(),
        };
        document.paragraph(format!(
            "Cure {number} saves {} ({}), with the same gradients. Expect a peak of {}. {cost}",
            bytes(cure.saving_bytes),
            percent(cure.saving_bytes, outlook.peak_bytes),
            bytes(cure.peak_bytes),
        ));
        document.list(cure.changes.clone());
        document
            .code("sh", shell::run(scenario, &format!("--backend {} {}", run.backend, cure.flags)));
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
        })
    };
    outlook.cures.iter().map(cure).collect()
}
