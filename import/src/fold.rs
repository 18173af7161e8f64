//! Finds the modules that repeat, and makes each kind a block whose parameters are what differs between its uses.

use crate::draft::{Draft, Key, Layer, Source};
use crate::names::{Names, numbered_prefixes};
use std::collections::{HashMap, HashSet};
use std::ops::Range;

const LEAST_LAYERS: usize = 3;
/// A parameter must not have the name of a use's key, or hide a word that a key may have as its value.
const RESERVED: [&str; 12] = [
    "op", "name", "from", "repeat", "first", "when", "layers", "same", "uniform", "bilinear",
    "merged", "batched",
];

/// One module's consecutive layers.
#[derive(Clone)]
pub struct Use {
    pub name: String,
    pub layers: Range<usize>,
    /// What the block calls `input`.
    pub entry: Source,
}

pub struct Block {
    pub name: String,
    /// The layers of the first stand for those of all.
    pub uses: Vec<Use>,
    /// Each with the place of a layer within the block, and of one of that layer's keys.
    pub parameters: Vec<(String, [usize; 2])>,
}

impl Use {
    pub fn local_name<'a>(&self, layer: &'a Layer) -> &'a str {
        layer
            .name
            .strip_prefix(&self.name)
            .and_then(|rest| rest.strip_prefix('.'))
            .unwrap_or(&layer.name)
    }

    pub fn key<'a>(&self, draft: &'a Draft, [layer, key]: [usize; 2]) -> &'a Key {
        &draft.layers[self.layers.start + layer].keys[key].1
    }

    /// A block has one result, and its own names must not hide what it reads from outside.
    fn new(
        draft: &Draft,
        name: &str,
        layers: Range<usize>,
        last_readers: &[LastReaders],
    ) -> Option<Self> {
        let (last, own) = (layers.end - 1, &draft.layers[layers.clone()]);
        let is_closed = |at: usize| {
            last_readers[at].inner <= last && (at == last || last_readers[at].result <= last)
        };
        let is_outer = |source: &Source| source.layer().is_none_or(|at| !layers.contains(&at));
        let reads =
            own.iter().flat_map(|layer| &layer.reads).filter(|(key, _)| !is_of_weights(key));
        let tensors =
            Vec::from_iter(reads.flat_map(|(_, sources)| sources).copied().filter(is_outer));
        let entry = *tensors.iter().find(|source| source.layer().is_some()).or(tensors.first())?;
        let found = Self { name: name.to_owned(), layers: layers.clone(), entry };
        let names = HashSet::<_>::from_iter(
            own.iter().map(|layer| found.local_name(layer)).chain(["input"]),
        );
        let is_hidden =
            |source: Source| source != entry && names.contains(source_name(draft, source));
        let hides = own.iter().flat_map(Layer::sources).filter(is_outer).any(is_hidden);
        (layers.len() >= LEAST_LAYERS
            && layers.clone().all(is_closed)
            && names.len() > layers.len()
            && !hides)
            .then_some(found)
    }

    /// The same for uses that differ only in their keys' values.
    fn structure(&self, draft: &Draft) -> String {
        let source =
            |source: &Source| match (*source, source.layer().filter(|at| self.layers.contains(at)))
            {
                (own, _) if own == self.entry => "input".to_owned(),
                (own, Some(at)) => {
                    format!("{} {}", at - self.layers.start, matches!(own, Source::CellOf(_)))
                }
                (own, None) => format!("{own:?}"),
            };
        let describe = |layer: &Layer| {
            let keys = Vec::from_iter(layer.keys.iter().map(|(key, _)| key));
            let reads = Vec::from_iter(
                layer
                    .reads
                    .iter()
                    .map(|(key, sources)| (key, Vec::from_iter(sources.iter().map(source)))),
            );
            format!("{:?}", (self.local_name(layer), layer.op, keys, reads))
        };
        draft.layers[self.layers.clone()].iter().map(describe).collect()
    }
}

fn is_of_weights(key: &str) -> bool {
    matches!(key, "weights" | "tied")
}

pub fn source_name(draft: &Draft, source: Source) -> &str {
    match source {
        Source::Data(at) => &draft.data[at].name,
        Source::Layer(at) | Source::CellOf(at) => &draft.layers[at].name,
    }
}

