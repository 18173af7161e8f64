//! Do the activations dominate, and does a loop over chunks fail to shrink them?

use crate::FORWARD_LOOP;
use burn_repro_model::text::{bytes, percent};
use burn_repro_model::{Evidence, Verdict};

pub fn judge(evidence: &Evidence) -> Verdict {
    let mut verdict = Verdict::default();
    let kept = |variant| evidence.run(variant).and_then(Evidence::kept_for_backward);
    let peak = |variant| evidence.finished(variant)?.run.peak_bytes;

    if let (Some(kept), Some(peak)) = (kept("stock"), peak("stock")) {
        verdict.outcome = (2 * kept > peak).into();
        verdict.findings.push(format!(
            "stock keeps {} of activations for the backward pass, {} of its {} peak.",
            bytes(kept),
            percent(kept, peak),
            bytes(peak)
        ));
    }
    if let Some(looped) = kept(FORWARD_LOOP.name) {
        let baseline = kept("stock").map(|kept| (kept, "what stock keeps"));
        if let Some((whole, what)) =
            baseline.or(peak(FORWARD_LOOP.name).map(|peak| (peak, "its peak")))
        {
            let holds_most = 2 * looped > whole;
            verdict.outcome = holds_most.into();
            verdict.findings.push(format!(
                "The forward loop keeps {}, {} of {what}{}.",
                bytes(looped),
                percent(looped, whole),
                if holds_most {
                    ": the backward pass still needs every chunk's activations"
                } else {
                    ""
                }
            ));
        }
    }
    verdict.findings.extend(
        kept("lean").map(|kept| format!("lean keeps {}, and recomputes each chunk.", bytes(kept))),
    );
    verdict
}
