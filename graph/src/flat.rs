//! A scenario file as one list of layers with plain numbers, which can be edited and written again.

use crate::graph::Value as Tensor;
use crate::net::{Draw, Net};
use crate::outline::{Content, Entry, Outline};
use crate::types::{Element, Type};
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::ops::Range;
use toml::{Table, Value};

#[derive(Clone)]
pub struct Flat {
    /// With `input` and `data`, and without `layers` and `loop`.
    pub top: Table,
    pub loop_keys: Table,
    pub layers: Vec<FlatLayer>,
    /// Those of the net that was unfolded. Edits leave them as they are.
    types: Vec<Type>,
    /// The tensors of `data`.
    data: HashMap<Tensor, String>,
    /// The tensor that `input` stands for.
    input: Tensor,
}

#[derive(Clone)]
pub struct FlatLayer {
    /// The op and its options.
    pub keys: Table,
    /// The keys that name further inputs.
    pub reads: Vec<(String, Vec<Tensor>)>,
    /// `None` if it reads nothing.
    from: Option<Tensor>,
    outputs: Range<Tensor>,
    /// Layers with the same number share their weights.
    weights: Option<usize>,
    is_tied: bool,
    /// Empty unless the file gave it one.
    name: String,
}

fn entries<'a>(outline: &'a Outline, all: &mut Vec<&'a Entry>) {
    for part in &outline.parts {
        match &part.content {
            Content::Node(_) => all.push(&part.entry),
            Content::Block(inner) => entries(inner, all),
        }
    }
}

fn shape(dims: &[usize]) -> Value {
    Vec::from_iter(dims.iter().map(|size| *size as i64)).into()
}

impl Flat {
    pub(crate) fn new(net: &Net, mut top: Table, mut loop_keys: Table) -> Self {
        let (graph, mut all) = (&net.graph, Vec::new());
        entries(&net.outline, &mut all);
        let layers = graph.nodes.iter().zip(all).map(|(node, entry)| FlatLayer {
            keys: entry.keys.clone(),
            reads: entry.reads.clone(),
            from: node.inputs.first().copied(),
            outputs: node.outputs.clone(),
            weights: node.weights,
            is_tied: node.weights.is_some_and(|at| graph.weights[at].1.kind() == "nn.Embedding")
                && node.op.traits().autocast == crate::op::Autocast::Half,
            name: if node.name.contains(':') { String::new() } else { node.name.clone() },
        });
        top.insert("input".into(), shape(&graph.types[0][0].dims));
        if let Some(inputs) = loop_keys.get_mut("inputs") {
            *inputs = Vec::from_iter(graph.types.iter().map(|types| shape(&types[0].dims))).into();
        }
        loop_keys.extend(net.steps.map(|steps| ("steps".to_owned(), steps.into())));
        if let Draw::Below(bound) = net.inputs[0] {
            top.insert("input_below".into(), (bound.get() as i64).into());
        }
        let names = top.get("data").and_then(Value::as_table).into_iter().flat_map(Table::keys);
        let data = (1..).zip(names.cloned()).collect();
        Self {
            top,
            loop_keys,
            layers: layers.collect(),
            types: graph.types[0].clone(),
            data,
            input: 0,
        }
    }

    fn each_read(&mut self, mut change: impl FnMut(&mut Tensor)) {
        for FlatLayer { from, reads, .. } in &mut self.layers {
            let named = reads.iter_mut().flat_map(|(_, tensors)| tensors);
            from.iter_mut().chain(named).for_each(&mut change);
        }
    }

    /// Whatever read one of these layers reads what that layer did.
    pub fn remove(&mut self, layers: Range<usize>) {
        let mut sources = HashMap::new();
        for layer in self.layers.drain(layers) {
            let from = layer.from.unwrap_or(self.input);
            let source = *sources.get(&from).unwrap_or(&from);
            sources.extend(layer.outputs.map(|output| (output, source)));
        }
        self.each_read(|tensor| *tensor = *sources.get(tensor).unwrap_or(tensor));
    }