/// The places of the last layers that read a layer's result, and its weights or cell. A block passes on only a result.
#[derive(Clone, Copy, Default)]
struct LastReaders {
    result: usize,
    inner: usize,
}

fn last_readers(draft: &Draft) -> Vec<LastReaders> {
    let mut all = vec![LastReaders::default(); draft.layers.len()];
    for (at, layer) in draft.layers.iter().enumerate() {
        for (key, source) in
            layer.reads.iter().flat_map(|(key, sources)| sources.iter().map(move |own| (key, own)))
        {
            match *source {
                Source::Layer(read) if !is_of_weights(key) => all[read].result = at,
                Source::Layer(read) | Source::CellOf(read) => all[read].inner = at,
                Source::Data(_) => {}
            }
        }
    }
    all
}

fn block(draft: &Draft, uses: Vec<Use>, names: &mut Names, sizes: &[&str]) -> Block {
    let word = uses[0]
        .name
        .rsplit(|c: char| !c.is_ascii_alphabetic())
        .find(|word| !word.is_empty())
        .unwrap_or("module")
        .to_lowercase();
    let name = names.unique(&format!("{}_block", word.trim_end_matches('s')).replace("block_", ""));
    let (mut taken, mut by_values) = (Names::besides(RESERVED.iter().chain(sizes)), HashMap::new());
    let mut parameters = Vec::new();
    for (at, layer) in draft.layers[uses[0].layers.clone()].iter().enumerate() {
        for (place, (key, first)) in layer.keys.iter().enumerate() {
            let values = Vec::from_iter(uses.iter().map(|own| own.key(draft, [at, place])));
            if values.iter().any(|value| *value != first) {
                let name =
                    by_values.entry(format!("{values:?}")).or_insert_with(|| taken.unique(key));
                parameters.push((name.clone(), [at, place]));
            }
        }
    }
    Block { name, uses, parameters }
}

/// Blocks of the modules at these levels of numbering. Where they nest, the earlier level wins.
fn at_levels(draft: &Draft, levels: [usize; 3], sizes: &[&str]) -> Vec<Block> {
    let (readers, mut is_taken) = (last_readers(draft), vec![false; draft.layers.len()]);
    let mut taken = HashSet::<_>::from_iter(draft.layers.iter().map(|layer| layer.name.as_str()));
    let (mut blocks, mut names) = (Vec::new(), Names::default());
    for level in levels {
        let modules = Vec::from_iter(
            draft.layers.iter().map(|layer| numbered_prefixes(layer.path.as_deref()?).nth(level)),
        );
        let (mut end, mut kinds, mut places) = (0, Vec::<Vec<Use>>::new(), HashMap::new());
        for run in modules.chunk_by(|a, b| a == b) {
            let layers = end..end + run.len();
            end = layers.end;
            let name = run[0]
                .filter(|name| !is_taken[layers.clone()].contains(&true) && !taken.contains(name));
            if let Some(found) = name.and_then(|name| Use::new(draft, name, layers, &readers)) {
                taken.extend(name);
                let kind = *places.entry(found.structure(draft)).or_insert(kinds.len());
                kinds.resize_with(kinds.len().max(kind + 1), Vec::new);
                kinds[kind].push(found);
            }
        }
        for uses in kinds.into_iter().filter(|uses| uses.len() > 1) {
            uses.iter().for_each(|own| is_taken[own.layers.clone()].fill(true));
            blocks.push(block(draft, uses, &mut names, sizes));
        }
    }
    blocks
}

/// The blocks that make the shortest file.
pub fn fold(draft: &Draft, sizes: &[&str]) -> Vec<Block> {
    let lines_saved = |blocks: &Vec<Block>| -> isize {
        let saved = |block: &Block| {
            (block.uses[0].layers.len() * (block.uses.len() - 1)) as isize
                - block.uses.len() as isize
        };
        blocks.iter().map(saved).sum()
    };
    [[2, 1, 0], [1, 0, 2], [0, 1, 2]]
        .map(|levels| at_levels(draft, levels, sizes))
        .into_iter()
        .max_by_key(lines_saved)
        .unwrap_or_default()
}
