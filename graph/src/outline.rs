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
#[derive(Debug, Default)]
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

impl Entry {
    /// A layer with no name goes by its number and its op.
    pub fn plain_name(name: Option<&str>, default: &str) -> String {
        name.unwrap_or(default.split_once(':').map_or(default, |(_, op)| op)).to_owned()
    }
}
