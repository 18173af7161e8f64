//! How a file wrote its graph: which nodes make up each use of a block, and from which entries.

use crate::graph::Value;
use crate::size::Size;
use std::ops::Range;
use std::sync::Arc;
use toml::Table;

/// The file, or one use of a block.
#[derive(Debug, Default)]
pub struct Outline {
    pub block: String,
    /// The block's parameters that are whole numbers.
    pub arguments: Vec<(String, Size)>,
    pub nodes: Range<usize>,
    pub parts: Vec<Part>,
}

#[derive(Debug)]
pub struct Part {
    /// The copies that `repeat` makes share it.
    pub entry: Arc<Entry>,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    Node(usize),
    Block(Outline),
}

/// One entry of a list of layers.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// Its own, or else its op's or block's.
    pub name: String,
    /// Of its outputs, if it has several.
    pub names: Vec<String>,
    /// The op and its options, with every expression worked out.
    pub keys: Table,
    /// Its `repeat`, where that is 2 or more.
    pub repeat: Option<Size>,
    /// The keys that name tensors.
    pub reads: Vec<(String, Vec<Value>)>,
}

impl Outline {
    fn with_parts(&self, nodes: Range<usize>, parts: Vec<Part>) -> Self {
        Self { block: self.block.clone(), arguments: self.arguments.clone(), nodes, parts }
    }

    /// Every use of a block in it, each before those within it.
    pub fn blocks(&self) -> Vec<&Self> {
        let own = self.parts.iter().filter_map(|part| {
            if let Content::Block(inner) = &part.content { Some(inner) } else { None }
        });
        own.flat_map(|inner| [inner].into_iter().chain(inner.blocks())).collect()
    }

    /// The nodes of each run of two or more blocks that have one name and one length, at the outermost level that has any.
    pub(crate) fn repeats(&self) -> Vec<Vec<Range<usize>>> {
        let blocks = Vec::from_iter(self.parts.iter().map(|part| {
            if let Content::Block(inner) = &part.content { Some(inner) } else { None }
        }));
        let are_alike = |a: &Option<&Self>, b: &Option<&Self>| {
            a.zip(*b).is_some_and(|(a, b)| a.block == b.block && a.nodes.len() == b.nodes.len())
        };
        let runs = blocks.chunk_by(are_alike).flat_map(|run| match run {
            [lone] => lone.map_or_else(Vec::new, Self::repeats),
            _ => vec![run.iter().flatten().map(|block| block.nodes.clone()).collect()],
        });
        runs.collect()
    }

    /// Whether these nodes reach both into it and out of it, without covering it.
    pub fn is_cut_by(&self, nodes: &Range<usize>) -> bool {
        let is_inside = |border: usize| self.nodes.start < border && border < self.nodes.end;
        is_inside(nodes.start) && nodes.end > self.nodes.end
            || is_inside(nodes.end) && nodes.start < self.nodes.start
    }

    /// For a graph that has only these nodes of the present one.
    pub(crate) fn keeping(&self, kept: &[usize]) -> Self {
        let part = |Part { entry, content }: &Part| {
            let content = match content {
                Content::Node(at) => Content::Node(kept.binary_search(at).ok()?),
                Content::Block(inner) => Content::Block(
                    Some(inner.keeping(kept)).filter(|inner| !inner.nodes.is_empty())?,
                ),
            };
            Some(Part { entry: entry.clone(), content })
        };
        let [start, end] = [self.nodes.start, self.nodes.end]
            .map(|border| kept.partition_point(|at| *at < border));
        self.with_parts(start..end, self.parts.iter().filter_map(part).collect())
    }

    /// With the layers of some blocks in the place of those blocks.
    pub(crate) fn opened(&self, is_opened: &dyn Fn(&Self) -> bool) -> Self {
        let mut parts = Vec::new();
        for Part { entry, content } in &self.parts {
            match content {
                Content::Node(at) => {
                    parts.push(Part { entry: entry.clone(), content: Content::Node(*at) })
                }
                Content::Block(inner) if is_opened(inner) => {
                    for copies in inner.opened(is_opened).parts {
                        let name = format!("{}.{}", entry.name, copies.entry.name);
                        parts.push(Part {
                            entry: Arc::new(Entry { name, ..(*copies.entry).clone() }),
                            ..copies
                        });
                    }
                }
                Content::Block(inner) => parts.push(Part {
                    entry: entry.clone(),
                    content: Content::Block(inner.opened(is_opened)),
                }),
            }
        }
        self.with_parts(self.nodes.clone(), parts)
    }
}

impl Entry {
    /// A layer with no name goes by its number and its op.
    pub fn plain_name(name: Option<&str>, default: &str) -> String {
        name.unwrap_or(default.split_once(':').map_or(default, |(_, op)| op)).to_owned()
    }
}
