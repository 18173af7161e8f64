//! The text of `Meter::summary`.

use crate::diagnosis::Diagnosis;
use crate::text::{bytes, count};
use crate::trace::{Breakdown, Kind};
use crate::{RunRow, Status};

/// `held_between_steps` is what the latest step left alive.
pub(super) fn summary(run: &RunRow, held_between_steps: Option<u64>) -> String {
    let peak = run.peak_bytes.map_or_else(|| "unknown".to_owned(), bytes);
    let mut lines = Vec::from_iter(run.error.lines().map(str::to_owned));
    lines.push(format!(
        "The peak is {peak}, after {} steps.",
        count(run.steps_done.unwrap_or(0).into())
    ));
    lines.extend(
        run.peak_bytes.map(|peak| by_kind(run, peak, held_between_steps)).unwrap_or_default(),
    );
    let title =
        if run.status == Status::Oom { "Alive when memory ran out:" } else { "Alive at the peak:" };
    let diagnosis = serde_json::from_str::<Diagnosis>(&run.diagnosis).unwrap_or_default();
    lines.extend(diagnosis.text(title, run.peak_bytes.filter(|_| run.status != Status::Oom)));
    lines.extend(run.warnings.lines().map(|warning| format!("warning: {warning}")));
    lines.join("\n")
}

/// Rows that add up to the peak.
fn by_kind(run: &RunRow, peak: u64, held_between_steps: Option<u64>) -> Vec<String> {
    let row = |(size, label): (u64, &str)| format!("{:>12}  {label}", bytes(size));
    let breakdown = serde_json::from_str::<Breakdown>(&run.breakdown).ok();
    let Some(Breakdown { by_kind, .. }) =
        breakdown.filter(|_| run.peak_phase.is_some() || run.status == Status::Oom)
    else {
        let Some(held) = held_between_steps.map(|held| held.min(peak)) else { return Vec::new() };
        let rows = [
            (held, "held between steps: parameters, optimizer state and whatever the loop keeps"),
            (peak - held, "within a step: saved activations, gradients and workspace"),
        ];
        let hint = "To tell these kinds apart, use `meter.model` and run each part of the step in `meter.phase`.";
        return rows.into_iter().map(row).chain([hint.to_owned()]).collect();
    };
    let label = |kind: Kind| match kind {
        // Without `meter.model`, weights come into being during the first step.
        Kind::OptimizerState if run.params.is_none() => "parameters and optimizer state",
        _ => kind.label(),
    };
    let is_shown = |kind: &Kind| *kind != Kind::Other && by_kind[*kind] >= (peak / 200).max(1);
    let rows = Vec::from_iter(
        Kind::ALL.into_iter().filter(is_shown).map(|kind| (by_kind[kind], label(kind))),
    );
    let rest = peak.saturating_sub(rows.iter().map(|(size, _)| size).sum());
    rows.into_iter().chain((rest > 0).then_some((rest, "the rest"))).map(row).collect()
}
