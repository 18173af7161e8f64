//! The whole numbers in a draft, and the lower values worth trying for one.

use super::draft::Draft;
use std::collections::BTreeSet;
use toml::Value;

/// Their numbers name axes, which are not smaller for being lower.
const AXES: [&str; 8] =
    ["axis", "axes", "dim", "dims", "order", "class_axis", "start_dim", "names"];

fn within<'a>(value: &'a mut Value, all: &mut Vec<&'a mut i64>) {
    match value {
        Value::Integer(number) => all.push(number),
        Value::Array(items) => items.iter_mut().for_each(|item| within(item, all)),
        Value::Table(table) => table.iter_mut().for_each(|(_, item)| within(item, all)),
        _ => {}
    }
}

/// Always in the same order. The input's come first.
pub fn of(draft: &mut Draft) -> Vec<&mut i64> {
    let mut all = Vec::new();
    for table in draft.tables() {
        let is_embedding = table.contains_key("count") || table.contains_key("num_embeddings");
        let sizes =
            table.iter_mut().filter(|(key, _)| is_embedding || !AXES.contains(&key.as_str()));
        sizes.for_each(|(_, value)| within(value, &mut all));
    }
    all
}

/// The draft with the numbers at these places set.
pub fn with(draft: &Draft, places: &[usize], number: i64) -> Draft {
    let mut draft = draft.clone();
    let mut all = of(&mut draft);
    places.iter().for_each(|place| *all[*place] = number);
    draft
}

/// The lowest first. The last is a sixteenth below `number`.
pub fn below(number: i64) -> Vec<i64> {
    let halves = (1..63).map(|power| number >> power);
    let near = (2..=4).map(|power| number - (number >> power));
    let all = BTreeSet::from_iter((0..=8).chain(halves).chain(near).chain([number / 3]));
    all.into_iter().filter(|lower| (0..number).contains(lower)).collect()
}
