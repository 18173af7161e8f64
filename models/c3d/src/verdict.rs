//! Does an algorithm's workspace multiply the peak?

use crate::IM2COL;
use burn_meter::{Record, Status};
use burn_repro_model::text::bytes;
use burn_repro_model::{Evidence, Settings, Verdict};

/// The thread saw the peak grow 9.7 times. Half of that would still be the same problem.
const JUMP: f64 = 5.0;

/// The peak, and the most that was alive between two phases.
fn peak_and_held(record: &Record) -> Option<(u64, u64)> {
    Some((record.run.peak_bytes?, record.phases.iter().filter_map(|row| row.live_bytes).max()?))
}

pub fn judge(evidence: &Evidence) -> Verdict {
    let mut verdict = Verdict::default();
    let stock = evidence.finished("stock").and_then(peak_and_held);
    if let Some((peak, held)) = stock {
        let mut jump = peak as f64 / held as f64;
        verdict.findings.push(format!(
            "stock peaks at {}, {jump:.2} times the {} that it holds between phases; the rest is scratch.",
            bytes(peak),
            bytes(held)
        ));
        if let Some((width, other)) = at_half_or_double_width(evidence) {
            let mut pair = [(evidence.settings.get("width"), peak), (width, other)];
            pair.sort_unstable();
            let [(narrow, before), (wide, after)] = pair;
            let ratio = after as f64 / before as f64;
            verdict.findings.push(format!(
                "From width {narrow} to {wide} the peak goes from {} to {}: {ratio:.2} times.",
                bytes(before),
                bytes(after)
            ));
            jump = jump.max(ratio);
        }
        verdict.outcome = (jump >= JUMP).into();
        if jump < JUMP {
            verdict.findings.push("There is no tenfold jump: that came from an algorithm that the cuDNN of the time picked.".into());
        }
    }
    if let Some((peak, held)) = evidence.finished(IM2COL.name).and_then(peak_and_held) {
        let (base, what) =
            stock.map_or((held, "what it holds between phases"), |(peak, _)| (peak, "stock's"));
        verdict.findings.push(format!(
            "The algorithm alone takes the same model to {} in im2col, {:.2} times {what}.",
            bytes(peak),
            peak as f64 / base as f64
        ));
    }
    verdict
}

/// The latest comparable stock run on the other side of the thread's change.
fn at_half_or_double_width(evidence: &Evidence) -> Option<(usize, u64)> {
    let (own, steps) = (evidence.settings.get("width"), evidence.finished("stock")?.run.steps);
    evidence.history.iter().rev().find_map(|Record { run, .. }| {
        let settings = Settings::parse(&run.settings);
        let width = *settings.0.get("width")? as usize;
        let is_comparable = (run.variant.as_str(), run.status, run.steps)
            == ("stock", Status::Ok, steps)
            && settings.agree_but_for(evidence.settings, &["width"])
            && (width == 2 * own || own == width.saturating_mul(2));
        is_comparable.then_some((width, run.peak_bytes?))
    })
}
