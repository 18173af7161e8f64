//! Turns a file's layers into a graph: names, branches and repeats.

use crate::graph::{Graph, Node, Value};
use crate::keys::{Keys, Mistake};
use crate::net::Loss;
use crate::op::{Kind, Layer};
use crate::types::{Element, Shape, Type, show};
use burn_repro_model::text;
use std::collections::BTreeMap;
use std::sync::LazyLock;

const MAX_LAYERS: usize = 10_000;
const INPUT: Value = 0;

static KINDS: LazyLock<Vec<(&str, &Kind)>> = LazyLock::new(|| {
    let mut kinds: Vec<_> = inventory::iter::<Kind>().map(|kind| (kind.names, kind)).collect();
    kinds.sort_by_key(|(names, _)| *names);
    kinds
});

pub struct Builder {
    graph: Graph,
    values: BTreeMap<String, Value>,
    last_kind: Option<&'static Kind>,
    /// The fewest that any reader of tokens knows.
    tokens: Option<usize>,
    /// The first layer that reads the input as floats.
    float_reader: Option<String>,
}

impl Builder {
    pub fn new(shapes: Vec<Shape>) -> Self {
        let input = |dims| vec![Type { dims, element: Element::Float }];
        let mut graph = Graph::new(shapes.into_iter().map(input).collect());
        graph.names.insert(INPUT, "input".to_owned());
        let values = BTreeMap::from([("input".to_owned(), INPUT)]);
        Self { graph, values, last_kind: None, tokens: None, float_reader: None }
    }

    fn named(&self, name: &str) -> Result<Value, String> {
        let unknown = || text::unknown("earlier tensor", name, &Vec::from_iter(self.values.keys()));
        self.values.get(name).copied().ok_or_else(unknown)
    }

    /// `place` is how messages refer to the layer.
    pub fn add(&mut self, mut keys: Keys, default_name: &str, place: &str) -> Result<(), String> {
        let (kind, from) = (keys.choice("op", &KINDS), keys.text(&["from"]));
        keys.check().map_err(|(_, cause)| cause)?;
        let kind = kind.ok_or("`op` is missing")?;
        let mut input = from.map_or(Ok(self.graph.output), |from| self.named(&from))?;
        let dims = self.graph.types[0][input].dims.clone();
        let mut layer =
            Layer { keys, rank: dims.len(), with: Vec::new(), like: Vec::new(), stated: None };
        let op = (kind.parse)(&mut layer);
        let Layer { mut keys, with, like, stated, .. } = layer;
        let (name, repeat) = (keys.text(&["name"]), keys.size(&["repeat"]).unwrap_or(1));
        let is_shared = keys.flag("shared");
        keys.finish().map_err(|(_, cause)| cause)?;
        if self.graph.nodes.len() + repeat > MAX_LAYERS {
            return Err(format!("a net may have at most {MAX_LAYERS} layers after repeats"));
        }
        let find = |names: Vec<String>| {
            names.iter().map(|name| self.named(name)).collect::<Result<Vec<_>, _>>()
        };
        let (with, like) = (find(with)?, find(like)?);
        if let Some((_, size)) = stated.filter(|(axis, size)| dims.get(*axis) != Some(size)) {
            return Err(format!("it says that it takes {size}, but its input is {}", show(&dims)));
        }

        let (own_name, mut weights) = (name.as_deref().unwrap_or(default_name), None);
        for copy in 1..=repeat {
            let name = if repeat > 1 { format!("{own_name}#{copy}") } else { own_name.to_owned() };
            let node = Node::new(op.clone(), [&[input], &with[..]].concat(), name);
            self.note_reader(&node, place)?;
            let node = self.graph.push(Node { like: like.clone(), weights, ..node })?;
            if is_shared.is_some() && node.weights.is_none() {
                return Err("it has no weights for `shared` to share".into());
            }
            (input, weights) =
                (node.outputs.start, node.weights.filter(|_| is_shared == Some(true)));
        }
        self.last_kind = Some(kind);
        let Some(name) = name else { return Ok(()) };
        self.graph.names.insert(input, name.clone());
        self.values
            .insert(name.clone(), input)
            .map_or(Ok(()), |_| Err(format!("the name `{name}` is already taken")))
    }

    /// The input's type follows from who reads it.
    fn note_reader(&mut self, node: &Node, place: &str) -> Result<(), String> {
        match node.op.traits().tokens {
            Some(_) if node.inputs != [INPUT] => {
                return Err(
                    "an embedding reads the net's input, whose values are then tokens".into()
                );
            }
            Some(count) => {
                self.tokens = Some(self.tokens.map_or(count, |other| other.min(count)));
                self.graph.types.iter_mut().for_each(|types| types[INPUT].element = Element::Int);
            }
            None if node.inputs.contains(&INPUT) => {
                _ = self.float_reader.get_or_insert_with(|| place.to_owned())
            }
            None => {}
        }
        Ok(())
    }

    /// The graph, and the number of tokens if its input is tokens.
    pub fn finish(mut self, loss: Loss) -> Result<(Graph, Option<usize>), Mistake> {
        let Some((kind, last)) = self.last_kind.zip(self.graph.nodes.last()) else {
            return Err(("layers".to_owned(), "`layers` must list at least one layer".to_owned()));
        };
        // Binary cross-entropy is taken from before a final sigmoid, which would saturate.
        if loss == Loss::Bce && kind.names == "sigmoid" {
            self.graph.output = last.inputs[0];
        }
        match self.float_reader.filter(|_| self.tokens.is_some()) {
            Some(place) => Err((
                String::new(),
                format!("{place}: the input holds tokens, which only an embedding can read"),
            )),
            None => Ok((self.graph, self.tokens)),
        }
    }
}
