//! Adds up a large net's layers by the module that they are in.

use super::grouped;
use burn_meter::ledger::LayerRow;

const MOST_ROWS: usize = 40;
/// Modules that each have less than this share of the weight go into one row.
const LIGHT_SHARE: f64 = 0.005;

/// Layers that one row of a table stands for.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: String,
    /// Their places, in order.
    pub members: Vec<usize>,
}

impl Group {
    pub fn label(&self) -> String {
        match self.members.len() {
            1 => self.name.clone(),
            count => format!("{} ({count} layers)", self.name),
        }
    }
}

/// The layers under their own names. A run puts a recomputed segment's name, `a to b`, before those of its layers.
pub fn without_segments(layers: &[LayerRow]) -> Vec<LayerRow> {
    let mut segment = "";
    let own = |layer: &'_ LayerRow, segment: &str| {
        let inner = layer.name.strip_prefix(segment).and_then(|rest| rest.strip_prefix('.'));
        inner.filter(|_| !segment.is_empty()).map(str::to_owned)
    };
    let mut renamed = Vec::new();
    for layer in layers {
        let name = own(layer, segment);
        if name.is_none() && layer.name.contains(" to ") {
            segment = &layer.name;
        }
        renamed
            .push(LayerRow { name: name.unwrap_or_else(|| layer.name.clone()), ..layer.clone() });
    }
    renamed
}

/// The modules from the outermost to the layer. A recomputed segment is a part of the module that it starts in.
fn parts(name: &str) -> Vec<&str> {
    let Some((first, _)) = name.split_once(" to ") else { return name.split('.').collect() };
    let mut parts = Vec::from_iter(first.split('.'));
    parts.pop();
    [parts, vec!["recomputed"]].concat()
}

/// With `*` for a number that counts repeats. An unnamed layer is `7:conv2d`, and a repeat of it `7:conv2d#2`.
fn general(part: &str, ignores_all_numbers: bool) -> String {
    let stem = part.trim_end_matches(|c: char| c.is_ascii_digit());
    match part.split_once(':') {
        Some((_, op)) if ignores_all_numbers => op.split('#').next().unwrap_or(op).to_owned(),
        Some(_) => part.split('#').next().unwrap_or(part).to_owned(),
        None if stem != part
            && (ignores_all_numbers || stem.is_empty() || stem.ends_with(['#', '_'])) =>
        {
            format!("{stem}*")
        }
        None => part.to_owned(),
    }
}

/// A row, and how many parts of its layers' names it has. It is `None` for one that cannot be opened.
type Row = (Group, Option<usize>);

struct Tree<'a> {
    names: &'a [&'a str],
    parts: Vec<Vec<&'a str>>,
    weights: &'a [f64],
    light: f64,
}

impl Tree<'_> {
    fn weight(&self, group: &Group) -> f64 {
        group.members.iter().map(|at| self.weights[*at]).sum()
    }

    /// At most `room` rows for what is in a module, of which the last may stand for all the light ones.
    fn opened(&self, module: &Group, depth: usize, room: usize) -> Vec<Row> {
        let inner = |part: &str| {
            if depth == 0 || part.is_empty() {
                module.name.clone() + part
            } else {
                format!("{}.{part}", module.name)
            }
        };
        let split = |ignores_all_numbers: bool| {
            let part = |at: &usize| {
                self.parts[*at]
                    .get(depth)
                    .map_or_else(String::new, |part| general(part, ignores_all_numbers))
            };
            let row = |members: Vec<usize>| match members[..] {
                [only] => (Group { name: self.names[only].to_owned(), members }, None),
                _ => {
                    let is_deeper = members.iter().any(|at| self.parts[*at].len() > depth + 1);
                    (
                        Group { name: inner(&part(&members[0])), members },
                        is_deeper.then_some(depth + 1),
                    )
                }
            };
            let mut rows =
                Vec::from_iter(grouped(module.members.iter().copied(), part).into_iter().map(row));
            rows.sort_by(|a, b| self.weight(&b.0).total_cmp(&self.weight(&a.0)));
            let heavy =
                rows.iter().take_while(|(group, _)| self.weight(group) >= self.light).count();
            (rows, heavy)
        };
        let (mut rows, heavy) = Some(split(false))
            .filter(|(_, heavy)| (1..room).contains(heavy))
            .unwrap_or_else(|| split(true));
        let shown = heavy.min(room - 1);
        if rows.len() > shown + 1 {
            let mut members =
                Vec::from_iter(rows.drain(shown..).flat_map(|(group, _)| group.members));
            members.sort_unstable();
            let name = if depth == 0 {
                "the rest".to_owned()
            } else {
                format!("the rest of {}", module.name)
            };
            rows.push((Group { name, members }, None));
        }
        rows
    }
}

