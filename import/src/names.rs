//! Names each layer after the model's module that it is in.
//!
//! A trace shows only which modules' weights an op reads. The ops between two such modules are taken to be in the
//! module around both, except that a numbered block keeps the ops that follow its last weight.

use crate::draft::{Draft, Layer};
use std::collections::{HashMap, HashSet};

/// The path up to each of its parts that ends in a number, the outermost first.
pub fn numbered_prefixes(path: &str) -> impl Iterator<Item = &str> {
    prefixes(path).filter(|prefix| prefix.ends_with(|c: char| c.is_ascii_digit()))
}

fn prefixes(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|(at, _)| &path[..at]).chain([path])
}

fn is_within(path: &str, module: &str) -> bool {
    prefixes(path).any(|prefix| prefix == module)
}

/// The path without the number at its end, which the blocks of one sequence share.
fn stem(path: &str) -> &str {
    path.trim_end_matches(|c: char| c.is_ascii_digit())
}

fn give_paths(layers: &mut [Layer]) {
    let known = Vec::from_iter(
        layers.iter().enumerate().filter_map(|(at, layer)| Some((at, layer.path.clone()?))),
    );
    // The ops that ended the latest block of each sequence.
    let mut endings = HashMap::<&str, Vec<&str>>::new();
    for (index, (at, path)) in known.iter().enumerate() {
        let (end, next) =
            known.get(index + 1).map_or((layers.len(), ""), |(end, next)| (*end, next));
        let between = &mut layers[at + 1..end];
        let parent = path.rsplit_once('.').map_or("", |(parent, _)| parent);
        let block = numbered_prefixes(parent).last().filter(|block| !is_within(next, block));
        let ending = block.map_or(0, |block| {
            let ops = between.iter().map(|layer| layer.op);
            if numbered_prefixes(next).any(|other| stem(other) == stem(block)) {
                endings.insert(stem(block), ops.collect());
                return between.len();
            }
            // The last block of a sequence ends as the one before it did.
            ops.zip(endings.get(stem(block)).into_iter().flatten())
                .take_while(|(own, other)| own == *other)
                .count()
        });
        let around = prefixes(parent).filter(|prefix| is_within(next, prefix)).last();
        for (place, layer) in between.iter_mut().enumerate() {
            layer.path = if place < ending { block } else { around }.map(str::to_owned);
        }
    }
}

/// The first of `base`, `base_2`, … that is not taken, which it then is.
#[derive(Default)]
pub struct Names {
    taken: HashSet<String>,
    tried: HashMap<String, usize>,
}

impl Names {
    pub fn besides<T: ToString>(taken: impl IntoIterator<Item = T>) -> Self {
        Self {
            taken: taken.into_iter().map(|name| name.to_string()).collect(),
            ..Default::default()
        }
    }

    pub fn unique(&mut self, base: &str) -> String {
        let tried = self.tried.entry(base.to_owned()).or_default();
        loop {
            *tried += 1;
            let name = if *tried == 1 { base.to_owned() } else { format!("{base}_{tried}") };
            if self.taken.insert(name.clone()) {
                return name;
            }
        }
    }
}

/// A layer with weights has its module's name, and any other adds its op to that.
pub fn give_names(draft: &mut Draft) {
    let has_module = Vec::from_iter(
        draft.layers.iter().map(|layer| layer.path.as_ref().is_some_and(|path| !path.is_empty())),
    );
    give_paths(&mut draft.layers);
    let mut names = Names::besides(["input"]);
    for (layer, _) in draft.layers.iter_mut().zip(&has_module).filter(|(_, has)| **has) {
        layer.name = names.unique(layer.path.as_deref().unwrap_or_default());
    }
    for layer in draft.layers.iter_mut().filter(|layer| layer.name.is_empty()) {
        if let Some(path) = layer.path.as_deref().filter(|path| !path.is_empty()) {
            layer.name = names.unique(&format!("{path}.{}", layer.op));
            // Within a block this name loses its path, and must then not hide one from outside.
            names.taken.insert(layer.name[path.len() + 1..].to_owned());
        }
    }
    for layer in draft.layers.iter_mut().filter(|layer| layer.name.is_empty()) {
        layer.name = names.unique(layer.op);
    }
    "input".clone_into(&mut draft.data[0].name);
    draft.data[1..].iter_mut().for_each(|data| data.name = names.unique(&data.name));
}
