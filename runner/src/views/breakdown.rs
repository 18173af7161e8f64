//! What a peak is made of, why, and what to do about it.

use super::{card, card::moment, cell, document::Document};
use crate::analysis::causes::Cause;
use crate::analysis::modules::{Group, folded};
use burn_meter::ledger::{Breakdown, Kind, LayerRow, unpack_layers};
use burn_meter::{Record, Status};
use burn_repro_model::Table;
use burn_repro_model::text::{bytes, count, milliseconds};

/// The breakdown that is stored with a run.
pub fn stored(record: &Record) -> Option<Breakdown> {
    let abridged: Breakdown = serde_json::from_str(&record.run.breakdown).ok()?;
    let all = Some(unpack_layers(&record.run.layers)).filter(|all| !all.is_empty());
    Some(Breakdown { layers: all.unwrap_or(abridged.layers), ..abridged })
}

/// `record` is the run that was measured; without one, this is a prediction.
pub fn by_kind(document: &mut Document, breakdown: &Breakdown, record: Option<&Record>) {
    let (total, at) = (breakdown.by_kind.total(), moment(&breakdown.at));
    document.paragraph(match record.map(|record| record.run.status) {
        None => format!("The predicted peak is {}, {at}.", bytes(total)),
        Some(Status::Oom) => format!("Memory ran out {at}, with {} alive.", bytes(total)),
        Some(_) => format!("The peak is {}, {at}.", bytes(total)),
    });
    let mut table = Table::new(&["kind", "bytes", "share"]);
    for kind in Kind::ALL {
        let part = breakdown.by_kind[kind];
        table.rows.push(vec![
            kind.label().to_owned(),
            bytes(part),
            format!("{:.1}%", 100.0 * part as f64 / total.max(1) as f64),
        ]);
    }
    document.table(table);
    let beyond = |held: u64, peak: Option<u64>| bytes(held.saturating_sub(peak.unwrap_or(total)));
    match record.map(|Record { run, .. }| (run.reserved_bytes, run.process_bytes, run.peak_bytes)) {
        Some((Some(reserved), _, peak)) => document
            .paragraph(format!("Beyond the peak, the allocator holds {}.", beyond(reserved, peak))),
        Some((_, Some(process), peak)) => document.paragraph(format!(
            "Beyond the peak, the program and freed memory take {} of the process.",
            beyond(process, peak)
        )),
        _ => {}
    }
    if record.is_some() {
        card::measured(document, breakdown);
    }
}

/// The layers' rows, with those of one module added up if there are too many for a screen.
pub fn by_layer(breakdown: &Breakdown, depth: Option<usize>) -> Table {
    let breakdown =
        &Breakdown { layers: folded(&breakdown.layers, depth, Group::label), ..Default::default() };
    let mut table = Table::new(&[
        "layer", "output", "params", "kept", "scratch", "forward", "backward", "launches",
    ]);
    let is_container = |at: usize| {
        breakdown
            .layers
            .get(at + 1)
            .is_some_and(|next| next.name.starts_with(&format!("{}.", breakdown.layers[at].name)))
    };
    for (_, layer) in breakdown.layers.iter().enumerate().filter(|(at, layer)| {
        !is_container(*at) || layer.kept_bytes + layer.scratch_bytes > 64 << 10
    }) {
        let shapes: Vec<String> = layer
            .output_shapes
            .iter()
            .take(3)
            .map(|shape| format!("{shape:?}").replace(' ', ""))
            .collect();
        let mut cells = vec![
            layer.name.clone(),
            shapes.join(" "),
            count(layer.params),
            bytes(layer.kept_bytes),
            bytes(layer.scratch_bytes),
        ];
        cells.extend([layer.forward_ms, layer.backward_ms].map(|time| cell(time, milliseconds)));
        cells.push(cell(layer.launches, count));
        table.rows.push(cells);
    }
    table
}

pub fn causes(document: &mut Document, causes: &[Cause]) {
    for (at, cause) in causes.iter().enumerate() {
        document.paragraph(
            format!(
                "{}: {}. {} {}",
                if at == 0 { "Cause" } else { "Also" },
                cause.name,
                cause.evidence,
                cause.advice
            )
            .trim_end(),
        );
        if !cause.code.is_empty() && causes[..at].iter().all(|earlier| earlier.code != cause.code) {
            document.code("rust", cause.code);
        }
    }
}

/// Without the advice, which is about Burn's code.
pub fn causes_on_pytorch(document: &mut Document, causes: &[Cause]) {
    for (at, cause) in causes.iter().enumerate() {
        document.paragraph(format!(
            "{}: {}. {}",
            if at == 0 { "Cause" } else { "Also" },
            cause.name,
            cause.evidence
        ));
    }
}

/// Every layer, or with `--depth` the modules down to that.
pub fn layers_json(layers: &[LayerRow], depth: Option<usize>) -> serde_json::Value {
    serde_json::json!(
        depth
            .map_or_else(|| layers.to_vec(), |_| folded(layers, depth, |group| group.name.clone()))
    )
}

/// The keys that `explain` and `plan` share.
pub fn json(breakdown: &Breakdown, causes: &[Cause], depth: Option<usize>) -> serde_json::Value {
    serde_json::json!({
        "peak_bytes": breakdown.by_kind.total(),
        "peak_at": breakdown.at,
        "by_kind": breakdown.by_kind,
        "layers": layers_json(&breakdown.layers, depth),
        "causes": Vec::from_iter(causes.iter().map(|cause| cause.name)),
    })
}
