//! What `verify` found.

use super::{cell, document::Document};
use crate::verify::{Check, F64_TOLERANCE, FLOOR_MULTIPLE, Method, TOLERANCE, Worst};
use burn_repro_model::Table;

pub fn document(title: &str, checks: &[Check]) -> Document {
    let error = |worst: &Worst| {
        if worst.error.is_finite() {
            format!("{:.1e}", worst.error)
        } else {
            "NaN or missing".into()
        }
    };
    let mut table = Table::new(&[
        "against flex/stock",
        "tensors",
        "worst error",
        "limit",
        "in",
        "method",
        "in f64",
        "optimizer",
        "result",
    ]);
    let mut remarks = Vec::new();
    for check in checks {
        let name = format!("{}/{}", check.backend, check.variant);
        table.rows.push(vec![
            name.clone(),
            check.tensors.to_string(),
            cell(check.worst.as_ref(), error),
            cell(check.worst.as_ref(), |worst| format!("{:.1e}", worst.limit)),
            cell(check.worst.as_ref(), |worst| worst.tensor.clone()),
            check.method.to_string(),
            cell(check.worst_in_f64.as_ref(), error),
            cell(check.optimizer.as_ref(), error),
            if check.passed { "passed" } else { "FAILED" }.to_owned(),
        ]);
        remarks.extend(check.is_plain.then(|| format!("{name}: the figures are of Burn's own layers, which a run keeps here; the library's passed too")));
        remarks.extend(check.error.iter().map(|error| format!("{name}: {error}")));
        let in_f64 = check.worst_in_f64.iter().filter(|worst| worst.error > worst.limit);
        remarks.extend(in_f64.map(|worst| format!("{name}: in f64 the worst is {}", worst.tensor)));
    }
    let mut document = Document::default();
    document.heading(title);
    document.table(table);
    document.list(remarks);
    document.paragraph(format!(
        "Errors are each tensor's relative L2, from the same weights and inputs, with dropout off; the worst is the one \
         nearest to its limit. The limit in f32 is {TOLERANCE:e}, for the optimizer on identical gradients too."
    ));
    if checks.iter().any(|check| check.method > Method::F32) {
        document.paragraph(
            "redrawn: rounding flips ReLU and max-pool decisions, so both sides ran again on nudged weights and \
             inputs, and each tensor's least error counts. A mistake would have stayed.",
        );
    }
    if checks.iter().any(|check| check.method >= Method::NoiseFloor) {
        document.paragraph(format!(
            "noise-floor: every draw had flips, so the limit is {FLOOR_MULTIPLE} times how far the nudges typically \
             moved the reference from itself; a tensor that cancels to about zero may differ by its \
             rounding. +f64: also held to {F64_TOLERANCE:e} in f64."
        ));
    }
    if checks.iter().any(|check| !check.passed && check.error.is_none()) {
        document.paragraph(
            "The fault may be Burn's own: 0.22.1 has a wrong gradient for some grouped conv1d, and on a GPU an \
             approximate one for gelu. `shrink --while mismatch` finds the layer.",
        );
    }
    document
}