    /// Drops the layers before this one. What they gave to the rest is fed in, with the same shapes.
    pub fn start_at(&mut self, layer: usize) {
        let first_kept = self.layers[layer].outputs.start;
        let input = self.layers[layer].from.unwrap_or(self.input);
        self.layers.drain(..layer);
        if input != self.input {
            self.top.remove("input_below");
            self.loop_keys.remove("inputs");
            self.top.insert("input".into(), shape(&self.types[input].dims));
            self.input = input;
        }
        let mut earlier = BTreeSet::new();
        self.each_read(|tensor| earlier.extend((*tensor < first_kept).then_some(*tensor)));
        earlier.retain(|tensor| *tensor != input && !self.data.contains_key(tensor));
        for tensor in earlier {
            let (name, Type { dims, element, .. }) =
                (format!("given{tensor}"), &self.types[tensor]);
            let mut entry = Table::from_iter([("shape".to_owned(), shape(dims))]);
            entry.extend((*element != Element::Float).then(|| ("below".to_owned(), 2.into())));
            if let Value::Table(data) = self.top.entry("data").or_insert(Table::new().into()) {
                data.insert(name.clone(), entry.into());
            }
            self.data.insert(tensor, name);
        }
    }

    /// Every layer's keys, with the names that tie them together.
    fn tables(&self) -> Vec<Table> {
        let mut taken = BTreeSet::from_iter(self.data.values().cloned().chain(["input".into()]));
        let mut unique = |wish: &str, op: &str| {
            let numbered = (1..).map(|number| format!("{}:{op}", number + taken.len() - 1));
            let mut all = [wish.to_owned()].into_iter().chain(numbered);
            let name = all.find(|name| !name.is_empty() && !taken.contains(name)).expect("endless");
            taken.insert(name.clone());
            name
        };
        let mut names = self.data.clone();
        names.insert(self.input, "input".into());
        let (mut owners, mut wanted, mut tables) = (HashMap::new(), BTreeSet::new(), Vec::new());
        let mut present = self.input;
        for layer in &self.layers {
            let (mut table, op) =
                (layer.keys.clone(), layer.keys["op"].as_str().unwrap_or("layer"));
            let mut refer = |name: Option<&String>| {
                wanted.extend(name.cloned());
                Value::from(name.map_or("input", String::as_str))
            };
            if let Some(from) = layer.from.filter(|from| *from != present) {
                table.insert("from".into(), refer(names.get(&from)));
            }
            for (key, tensors) in &layer.reads {
                let mut all = Vec::from_iter(tensors.iter().map(|tensor| refer(names.get(tensor))));
                table.insert(key.clone(), if all.len() == 1 { all.remove(0) } else { all.into() });
            }
            let name = unique(&layer.name, op);
            match layer.weights.and_then(|place| owners.get(&place)) {
                Some(owner) => {
                    let key = if layer.is_tied { "tied" } else { "weights" };
                    table.insert(key.into(), refer(Some(owner)));
                }
                None => owners.extend(layer.weights.map(|place| (place, name.clone()))),
            }
            if layer.outputs.len() > 1 {
                let all = Vec::from_iter(layer.outputs.clone().map(|_| unique("", "part")));
                names.extend(layer.outputs.clone().zip(all.clone()));
                table.insert("names".into(), all.into());
            } else {
                names.insert(layer.outputs.start, name.clone());
            }
            table.insert("name".into(), name.into());
            tables.push(table);
            present = layer.outputs.start;
        }
        for (table, layer) in tables.iter_mut().zip(&self.layers) {
            let is_read = table["name"].as_str().is_some_and(|name| wanted.contains(name));
            if layer.name.is_empty() && !is_read {
                table.retain(|key, _| key != "name");
            }
        }
        tables
    }
}

impl fmt::Display for Flat {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (key, value) in &self.top {
            if value.as_table().is_none_or(|table| !table.is_empty()) {
                writeln!(f, "{key} = {value}")?;
            }
        }
        writeln!(f, "layers = [")?;
        self.tables().into_iter().try_for_each(|table| writeln!(f, "  {},", Value::from(table)))?;
        writeln!(f, "]")?;
        if self.loop_keys.is_empty() { Ok(()) } else { write!(f, "\n[loop]\n{}", self.loop_keys) }
    }
}
