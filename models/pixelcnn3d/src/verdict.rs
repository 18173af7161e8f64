//! Sets the measured bytes beside torchsummary's figure.

use crate::summary::{self, Row};
use burn_repro_model::text::{bytes, count};
use burn_repro_model::{Evidence, Table, Verdict};

fn megabytes(value: f64) -> String {
    let hundredths = (value * 100.0).round();
    if hundredths >= 2f64.powi(53) {
        return format!("{value:.2e} MB");
    }
    format!("{}.{:02} MB", count(hundredths as u64 / 100), hundredths as u64 % 100)
}

fn table(rows: &[Row]) -> Table {
    let mut table = Table::new(&["row", "layer", "output", "params"]);
    for (number, row) in (1..).zip(rows) {
        let shapes: Vec<String> =
            row.outputs.iter().map(|shape| format!("{:?}", &shape[1..]).replace(' ', "")).collect();
        table.rows.push(vec![
            format!("{number}"),
            row.name.clone(),
            shapes.join(" "),
            count(row.params),
        ]);
    }
    table
}

pub fn judge(evidence: &Evidence) -> Verdict {
    let [batch, side, channels, blocks] =
        ["batch", "side", "channels", "blocks"].map(|key| evidence.settings.get(key));
    let rows = summary::rows(side, channels, blocks);
    let totals = summary::totals(&rows);
    let mut verdict = Verdict { table: Some(table(&rows)), ..Default::default() };
    verdict.findings.push(format!(
        "From this table torchsummary prints {}: it multiplies the three shapes in a block's row where it should add \
         their sizes, which gives {}, and the total wraps in a 32-bit integer. Added up properly it is {} per sample.",
        megabytes(totals.as_printed),
        megabytes(totals.unwrapped),
        megabytes(totals.correct)
    ));
    if let Some(peak) = evidence.finished("stock").and_then(|record| record.run.peak_bytes) {
        verdict.findings.push(format!("A whole training step of stock peaks at {}.", bytes(peak)));
        // The claim is a step that needs thousands of times what its layers put out.
        verdict.outcome =
            (peak as f64 / f64::from(1 << 20) > 1000.0 * batch as f64 * totals.correct).into();
    }
    verdict
}
