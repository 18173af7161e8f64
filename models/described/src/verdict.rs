//! The verdict on a described net: does the kind of problem that its file names show in the phases?

use burn_meter::{Phase, Record, Status};
use burn_repro_model::text::{bytes, percent};
use burn_repro_model::{Evidence, Settings, Verdict};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Problem {
    GraphRetained,
    Activations,
    Workspace,
    AllocatorCache,
    /// A wrong value, which `verify` and the exported program show.
    Mismatch,
}

/// Whether the problem shows, and the figures that say so.
type Finding = Option<(bool, String)>;

pub fn judge(problem: Option<Problem>, evidence: &Evidence) -> Verdict {
    let mut verdict = Verdict::default();
    let Some(stock) = evidence.run("stock") else { return verdict };
    let is_sought = |kind| problem == Some(kind);
    let findings = [
        (Problem::GraphRetained, growth(stock)),
        (Problem::Activations, activations(stock, is_sought(Problem::Activations))),
        (Problem::Workspace, workspace(stock, evidence)),
        (Problem::AllocatorCache, cache(stock)),
    ];
    let mut shows = None;
    for (kind, finding) in findings {
        // A file that names no problem is checked for all of them.
        if let Some((is_there, text)) =
            finding.filter(|(is_there, _)| *is_there || problem.is_none_or(|named| named == kind))
        {
            shows = shows.max(problem.is_none_or(|named| named == kind).then_some(is_there));
            verdict.findings.push(text);
        }
    }
    // A run that was cut short cannot show that a problem is absent.
    let shows = shows.filter(|shows| *shows || stock.run.status == Status::Ok);
    verdict.outcome = shows.map(Into::into).unwrap_or_default();
    verdict
}

fn growth(record: &Record) -> Finding {
    let steps = record.run.steps_done.filter(|steps| *steps > 1)?;
    let after = |step: u32| {
        record
            .phases
            .iter()
            .rfind(|row| row.step == step && row.phase != Phase::Teardown)?
            .live_bytes
    };
    let (first, last) = (after(1)?, after(steps)?);
    let per_step = last.saturating_sub(first) / u64::from(steps - 1);
    // A batch that merely got larger is gone after the teardown, and a graph is not.
    let left = record.phase(steps, Phase::Teardown).and_then(|row| row.live_bytes).unwrap_or(last);
    let grows = per_step > first / 50 && last - first > 1 << 20 && left > (last - first) / 2;
    Some(match grows {
        true => (
            true,
            format!(
                "stock grows by {} a step, from {} to {}: graphs that no backward pass consumes are never freed.",
                bytes(per_step),
                bytes(first),
                bytes(last)
            ),
        ),
        false => (
            false,
            format!(
                "stock holds {} after the first step and {} after the last, and no graph piles up.",
                bytes(first),
                bytes(last)
            ),
        ),
    })
}

/// A few megabytes are no problem, unless they are the small form of one that the file names.
fn activations(record: &Record, is_sought: bool) -> Finding {
    let (kept, peak) = (Evidence::kept_for_backward(record)?, record.run.peak_bytes?);
    let weights = Evidence::live(record, 0, Phase::Setup)?;
    let text = format!(
        "stock keeps {} of activations for the backward pass, {} of its {} peak; weights and data take {}.",
        bytes(kept),
        percent(kept, peak),
        bytes(peak),
        bytes(weights)
    );
    Some((2 * kept > peak && (is_sought || kept >= 4 << 20), text))
}

fn workspace(record: &Record, evidence: &Evidence) -> Finding {
    let peak = record.run.peak_bytes.filter(|_| record.run.status == Status::Ok)?;
    let held = record.phases.iter().filter_map(|row| row.live_bytes).max()?;
    let mut text = format!(
        "stock peaks at {}, {:.1} times the {} that it holds between phases.",
        bytes(peak),
        peak as f64 / held as f64,
        bytes(held)
    );
    let mut shows = peak > 5 * held && peak - held > 64 << 20;
    let contrast = evidence.history.iter().rev().find_map(|Record { run, .. }| {
        let other = Settings::parse(&run.settings);
        let key = other.0.keys().find(|key| {
            *key != "batch"
                && other != *evidence.settings
                && other.agree_but_for(evidence.settings, &[key])
        })?;
        (run.variant == "stock" && run.status == Status::Ok)
            .then_some((format!("{key}={}", other.0[key]), run.peak_bytes?))
    });
    if let Some((setting, other)) = contrast {
        shows = peak > 5 * other;
        text += &format!(
            " That is {:.1} times the {} with {setting}.",
            peak as f64 / other as f64,
            bytes(other)
        );
    }
    Some((shows, text))
}

fn cache(record: &Record) -> Finding {
    let (peak, run) = (record.run.peak_bytes?, &record.run);
    let (held, what) = match run.reserved_bytes {
        Some(reserved) => (reserved, "the allocator reserves"),
        None => (
            run.process_bytes?.saturating_sub(idle(record)),
            "this backend has no pool, and the process grows by",
        ),
    };
    let text = format!(
        "For stock's peak of {}, {what} {}: {:.1} times as much.",
        bytes(peak),
        bytes(held),
        held as f64 / peak as f64
    );
    Some((held > 2 * peak && held - peak > 32 << 20, text))
}

/// What the program itself takes.
fn idle(record: &Record) -> u64 {
    record
        .phase(0, Phase::Setup)
        .and_then(|row| row.process_bytes?.checked_sub(row.live_bytes?))
        .unwrap_or(0)
}
