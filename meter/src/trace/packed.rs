//! All of a run's layers in the `layers` column, which has to fit a spreadsheet's cell.

use super::LayerRow;
use std::collections::HashMap;

const MOST_CHARACTERS: usize = 32_000;
/// What a row's figures are taken to need. Only the names decide the folding, so that runs of one net fold alike.
const FIGURE_CHARACTERS: usize = 64;

type Packed = (String, Vec<Vec<usize>>, u64, u64, u64, Option<f64>, Option<f64>, Option<u64>);

/// Adds up the layers whose names are the same in their first `depth` parts, but for numbers.
fn merged(layers: &[LayerRow], depth: usize) -> Vec<LayerRow> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<(String, Vec<&LayerRow>)>::new());
    for layer in layers {
        let general = |part: &str| {
            let part = part.split_once(':').map_or(part, |(_, op)| op);
            match part.trim_end_matches(|c: char| c.is_ascii_digit()) {
                stem if stem.len() < part.len() => format!("{stem}*"),
                stem => stem.to_owned(),
            }
        };
        let name = Vec::from_iter(layer.name.split('.').take(depth).map(general)).join(".");
        let place = *places.entry(name.clone()).or_insert(groups.len());
        groups.extend((place == groups.len()).then_some((name, Vec::new())));
        groups[place].1.push(layer);
    }
    let sum = |(name, layers): (String, Vec<_>)| {
        LayerRow::sum(if depth == 0 { "all layers".into() } else { name }, &layers)
    };
    groups.into_iter().map(sum).collect()
}

/// Several hundred layers stay as they are. More are added up by module, so that no byte or millisecond is lost.
pub(crate) fn pack(layers: &[LayerRow]) -> String {
    let fits = |layers: &Vec<LayerRow>| {
        layers.iter().map(|layer| layer.name.len() + FIGURE_CHARACTERS).sum::<usize>()
            <= MOST_CHARACTERS
    };
    let forms = [usize::MAX, 4, 3, 2, 1, 0].into_iter().map(|depth| merged(layers, depth));
    let rows = [layers.to_vec()].into_iter().chain(forms).find(fits).unwrap_or_default();
    let packed = |mut row: LayerRow| -> Packed {
        row.output_shapes.truncate(1);
        (
            row.name,
            row.output_shapes,
            row.params,
            row.kept_bytes,
            row.scratch_bytes,
            row.forward_ms,
            row.backward_ms,
            row.launches,
        )
    };
    match rows.is_empty() {
        true => String::new(),
        false => {
            serde_json::to_string(&Vec::from_iter(rows.into_iter().map(packed))).unwrap_or_default()
        }
    }
}

/// The layers in a row's `layers` column.
pub fn unpack_layers(text: &str) -> Vec<LayerRow> {
    let row = |(
        name,
        output_shapes,
        params,
        kept_bytes,
        scratch_bytes,
        forward_ms,
        backward_ms,
        launches,
    ): Packed| {
        LayerRow {
            name,
            output_shapes,
            params,
            kept_bytes,
            scratch_bytes,
            forward_ms,
            backward_ms,
            launches,
        }
    };
    serde_json::from_str::<Vec<Packed>>(text).unwrap_or_default().into_iter().map(row).collect()
}

#[test]
fn a_deep_net_fits_a_cell_and_keeps_its_totals() {
    for count in [3, 300, 10_000] {
        let layer = |at: usize| LayerRow {
            name: format!("blocks.{}.{}:conv2d", at / 5, at % 5),
            output_shapes: vec![vec![8, 256, 56, 56]],
            params: 589_824,
            kept_bytes: 25_690_112,
            scratch_bytes: 125_690_112,
            forward_ms: Some(12.125),
            backward_ms: Some(30.5),
            launches: None,
        };
        let layers = Vec::from_iter((0..count).map(layer));
        let (text, totals) = (pack(&layers), |rows: &[LayerRow]| {
            LayerRow::sum(String::new(), &Vec::from_iter(rows))
        });
        let found = unpack_layers(&text);
        assert!(text.len() < 32_767 && totals(&found) == totals(&layers));
        assert_eq!(found == layers, count <= 300);
    }
}
