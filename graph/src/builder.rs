//! Turns a file's layers into a graph: names, branches and repeats.

use crate::data::Data;
use crate::error::{Error, Place};
use crate::graph::{Graph, Node, Value};
use crate::keys::{Keys, Mistake};
use crate::net::{Draw, Loss};
use crate::op::{Kind, Layer};
use crate::outline::{Content, Entry, Outline, Part};
use crate::saved::Saved;
use crate::size::Size;
use crate::types::{Element, Type, show};
use burn_repro_model::text;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

const MAX_LAYERS: usize = 10_000;
const INPUT: Value = 0;
const TENSOR_KEYS: [&str; 7] = ["with", "mask", "hide", "filter", "bias", "to", "like"];
/// They say where a layer stands, and not what it computes.
const PLACE_KEYS: [&str; 9] =
    ["name", "names", "from", "repeat", "shared", "weights", "tied", "tensors", "inputs_first"];

static KINDS: LazyLock<Vec<(&str, &Kind)>> = LazyLock::new(|| {
    let mut kinds: Vec<_> = inventory::iter::<Kind>().map(|kind| (kind.names, kind)).collect();
    kinds.sort_by_key(|(names, _)| *names);
    kinds
});

/// The names of the file, or of one use of a block.
#[derive(Default)]
struct Scope {
    /// Goes before its layers' names.
    prefix: String,
    values: BTreeMap<String, Value>,
    weights: BTreeMap<String, usize>,
    outline: Outline,
}

pub struct Builder {
    graph: Graph,
    /// The innermost last.
    scopes: Vec<Scope>,
    last_kind: Option<&'static Kind>,
    draws: Vec<Draw>,
    /// Whether the file says how the first input is drawn. If not, that follows from who reads it.
    is_stated: bool,
    /// What tensors of tokens are known to stay below.
    bounds: BTreeMap<Value, Size>,
    /// The first layer that reads the input as floats.
    float_reader: Option<Place>,
    is_frozen: bool,
}

fn element(draw: Draw) -> Element {
    match draw {
        Draw::Normal | Draw::Uniform(_) => Element::Float,
        Draw::Below(_) => Element::Int,
        Draw::Flags => Element::Bool,
    }
}

/// A `repeat` that source can write as a loop. A smaller one leaves no trace there, so its sizes are fixed.
pub fn loop_count(keys: &Keys, repeat: Option<Size>) -> Option<Size> {
    let count = repeat?;
    if count.value() < 2 {
        keys.fix(count);
    }
    repeat.filter(|count| count.value() >= 2)
}

impl Builder {
    /// `below` makes the input integers. In a net that `is_frozen`, weights train only where a layer says so.
    pub fn new(
        shapes: Vec<Vec<Size>>,
        below: Option<Size>,
        data: Vec<Data>,
        is_frozen: bool,
    ) -> Result<Self, Error> {
        let draws = Vec::from_iter(
            [below.map_or(Draw::Normal, Draw::Below)]
                .into_iter()
                .chain(data.iter().map(|data| data.draw)),
        );
        let types = |input: Vec<Size>| {
            let all = [input].into_iter().chain(data.iter().map(|data| data.sizes.clone()));
            all.zip(&draws).map(|(sizes, draw)| Type::new(sizes, element(*draw))).collect()
        };
        let graph = Graph::new(shapes.into_iter().map(types).collect());
        let bound = |(value, draw): (Value, &Draw)| {
            if let Draw::Below(bound) = draw { Some((value, *bound)) } else { None }
        };
        let (bounds, scopes) =
            (draws.iter().enumerate().filter_map(bound).collect(), vec![Scope::default()]);
        let mut builder = Self {
            graph,
            scopes,
            last_kind: None,
            draws,
            is_stated: below.is_some(),
            bounds,
            float_reader: None,
            is_frozen,
        };
        let names = ["input".to_owned()].into_iter().chain(data.into_iter().map(|data| data.name));
        names.enumerate().try_for_each(|(value, name)| builder.name(value, name))?;
        Ok(builder)
    }

    fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the file's own")
    }

    /// Starts a use of a block, in which `input` is the present tensor.
    pub fn enter(&mut self, name: &str, block: &str, arguments: Vec<(String, Size)>) {
        let nodes = self.graph.nodes.len()..0;
        let prefix = format!("{}{name}.", self.scope().prefix);
        self.scopes.push(Scope {
            prefix,
            values: [("input".to_owned(), self.graph.output)].into(),
            outline: Outline { block: block.to_owned(), arguments, nodes, parts: Vec::new() },
            ..Default::default()
        });
    }

    pub fn leave(&mut self, entry: Arc<Entry>) {
        let outline = self.close();
        if !outline.nodes.is_empty() {
            self.scope().outline.parts.push(Part { entry, content: Content::Block(outline) });
        }
    }

    fn close(&mut self) -> Outline {
        let mut outline = self.scopes.pop().expect("a scope is open").outline;
        outline.nodes.end = self.graph.nodes.len();
        outline
    }

    fn entry(&self, mut keys: toml::Table, name: String, names: Vec<String>) -> Entry {
        let mut reads = Vec::new();
        keys.retain(|key, value| {
            let listed = value.as_array().map_or(std::slice::from_ref(&*value), Vec::as_slice);
            let named = || listed.iter().map(|name| self.named(name.as_str()?).ok()).collect();
            let tensors: Option<_> = TENSOR_KEYS.contains(&key).then(named).flatten();
            let is_option = tensors.is_none() && !PLACE_KEYS.contains(&key);
            reads.extend(tensors.map(|tensors| (key.to_owned(), tensors)));
            is_option
        });
        Entry { name, names, keys, reads, repeat: None }
    }

    fn find(
        &self,
        what: &str,
        name: &str,
        table: fn(&Scope) -> &BTreeMap<String, usize>,
    ) -> Result<usize, Error> {
        let unknown = || {
            let known = Vec::from_iter(
                self.scopes.iter().rev().flat_map(|scope| table(scope).keys()).take(60),
            );
            text::unknown(what, name, &known).into()
        };
        self.scopes
            .iter()
            .rev()
            .find_map(|scope| table(scope).get(name).copied())
            .ok_or_else(unknown)
    }

    fn named(&self, name: &str) -> Result<Value, Error> {
        self.find("earlier tensor", name, |scope| &scope.values)
    }

    fn name(&mut self, value: Value, name: String) -> Result<(), Error> {
        self.graph.names.insert(value, name.clone());
        self.scope()
            .values
            .insert(name.clone(), value)
            .map_or(Ok(()), |_| Err(format!("the name `{name}` is already taken").into()))
    }

    /// Makes `from` the present tensor, and gives that a name.
    pub fn pass_on(&mut self, from: Option<&str>, name: Option<String>) -> Result<(), Error> {
        self.graph.output = from.map_or(Ok(self.graph.output), |from| self.named(from))?;
        name.map_or(Ok(()), |name| self.name(self.graph.output, name))
    }

    /// `place` is how messages refer to the layer.
    pub fn add(&mut self, mut keys: Keys, default_name: &str, place: &Place) -> Result<(), Error> {
        let written = keys.evaluated(&[&TENSOR_KEYS[..], &["op"]].concat());
        let (kind, from) = (keys.choice("op", &KINDS), keys.text(&["from"]));
        keys.check().map_err(|(_, cause)| cause)?;
        let kind = kind.ok_or("`op` is missing")?;
        let mut input = from.map_or(Ok(self.graph.output), |from| self.named(&from))?;
        let (dims, names) =
            (self.graph.types[0][input].dims.clone(), keys.names("names").unwrap_or_default());
        let mut layer = Layer {
            keys,
            rank: dims.len(),
            with: Vec::new(),
            like: Vec::new(),
            stated: None,
            names,
            is_source: false,
            weights_of: None,
        };
        let op = (kind.parse)(&mut layer);
        let Layer { mut keys, with, like, stated, names, is_source, weights_of, .. } = layer;
        let (name, repeat) = (keys.text(&["name"]), keys.size(&["repeat"]));
        let (count, repeat) = (loop_count(&keys, repeat), repeat.map_or(1, Size::get));
        let (is_shared, weights_of) = (keys.flag("shared"), weights_of.or(keys.text(&["weights"])));
        // A batch norm has taken `frozen` for its statistics.
        let is_frozen = keys.flag("trainable").map(|is| !is).or(keys.flag("frozen"));
        let is_outside_autocast = keys.flag("autocast") == Some(false);
        let saved = Saved::read(&mut keys);
        keys.finish().map_err(|(_, cause)| cause)?;
        if self.graph.nodes.len() + repeat > MAX_LAYERS {
            return Err(format!("a net may have at most {MAX_LAYERS} layers after repeats").into());
        }
        let find = |names: Vec<String>| {
            names.iter().map(|name| self.named(name)).collect::<Result<Vec<_>, _>>()
        };
        let (with, like) = (find(with)?, find(like)?);
        if let Some((_, size)) = stated.filter(|(axis, size)| dims.get(*axis) != Some(size)) {
            return Err(
                format!("it says that it takes {size}, but its input is {}", show(&dims)).into()
            );
        }

        let own_name =
            format!("{}{}", self.scope().prefix, name.as_deref().unwrap_or(default_name));
        let borrowed = weights_of
            .map(|name| self.find("earlier layer with weights", &name, |scope| &scope.weights))
            .transpose()?;
        let plain_name = Entry::plain_name(name.as_deref(), default_name);
        let entry =
            Arc::new(Entry { repeat: count, ..self.entry(written, plain_name, names.clone()) });
        let (mut weights, mut outputs, mut latest) = (borrowed, 0..0, None);
        for copy in 1..=repeat {
            let name = if repeat > 1 { format!("{own_name}#{copy}") } else { own_name.clone() };
            let node = Node::new(
                op.clone(),
                if is_source { Vec::new() } else { [&[input], &with[..]].concat() },
                name,
            );
            self.check_kinds(&node, place)?;
            let known = self.graph.weights.len();
            let node = self.graph.push(Node {
                like: like.clone(),
                weights,
                is_outside_autocast,
                saved: saved.clone(),
                ..node
            })?;
            (outputs, latest) = (node.outputs.clone(), node.weights);
            let content = Content::Node(self.graph.nodes.len() - 1);
            self.scope().outline.parts.push(Part { entry: entry.clone(), content });
            if (is_shared.is_some() || is_frozen.is_some()) && latest.is_none() {
                return Err(format!(
                    "it has no weights {}",
                    if is_shared.is_some() { "for `shared` to share" } else { "to freeze" }
                )
                .into());
            }
            if let Some((_, spec)) = self.graph.weights.get_mut(known) {
                spec.is_frozen = is_frozen.unwrap_or(self.is_frozen && !op.traits().is_adapter);
            }
            self.bounds.extend(op.traits().makes_tokens.map(|bound| (outputs.start, bound)));
            (input, weights) =
                (outputs.start, borrowed.or(latest.filter(|_| is_shared == Some(true))));
        }
        self.last_kind = Some(kind);
        if !names.is_empty() && names.len() != outputs.len() {
            return Err(format!(
                "`names` has {} entries for {} results",
                names.len(),
                outputs.len()
            )
            .into());
        }
        outputs.zip(names).try_for_each(|(value, name)| self.name(value, name))?;
        self.scope().weights.extend(name.clone().zip(latest));
        self.pass_on(None, name)
    }

    fn check_kinds(&mut self, node: &Node, place: &Place) -> Result<(), Error> {
        let traits = node.op.traits();
        if let Some((count, &input)) = traits.tokens.zip(node.inputs.first()) {
            if input == INPUT && !self.is_stated {
                let bound = *self
                    .bounds
                    .entry(INPUT)
                    .and_modify(|bound| {
                        *bound = std::cmp::min_by_key(*bound, count, |size| size.value())
                    })
                    .or_insert(count);
                self.draws[INPUT] = Draw::Below(bound);
                self.graph.types.iter_mut().for_each(|types| types[INPUT].element = Element::Int);
            }
            return match self.bounds.get(&input) {
                Some(bound) if bound.value() > count.value() => {
                    Err(format!("its tokens are below {}, and it has only {}", bound.value(), count.value()).into())
                },
                Some(_) => Ok(()),
                None => Err("an embedding reads the net's input, whose values are then tokens, or integers from [data] or from `int`".into()),
            };
        }
        for &input in node.inputs.iter().take(traits.any_kind_from) {
            if input == INPUT && !self.is_stated {
                self.float_reader.get_or_insert_with(|| place.clone());
            } else if self.graph.types[0][input].element != Element::Float {
                return Err(
                    "it reads integers or flags; convert them with { op = \"float\" }".into()
                );
            }
        }
        Ok(())
    }

    /// The graph, its outline, and how each of its inputs is drawn.
    pub fn finish(mut self, loss: Loss) -> Result<(Graph, Outline, Vec<Draw>), Mistake> {
        let outline = self.close();
        let Some((kind, last)) = self.last_kind.zip(self.graph.nodes.last()) else {
            return Err(("layers".to_owned(), "`layers` must list at least one layer".into()));
        };
        // Binary cross-entropy is taken from before a final sigmoid, which would saturate.
        if loss == Loss::Bce && kind.names == "sigmoid" && last.outputs.contains(&self.graph.output)
        {
            self.graph.output = last.inputs[0];
        }
        if let Some(place) = self.float_reader.filter(|_| self.draws[INPUT] != Draw::Normal) {
            return Err((
                String::new(),
                Error::InLayer {
                    place,
                    cause: Box::new(
                        "the input holds tokens, which only an embedding can read".into(),
                    ),
                },
            ));
        }
        match self.graph.types[0][self.graph.output].element {
            Element::Float => Ok((self.graph, outline, self.draws)),
            _ => Err(("layers".to_owned(), "the last layer must give floats".into())),
        }
    }
}