/// The rows of a table of these layers, in the layers' order.
///
/// `depth` levels of modules are shown. Without it, repeated modules are added up, and the heaviest module is opened
/// for as long as the rows fit a screen.
pub fn groups(names: &[&str], weights: &[f64], depth: Option<usize>) -> Vec<Group> {
    let parts = Vec::from_iter(names.iter().map(|name| parts(name)));
    if depth.is_some() || names.len() <= MOST_ROWS {
        let name = |at: &usize| match depth.filter(|depth| *depth < parts[*at].len()) {
            Some(depth) => parts[*at][..depth].join("."),
            None => names[*at].to_owned(),
        };
        return grouped(0..names.len(), name)
            .into_iter()
            .map(|members| Group { name: name(&members[0]), members })
            .collect();
    }
    let tree = Tree { names, parts, weights, light: LIGHT_SHARE * weights.iter().sum::<f64>() };
    let mut rows = tree.opened(
        &Group { name: String::new(), members: (0..names.len()).collect() },
        0,
        MOST_ROWS,
    );
    let heaviest_closed = |rows: &[Row]| {
        let closed = rows
            .iter()
            .enumerate()
            .filter_map(|(at, (group, depth))| Some((at, tree.weight(group), (*depth)?)));
        closed
            .filter(|(_, weight, _)| *weight > 2.0 * tree.light)
            .max_by(|a, b| a.1.total_cmp(&b.1))
    };
    while let Some((at, _, depth)) = heaviest_closed(&rows).filter(|_| rows.len() + 2 < MOST_ROWS) {
        let (module, _) = rows.remove(at);
        let inner = tree.opened(&module, depth, MOST_ROWS - rows.len());
        // A module that holds only light ones stays as it is.
        rows.extend(if matches!(inner[..], [(_, None)]) { vec![(module, None)] } else { inner });
    }
    rows.sort_by_key(|(group, _)| {
        (group.name.starts_with("the rest") && !group.name.contains(" of "), group.members[0])
    });
    rows.into_iter().map(|(group, _)| group).collect()
}

/// Each layer's share of the bytes, and half its share of the time.
pub fn weights(layers: &[LayerRow]) -> Vec<f64> {
    let bytes = |layer: &LayerRow| {
        layer.kept_bytes as f64 + layer.scratch_bytes as f64 / 4.0 + 4.0 * layer.params as f64
    };
    let time =
        |layer: &LayerRow| layer.forward_ms.unwrap_or(0.0) + layer.backward_ms.unwrap_or(0.0);
    let (all_bytes, all_time) = (
        layers.iter().map(bytes).sum::<f64>().max(1.0),
        layers.iter().map(time).sum::<f64>().max(1e-9),
    );
    layers.iter().map(|layer| bytes(layer) / all_bytes + time(layer) / all_time / 2.0).collect()
}

/// One row for each of [`groups`], named by `name`.
pub fn folded(
    layers: &[LayerRow],
    depth: Option<usize>,
    name: fn(&Group) -> String,
) -> Vec<LayerRow> {
    let layers = without_segments(layers);
    let groups =
        groups(&Vec::from_iter(layers.iter().map(|layer| &*layer.name)), &weights(&layers), depth);
    groups
        .iter()
        .map(|group| {
            LayerRow::sum(name(group), &Vec::from_iter(group.members.iter().map(|at| &layers[*at])))
        })
        .collect()
}

#[test]
fn the_module_that_holds_the_memory_is_opened_and_tiny_layers_are_one_row() {
    let layer = |name: String, kept_bytes| LayerRow { name, kept_bytes, ..Default::default() };
    let net = (0..37)
        .map(|at| layer(format!("net.{}.{}", at / 3, ["conv", "norm", "relu"][at % 3]), 1 << 20));
    let layers = Vec::from_iter(net.chain((0..36).map(|at| layer(format!("{}:mul", at + 38), 64))));
    let names = |depth| {
        Vec::from_iter(folded(&layers, depth, Group::label).into_iter().map(|row| row.name))
    };
    assert_eq!(
        names(None),
        [
            "net.*.conv (13 layers)",
            "net.*.norm (12 layers)",
            "net.*.relu (12 layers)",
            "the rest (36 layers)"
        ]
    );
    assert_eq!(
        (&*names(Some(1))[0], &*names(Some(2))[1], names(Some(3)).len()),
        ("net (37 layers)", "net.1 (3 layers)", 73)
    );
}
