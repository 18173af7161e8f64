//! Holds runs against earlier ones.

use super::summary::{Summary, label, summarise};
use anyhow::{Result, bail};
use burn_meter::{Record, RunRow, Status};
use burn_repro_model::text::{bytes, milliseconds};

#[derive(Default)]
pub struct Findings {
    pub has_regressed: bool,
    pub lines: Vec<String>,
}

/// The finished runs of the same job in the latest invocation that has any.
fn counterpart<'a>(baseline: &'a [Record], run: &RunRow) -> Option<Summary<'a>> {
    let job = |run: &RunRow| (run.scenario.clone(), run.settings.clone(), label(run));
    let wanted = job(run);
    let same = || {
        baseline
            .iter()
            .map(|record| &record.run)
            .filter(|other| other.status == Status::Ok && job(other) == wanted)
    };
    let latest = &same().next_back()?.invocation_id;
    Some(Summary { runs: same().filter(|other| other.invocation_id == *latest).collect() })
}

/// A gate that compares nothing must not pass.
pub fn check_covers<'a>(
    baseline: &[Record],
    mut runs: impl Iterator<Item = &'a RunRow>,
) -> Result<()> {
    match runs.any(|run| counterpart(baseline, run).is_some()) {
        true => Ok(()),
        false => {
            bail!(
                "--baseline has no finished run with the same scenario, sizes, variant and backend"
            )
        }
    }
}

pub fn check(records: &[Record], baseline: &[Record], tolerance: f64) -> Result<Findings> {
    check_covers(baseline, records.iter().map(|record| &record.run))?;
    let mut findings = Findings::default();
    for now in summarise(records) {
        let name = format!("{} {}", now.first().scenario, label(now.first()));
        let Some(before) = counterpart(baseline, now.first()) else {
            findings.lines.push(format!("warning: {name} has no baseline"));
            continue;
        };
        let mut note = |is_worse: bool, text: String| {
            findings.has_regressed |= is_worse;
            findings
                .lines
                .push(format!("{}: {name} {text}", if is_worse { "regression" } else { "ok" }));
        };
        let change = |new: f64, old: f64| format!("{:+.1}%", 100.0 * (new / old - 1.0));
        if let Some(failed) = now.failure() {
            note(true, format!("finished in the baseline, and now ends as {}", failed.status));
        }
        if let [Some(new), Some(old)] =
            [&now, &before].map(|summary| summary.bytes(|run| run.peak_bytes))
        {
            let text = format!(
                "peak {} → {} ({})",
                bytes(old),
                bytes(new),
                change(new as f64, old as f64)
            );
            note(new as f64 > old as f64 * (1.0 + tolerance), text);
        }
        let steps = now.step().zip(before.step());
        let was_busy = steps.is_some_and(|(new, old)| new.was_busy || old.was_busy);
        if let Some((new, old)) = steps.filter(|_| !was_busy) {
            let is_noise = new.is_within_noise_of(&old);
            let (figures, remark) =
                (change(new.median, old.median), if is_noise { ", within the noise" } else { "" });
            let text = format!(
                "step {} → {} ({figures}{remark})",
                milliseconds(old.median),
                milliseconds(new.median)
            );
            note(new.median > old.median * (1.0 + tolerance) && !is_noise, text);
        }
        if was_busy {
            findings.lines.push(format!(
                "warning: the times of {name} are not compared, since {}",
                RunRow::BUSY
            ));
        }
        let [new, old] =
            [now.first(), before.first()].map(|run| (&run.device, run.threads, run.steps));
        if new != old {
            findings.lines.push(format!(
                "warning: the baseline of {name} had other hardware, threads or steps"
            ));
        }
    }
    Ok(findings)
}
