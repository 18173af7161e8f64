//! What a checkpoint calls a net's tensors, and how it stores them.

use crate::error::Error;
use crate::graph::{Graph, Node};
use crate::keys::Keys;
use crate::saved::texts;
use crate::size::Sizes;
use burn::tensor::Device;
use std::collections::BTreeMap;
use toml::Value;

/// A file's `[checkpoint]`.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    is_from_burn: bool,
    /// The start of a tensor's name, and what a checkpoint may have in its place. `*` stands for a number.
    /// A key that starts with a dot is instead a later part of the name.
    renamed: BTreeMap<String, String>,
    /// Tensors that a checkpoint may have, and that the net does not use.
    pub unused: Vec<String>,
}

/// One of a layer's tensors.
pub struct SavedTensor {
    /// Its path in the layer's module.
    pub field: String,
    /// How to get it from the stored one, in the words that an exported `weights.rs` reads.
    pub layout: String,
    /// A checkpoint may have it under any of these.
    pub names: Vec<String>,
}

/// The numbers that the stars stand for and the rest of `name`, if it starts with `pattern`.
fn matched<'a>(pattern: &str, name: &'a str) -> Option<(Vec<&'a str>, &'a str)> {
    let (mut pieces, mut numbers) = (pattern.split('*'), Vec::new());
    let mut rest = name.strip_prefix(pieces.next()?)?;
    for piece in pieces {
        let (number, after) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        numbers.push(Some(number).filter(|number| !number.is_empty())?);
        rest = after.strip_prefix(piece)?;
    }
    Some((numbers, rest))
}

/// PyTorch's name and layout for a field of Burn's recurrent layers. It stacks the gates' matrices.
fn of_gate(field: &str, is_lstm: bool) -> Option<(String, String)> {
    let gates: &[&str] =
        if is_lstm { &["input", "forget", "cell", "output"] } else { &["reset", "update", "new"] };
    let (gate, rest) = field.split_once("_gate.")?;
    let (transform, kind) = rest.split_once("_transform.")?;
    let (place, count) = (gates.iter().position(|known| *known == gate)?, gates.len());
    let layout = if kind == "weight" { "transposed" } else { "same" };
    Some((format!("{kind}_{}h_l0", &transform[..1]), format!("{layout} {place} {count}")))
}

impl Checkpoint {
    pub(crate) fn read(table: Option<&Value>, sizes: &Sizes) -> Result<Self, Error> {
        let Some(table) = table else { return Ok(Self::default()) };
        let mut keys = Keys::new(table.as_table().ok_or("[checkpoint] must be a table")?, sizes);
        let checkpoint = Self {
            is_from_burn: keys
                .choice("from", &[("pytorch", false), ("burn", true)])
                .unwrap_or(false),
            renamed: keys
                .read(&["renamed"], "a table of names", |_, value| texts(value))
                .unwrap_or_default(),
            unused: keys.names("unused").unwrap_or_default(),
        };
        keys.finish().map_err(|(_, cause)| format!("in [checkpoint]: {cause}"))?;
        Ok(checkpoint)
    }

    fn other_name(&self, name: &str) -> Option<String> {
        let start = self.with_other_start(name).unwrap_or_else(|| name.to_owned());
        let later_parts = self.renamed.iter().filter(|(old, _)| old.starts_with('.'));
        Some(later_parts.fold(start, |name, (old, new)| name.replace(old, new)))
            .filter(|other| other != name)
    }

    /// By the longest rule that fits.
    fn with_other_start(&self, name: &str) -> Option<String> {
        let fitting = self.renamed.iter().filter_map(|(old, new)| Some((matched(old, name)?, new)));
        let ((numbers, rest), new) = fitting.min_by_key(|((_, rest), _)| rest.len())?;
        Some(numbers.iter().fold(new.clone(), |new, number| new.replacen('*', number, 1)) + rest)
    }

    /// The tensors of a node that has weights.
    pub fn tensors(&self, graph: &Graph, node: &Node) -> Vec<SavedTensor> {
        let Some((_, spec)) = node.weights.map(|place| &graph.weights[place]) else {
            return Vec::new();
        };
        let is_matrix = ["nn.Linear", "Adapted"].contains(&spec.kind());
        let tensor = |field: String| {
            let own = field.strip_prefix("base.").unwrap_or(&field);
            let (usual, layout) = match own {
                "down.weight" => (String::new(), "adapter".to_owned()),
                "up.weight" => (String::new(), "zeros".to_owned()),
                _ if self.is_from_burn => (own.to_owned(), "same".to_owned()),
                "weight" if is_matrix && !node.saved.is_inputs_first => {
                    (own.to_owned(), "transposed".to_owned())
                }
                "gamma" => ("weight".to_owned(), "flattened".to_owned()),
                "beta" => ("bias".to_owned(), "flattened".to_owned()),
                _ => of_gate(own, spec.kind() == "nn.LSTM")
                    .unwrap_or((own.to_owned(), "same".to_owned())),
            };
            // A `parameter` is a tensor itself, and the other layers are modules.
            let is_module = spec.kind() != "Flat";
            let mut names = match (node.saved.names.get(own), node.name.rsplit_once('.')) {
                (Some(name), _) if name.is_empty() => Vec::new(),
                (Some(name), Some((parent, _))) if !name.starts_with('/') => {
                    vec![format!("{parent}.{name}")]
                }
                (Some(name), _) => vec![name.trim_start_matches('/').to_owned()],
                _ if usual.is_empty() => Vec::new(),
                _ if is_module => vec![format!("{}.{usual}", node.name)],
                _ => vec![node.name.clone()],
            };
            names.extend(names.first().and_then(|name| self.other_name(name)));
            // Early checkpoints of BERT and its relatives have Burn's names for a norm's weights.
            if ["gamma", "beta"].contains(&own) && usual != own {
                names.extend(Vec::from_iter(names.iter().filter_map(|name| {
                    Some(format!("{}.{own}", name.strip_suffix(&format!(".{usual}"))?))
                })));
            }
            SavedTensor { field: if is_module { field } else { String::new() }, layout, names }
        };
        (spec.init)(&Device::flex()).fields().into_iter().map(tensor).collect()
    }
}

#[test]
fn the_longest_rule_renames_and_keeps_the_numbers() {
    let rules = [("", "model."), ("layer*.blocks", "layer*"), (".reduce.conv", ".conv1")];
    let checkpoint = Checkpoint {
        renamed: rules.map(|(old, new)| (old.into(), new.into())).into(),
        ..Default::default()
    };
    assert_eq!(
        checkpoint.other_name("layer3.blocks.12.reduce.conv.weight").unwrap(),
        "layer3.12.conv1.weight"
    );
    assert_eq!(checkpoint.other_name("layer.blocks.x").unwrap(), "model.layer.blocks.x");
}
