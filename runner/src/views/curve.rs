//! Memory against work, over the settings of `lean`.

use burn_repro_model::{Table, text::bytes};

#[derive(serde::Serialize)]
pub struct Point {
    /// `KEY=VALUE`s.
    pub set: String,
    pub peak_bytes: u64,
    /// As a share of a step without recomputation. It is counted from the shapes.
    pub extra_work: Option<f64>,
}

pub fn table(points: &[Point]) -> Table {
    let mut table = Table::new(&["lean with", "peak", "work"]);
    for Point { set, peak_bytes, extra_work } in points {
        let work = extra_work
            .map_or_else(|| "unknown".to_owned(), |share| format!("+{:.0}%", 100.0 * share));
        table.rows.push(vec![set.clone(), bytes(*peak_bytes), work]);
    }
    table
}
