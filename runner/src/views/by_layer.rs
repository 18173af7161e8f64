//! Memory and time by module, side by side.

use super::{cell, document::Document};
use crate::analysis::by_layer::{Comparison, Gap, saved, time};
use burn_meter::ledger::LayerRow;
use burn_repro_model::Table;
use burn_repro_model::text::{bytes, count, milliseconds};

/// A column's heading, and a layer's cell in it.
type Column = (&'static str, fn(&LayerRow) -> Option<String>);

const COLUMNS: [Column; 5] = [
    ("saved", |layer| Some(bytes(layer.kept_bytes))),
    ("workspace", |layer| Some(bytes(layer.scratch_bytes))),
    ("forward", |layer| layer.forward_ms.map(milliseconds)),
    ("backward", |layer| layer.backward_ms.map(milliseconds)),
    ("launches", |layer| layer.launches.map(count)),
];

fn letter(side: usize) -> char {
    char::from(b'A' + (side % 26) as u8)
}

fn table(Comparison { sides, rows }: &Comparison) -> Table {
    let mut table = Table::new(&["layer"]);
    let columns =
        || COLUMNS.iter().flat_map(|column| (0..sides.len()).map(move |side| (column, side)));
    table
        .header
        .extend(columns().map(|((heading, _), side)| format!("{heading} {}", letter(side))));
    let total = |side: usize| {
        Some(LayerRow::sum(
            String::new(),
            &Vec::from_iter(rows.iter().filter_map(|row| row.figures[side].as_ref())),
        ))
    };
    let totals = Vec::from_iter((0..sides.len()).map(total));
    for (name, figures) in
        rows.iter().map(|row| (&*row.name, &row.figures)).chain([("all", &totals)])
    {
        let cells = columns()
            .map(|((_, show), side)| cell(figures[side].as_ref().and_then(show), |text| text));
        table.rows.push([name.to_owned()].into_iter().chain(cells).collect());
    }
    table
}

/// Names the layers that account for the gap.
pub fn conclusion(comparison: &Comparison) -> String {
    let because = |gap: &Gap| {
        let share = if gap.explained >= gap.amount {
            "all".to_owned()
        } else {
            format!("{:.0}%", 100.0 * gap.explained / gap.amount)
        };
        format!(
            "{share} of it in {}",
            Vec::from_iter(gap.layers.iter().map(|name| format!("`{name}`"))).join(", ")
        )
    };
    let memory = comparison.gap(saved).map(|gap| {
        format!(
            "{} saves {} more for the backward pass than {}, {}",
            gap.high,
            bytes(gap.amount as u64),
            gap.low,
            because(&gap)
        )
    });
    let time = comparison.gap(time).filter(|_| comparison.is_timed()).map(|gap| {
        format!(
            "{} takes {} longer than {}, {}",
            gap.high,
            milliseconds(gap.amount),
            gap.low,
            because(&gap)
        )
    });
    match Vec::from_iter(memory.into_iter().chain(time)).join("; ") {
        _ if comparison.sides.len() < 2 => {
            "There is only one side; name two backends or two variants to compare them.".to_owned()
        }
        gaps if gaps.is_empty() && !comparison.is_timed() => {
            "The saved bytes are within 5% of each other. Not every side has times for its layers."
                .to_owned()
        }
        gaps if gaps.is_empty() => {
            "The saved bytes and the times of all layers together are within 5% of each other."
                .to_owned()
        }
        gaps => gaps + ".",
    }
}

pub fn show(document: &mut Document, comparison: &Comparison) {
    let key = comparison
        .sides
        .iter()
        .enumerate()
        .map(|(side, name)| format!("{} is {name}", letter(side)));
    document.subheading(format!("By layer: {}", Vec::from_iter(key).join(", ")));
    document.table(table(comparison));
    document.paragraph(conclusion(comparison));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::by_layer::Row;

    #[test]
    fn a_side_without_times_is_not_the_faster_one() {
        let between = |times: [Option<f64>; 2]| {
            let figures =
                times.map(|forward_ms| Some(LayerRow { forward_ms, ..Default::default() }));
            conclusion(&Comparison {
                sides: vec!["flex".to_owned(), "wgpu".to_owned()],
                rows: vec![Row { name: "conv".to_owned(), figures: figures.to_vec() }],
            })
        };
        assert!(between([Some(9.0), Some(1.0)]).starts_with("flex takes"));
        assert!(between([Some(9.0), None]).ends_with("Not every side has times for its layers."));
    }
}
