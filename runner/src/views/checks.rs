//! What `verify` found.

use super::{cell, document::Document};
use crate::verifier::Followed;
use crate::verify::layers::{Layer, readable};
use crate::verify::locate::{Origin, Sign};
use crate::verify::{F64_TOLERANCE, FLOOR_MULTIPLE, Method, TOLERANCE, Worst};
use burn_repro_model::Table;

/// One sentence about where a difference starts.
pub fn origin(Origin { layer, sign, error }: &Origin) -> String {
    let shapes = |all: &[Vec<usize>]| {
        Vec::from_iter(all.iter().map(|shape| format!("{shape:?}"))).join(" and ")
    };
    let from = if layer.input_shapes.is_empty() {
        String::new()
    } else {
        format!(" of {}", shapes(&layer.input_shapes))
    };
    let place = match (&layer.op[..], shapes(&layer.output_shapes)) {
        ("", _) => format!("`{}`", layer.name),
        (op, output) => format!("`{}` ({op}{from}, giving {output})", layer.name),
    };
    let size = match error.filter(|error| error.is_finite()) {
        Some(error) => format!("is off by {error:.1e}"),
        None => "is NaN or missing".to_owned(),
    };
    match sign {
        Sign::Output => {
            format!("The difference starts in the forward pass of {place}, whose output {size}.")
        }
        Sign::InputGradient => format!(
            "The difference starts in the backward pass of {place}: the gradient for its input {size}."
        ),
        Sign::WeightGradient if layer.op.is_empty() => {
            format!(
                "Going backward, the first weights whose gradient differs are those of {place}: it {size}."
            )
        }
        Sign::WeightGradient => format!(
            "The difference starts in the backward pass of {place}: the gradient of its weights {size}."
        ),
        Sign::HiddenByWatching => format!(
            "The difference is gone once the output of {place} is kept, so it comes from running that layer and the next as one."
        ),
        Sign::Crash => format!("It crashes in {place}."),
    }
}

/// Where a failed check's difference starts, and whether fusion is its cause.
pub fn cause(followed: &Followed) -> Vec<String> {
    let fusion = followed.is_from_fusion.map(|is_cause| match is_cause {
        true => "Fusion is the cause: the same build passes with it switched off.".to_owned(),
        false => {
            "Fusion is not the cause: the same build fails with it switched off too.".to_owned()
        }
    });
    followed.origin.iter().map(origin).chain(fusion).collect()
}

/// `layers` give the tensors their names.
pub fn document(title: &str, followed: &[Followed], layers: &[Layer]) -> Document {
    let checks = Vec::from_iter(followed.iter().map(|followed| &followed.check));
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
    for (check, followed) in checks.iter().zip(followed) {
        let name = format!("{}/{}", check.backend, check.variant);
        table.rows.push(vec![
            name.clone(),
            check.tensors.to_string(),
            cell(check.worst.as_ref(), error),
            cell(check.worst.as_ref(), |worst| format!("{:.1e}", worst.limit)),
            cell(check.worst.as_ref(), |worst| readable(&worst.tensor, layers)),
            check.method.to_string(),
            cell(check.worst_in_f64.as_ref(), error),
            cell(check.optimizer.as_ref(), error),
            if check.passed { "passed" } else { "FAILED" }.to_owned(),
        ]);
        remarks.extend(check.is_plain.then(|| format!("{name}: the figures are of Burn's own layers, which a run keeps here; the library's passed too")));
        remarks.extend(check.error.iter().map(|error| format!("{name}: {error}")));
        let in_f64 = check.worst_in_f64.iter().filter(|worst| worst.error > worst.limit);
        remarks.extend(in_f64.map(|worst| {
            format!("{name}: in f64 the worst is {}", readable(&worst.tensor, layers))
        }));
        remarks.extend(
            Some(cause(followed).join(" "))
                .filter(|text| !text.is_empty())
                .map(|text| format!("{name}: {text}")),
        );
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
             approximate one for gelu and wrong reductions of some permuted tensors. `shrink --while mismatch` makes a small file that shows it.",
        );
    }
    document
}
