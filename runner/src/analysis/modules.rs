//! Adds up a large net's layers by the module that they are in.

use super::grouped;
use burn_meter::ledger::LayerRow;

const MOST_ROWS: usize = 40;

/// The first `depth` parts of a name, with `*` for the numbers that count repeats.
fn module(name: &str, depth: usize) -> String {
    let general = |part: &str| match part.split_once(':') {
        // An unnamed layer is `7:conv2d`, and a repeat of it `7:conv2d#2`.
        Some((_, op)) if depth == 0 => op.split('#').next().unwrap_or(op).to_owned(),
        Some(_) => part.split('#').next().unwrap_or(part).to_owned(),
        None if part.ends_with(|c: char| c.is_ascii_digit())
            && (depth == 0 || !part.contains(char::is_alphabetic) || part.contains(['#', '_'])) =>
        {
            format!("{}*", part.trim_end_matches(|c: char| c.is_ascii_digit()))
        }
        None => part.to_owned(),
    };
    Vec::from_iter(name.split('.').take(depth.max(1)).map(general)).join(".")
}

fn sum(name: String, layers: &[&LayerRow]) -> LayerRow {
    if let [only] = layers {
        return (*only).clone();
    }
    let total = |of: fn(&LayerRow) -> u64| {
        layers.iter().map(|layer| of(layer)).fold(0, u64::saturating_add)
    };
    let time = |of: fn(&LayerRow) -> Option<f64>| {
        layers.iter().filter_map(|layer| of(layer)).reduce(|a, b| a + b)
    };
    LayerRow {
        name: format!("{name} ({} layers)", layers.len()),
        output_shapes: layers[layers.len() - 1].output_shapes.clone(),
        params: total(|layer| layer.params),
        kept_bytes: total(|layer| layer.kept_bytes),
        scratch_bytes: layers.iter().map(|layer| layer.scratch_bytes).max().unwrap_or(0),
        forward_ms: time(|layer| layer.forward_ms),
        backward_ms: time(|layer| layer.backward_ms),
    }
}

/// In as much detail as fits. Scratch is the most of any one layer, and the output the last one's.
pub fn folded(layers: &[LayerRow]) -> Vec<LayerRow> {
    if layers.len() <= MOST_ROWS {
        return layers.to_vec();
    }
    let deepest =
        layers.iter().map(|layer| layer.name.split('.').count()).max().unwrap_or(1).min(12);
    let at = |depth: usize| grouped(layers, |layer| module(&layer.name, depth));
    let depth = (1..=deepest).rev().find(|depth| at(*depth).len() <= MOST_ROWS).unwrap_or(0);
    let mut groups = at(depth);
    let rest = groups.split_off(groups.len().min(MOST_ROWS)).concat();
    let rest = (!rest.is_empty()).then(|| sum("the rest".to_owned(), &rest));
    groups.iter().map(|group| sum(module(&group[0].name, depth), group)).chain(rest).collect()
}
