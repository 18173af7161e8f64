//! Nodes in the order in which they run, and the type of every tensor between them.

use crate::error::Error;
use crate::op::{Autocast, Lean, Op, Operand, Part, Tuning, WeightSpec};
use crate::saved::Saved;
use crate::source::by_shapes;
use crate::types::{MAX_RANK, Shape, Type, require, show};
use crate::weights::Network;
use burn::module::Module;
use burn::tensor::Device;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// A tensor: the inputs come first, and then each node's outputs.
pub type Value = usize;

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Arc<dyn Op>,
    /// None makes it a constant.
    pub inputs: Vec<Value>,
    /// Values of which it needs only the shape.
    pub like: Vec<Value>,
    pub outputs: Range<Value>,
    /// Its place among the net's weights, which several nodes may share.
    pub weights: Option<usize>,
    /// Its own name, or its number in the file and its op.
    pub name: String,
    /// It computes in `f32` even under mixed precision.
    pub is_outside_autocast: bool,
    pub saved: Saved,
}

impl Node {
    pub fn new(op: Arc<dyn Op>, inputs: Vec<Value>, name: String) -> Self {
        let (like, outputs, weights, is_outside_autocast, saved) = Default::default();
        Self { op, inputs, like, outputs, weights, name, is_outside_autocast, saved }
    }

    /// The type that it computes in under mixed precision.
    pub fn autocast(&self) -> Autocast {
        if self.is_outside_autocast { Autocast::Full } else { self.op.traits().autocast }
    }
}

#[derive(Clone)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub inputs: usize,
    /// For each set of input shapes, every value's type.
    pub types: Vec<Vec<Type>>,
    pub weights: Vec<(Shape, WeightSpec)>,
    /// The values that have names.
    pub names: BTreeMap<Value, String>,
    /// By rank.
    pub(crate) has_convolution: [bool; MAX_RANK + 1],
    /// For each value, whether any weights lie on the way to it.
    pub(crate) comes_from_weights: Vec<bool>,
    /// Whether a backward pass may sum a tensor of four axes over the first, as that of a broadcast does.
    pub(crate) sums_over_batch: bool,
    pub output: Value,
}

impl Graph {
    /// A [template](crate::source) for the shape of a tensor, in both languages.
    pub fn shape_template(&self, value: Value) -> String {
        by_shapes(self.types.iter().map(|types| format!("{:?}", types[value].sizes)))
    }

    /// For each set of input shapes, the types of the node's inputs and then of its first output.
    pub fn types_around(&self, node: &Node) -> Vec<Vec<&Type>> {
        let values = || node.inputs.iter().chain([&node.outputs.start]);
        self.types.iter().map(|types| values().map(|value| &types[*value]).collect()).collect()
    }

    pub(crate) fn new(inputs: Vec<Vec<Type>>) -> Self {
        Self {
            nodes: Vec::new(),
            inputs: inputs[0].len(),
            comes_from_weights: vec![false; inputs[0].len()],
            sums_over_batch: false,
            types: inputs,
            weights: Vec::new(),
            names: BTreeMap::new(),
            has_convolution: Default::default(),
            output: 0,
        }
    }

    /// Appends a node, whose first output becomes the graph's. Unless it names the weights that it
    /// shares, it gets its own.
    pub(crate) fn push(&mut self, mut node: Node) -> Result<&Node, Error> {
        let first = self.types[0].len();
        for types in &mut self.types {
            let operand = |value: &Value| Operand {
                dims: &types[*value].dims,
                sizes: &types[*value].sizes,
                element: types[*value].element,
                name: self.names.get(value).map_or("", String::as_str),
            };
            let operands: Vec<Operand> =
                node.inputs.iter().chain(&node.like).map(operand).collect();
            let outputs = node.op.outputs(&operands)?;
            let spec = node.op.weights(&operands);
            require(spec.is_some() || node.weights.is_none(), || {
                "it has no weights to take from another".into()
            })?;
            if let Some(spec) = spec {
                let (shape, place) =
                    (spec.shape()?, *node.weights.get_or_insert(self.weights.len()));
                match self.weights.get(place) {
                    None => self.weights.push((shape, spec)),
                    Some((_, own)) if own.kind() != spec.kind() => {
                        return Err(format!(
                            "the weights that it names are a {}, and it needs a {}",
                            own.kind(),
                            spec.kind()
                        )
                        .into());
                    }
                    Some((own, _)) if *own == shape => {}
                    Some((own, _)) => {
                        let [own, input, needed] = [
                            &own[..],
                            operands.first().map_or(&[][..], |input| input.dims),
                            &shape,
                        ]
                        .map(show);
                        return Err(format!(
                            "its weight is {own}, but the input {input} needs {needed}"
                        )
                        .into());
                    }
                }
            }
            types.extend(outputs);
        }
        let rank = self.rank(&node);
        self.has_convolution[rank] |= node.op.traits().has_workspace;
        (node.outputs, self.output) = (first..self.types[0].len(), first);
        self.sums_over_batch |= self.broadcasts_over_batch(&node);
        let has_weights = node.weights.is_some()
            || node.inputs.iter().any(|input| self.comes_from_weights[*input]);
        self.comes_from_weights.resize(node.outputs.end, has_weights);
        Ok(self.nodes.push_mut(node))
    }

    fn broadcasts_over_batch(&self, node: &Node) -> bool {
        let is_broadcast = |input: &Type, output: &Type| {
            let lacks_batch = input.dims.len() < 4 || input.dims[0] < output.dims[0];
            output.dims.len() == 4 && lacks_batch && input.elements() < output.elements()
        };
        let mut trained = node.inputs.iter().filter(|input| self.comes_from_weights[**input]);
        trained.any(|input| {
            self.types.iter().any(|types| is_broadcast(&types[*input], &types[node.outputs.start]))
        })
    }

    /// Gives the linear layers adapters, or quantizes them. A net's last one stays as it is, unless it is the only one.
    pub(crate) fn tune(&mut self, tuning: Tuning) -> Result<(), Error> {
        let tuned = Vec::from_iter(
            self.nodes
                .iter()
                .enumerate()
                .filter_map(|(at, node)| Some((at, node.op.tuned(tuning)?))),
        );
        let (last, _) = tuned
            .last()
            .ok_or("`lora` and `quantize` change linear layers, and this net has none")?;
        let head = self.nodes[*last]
            .weights
            .filter(|place| tuned.iter().any(|(at, _)| self.nodes[*at].weights != Some(*place)));
        for (at, op) in tuned {
            let (node, types) = (&mut self.nodes[at], &self.types[0]);
            let (Some(place), Type { dims, sizes, element }) =
                (node.weights.filter(|_| node.weights != head), &types[node.inputs[0]])
            else {
                continue;
            };
            let mut spec = op
                .weights(&[Operand { dims, sizes, element: *element, name: "" }])
                .expect("a linear layer has weights");
            let was_frozen = self.weights[place].1.is_frozen;
            let gets_adapter = op.traits().is_adapter && !node.op.traits().is_adapter;
            spec.is_frozen |= was_frozen && !gets_adapter;
            (self.weights[place], node.op) = ((spec.shape()?, spec), op);
        }
        Ok(())
    }

    pub fn network(&self, device: &Device) -> Network {
        let init = |(_, spec): &(Shape, WeightSpec)| {
            if spec.is_frozen { (spec.init)(device).no_grad() } else { (spec.init)(device) }
        };
        Network { layers: self.weights.iter().map(init).collect() }
    }

    /// Trainable values. Burn initialises weights lazily, so this allocates none.
    pub fn params(&self) -> u64 {
        let trained = self.weights.iter().filter(|(_, spec)| !spec.is_frozen);
        trained.map(|(_, spec)| (spec.init)(&Device::flex()).trainable()).sum()
    }

    /// The place of a node's weights, if they train.
    pub(crate) fn trained(&self, node: &Node) -> Option<usize> {
        node.weights.filter(|at| !self.weights[*at].1.is_frozen)
    }

    pub(crate) fn lean<'a>(&self, node: &'a Node) -> Lean<'a> {
        let rank = self.rank(node);
        let is_needed = node.inputs.first().is_none_or(|input| {
            let mut shapes = self.types.iter().map(|types| &types[*input].dims);
            shapes.any(|dims| node.op.needs_lean_form(dims, self.sums_over_batch))
        });
        if !is_needed || node.op.traits().follows_layout && !self.has_convolution[rank] {
            Lean::Stock
        } else {
            node.op.lean(rank)
        }
    }

    /// Whether `lean` uses the library for this node even where it otherwise keeps Burn's own layers.
    pub fn meets_known_fault(&self, node: &Node) -> bool {
        let traits = node.op.traits();
        // The gradient of a convolution's input is a convolution's output too, and here it has one channel.
        let has_one_channel =
            |input: Value| input >= self.inputs && self.types[0][input].dims[1] == 1;
        traits.has_known_fault || traits.has_workspace && has_one_channel(node.inputs[0])
    }

    pub(crate) fn has_lean_form(&self, node: &Node) -> bool {
        !matches!(self.lean(node), Lean::Stock)
    }

    /// Whether `lean` reads a tensor of this rank through [`burn_lean::layout::branch`] where it is needed again.
    pub fn branches_at(&self, rank: usize) -> bool {
        self.has_convolution[rank]
    }

    /// For each value, the last node that reads it. The output is read after all of them.
    pub fn last_uses(&self) -> Vec<Option<usize>> {
        let mut last = vec![None; self.types[0].len()];
        for (at, node) in self.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|input| last[*input] = Some(at));
        }
        last[self.output] = Some(self.nodes.len());
        last
    }

    /// The values that these nodes get from earlier ones, and those that they leave for later ones.
    pub fn border(&self, nodes: &Range<usize>, last_uses: &[Option<usize>]) -> [Vec<Value>; 2] {
        let own = &self.nodes[nodes.clone()];
        let is_earlier = |value: &Value| *value < own[0].outputs.start;
        let mut read: Vec<Value> =
            own.iter().flat_map(|node| &node.inputs).copied().filter(is_earlier).collect();
        read.sort_unstable();
        read.dedup();
        let written = own.iter().flat_map(|node| node.outputs.clone());
        [read, written.filter(|value| last_uses[*value] >= Some(nodes.end)).collect()]
    }

    /// Of a node's first input.
    pub fn rank(&self, node: &Node) -> usize {
        node.inputs.first().map_or(0, |input| self.types[0][*input].dims.len())
    }

    /// For each node, whether it is or reads a constant in `f32` that has not been converted to the net's type.
    pub fn exact_nodes(&self) -> Vec<bool> {
        let mut is_exact = vec![false; self.types[0].len()];
        let of_node = |node: &Node| {
            let (traits, floats) =
                (node.op.traits(), node.inputs.iter().take(node.op.traits().any_kind_from.max(1)));
            let is_own = traits.is_exact_constant || floats.clone().any(|input| is_exact[*input]);
            is_exact[node.outputs.clone()].fill(is_own && !traits.converts);
            is_own
        };
        self.nodes.iter().map(of_node).collect()
    }

    /// In half precision, an op cannot take both an exact constant and a tensor of the net's type.
    pub(crate) fn check_constants(&self) -> Result<(), Error> {
        let (exact_nodes, mut is_exact) = (self.exact_nodes(), vec![false; self.types[0].len()]);
        for (node, _) in self
            .nodes
            .iter()
            .zip(exact_nodes)
            .filter(|(node, is)| *is && !node.op.traits().converts)
        {
            let mut floats = node.inputs.iter().take(node.op.traits().any_kind_from);
            require(node.weights.is_none() && floats.all(|input| is_exact[*input]), || {
                format!(
                    "`{}` mixes a constant in f32 with half precision; convert the constant with {{ op = \"float\" }}",
                    node.name
                )
            })?;
            is_exact[node.outputs.clone()].fill(true);
        }
        Ok(())
    }

    /// Whether any trained weight lies on the way to the output.
    pub fn output_has_weights(&self) -> bool {
        self.needing_gradients(false)[self.output]
    }

    /// For each value, whether it comes from a trained weight, or with `tracks_input` from the first input.
    pub(crate) fn needing_gradients(&self, tracks_input: bool) -> Vec<bool> {
        let mut needs = Vec::from_iter((0..self.inputs).map(|input| tracks_input && input == 0));
        for node in &self.nodes {
            let is_tracked =
                self.trained(node).is_some() || node.inputs.iter().any(|input| needs[*input]);
            needs.resize(node.outputs.end, is_tracked && !node.op.traits().stops_gradient);
        }
        needs
    }

    pub fn layer_names(&self) -> Vec<&str> {
        self.nodes.iter().map(|node| node.name.as_str()).collect()
    }

    /// The library's items that `lean` uses, each with its nodes.
    pub fn substitutes(&self) -> BTreeMap<&'static str, Vec<usize>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for (at, node) in self.nodes.iter().enumerate() {
            let item = match self.lean(node) {
                Lean::Stock | Lean::Piece("", _) => continue,
                Lean::Fused(Part::Activation(_)) if !self.has_norm_before(node) => "Activation",
                Lean::Fused(_) => "Fused",
                Lean::Own(_) if node.op.traits().has_workspace => "Conv",
                Lean::Own(_) => "layout",
                Lean::Piece(item, _) => item,
                Lean::Projection(_) => "Projection",
            };
            all.entry(item).or_default().push(at);
        }
        all
    }

    fn has_norm_before(&self, node: &Node) -> bool {
        let earlier = self.nodes.partition_point(|other| other.outputs.start <= node.inputs[0]);
        earlier.checked_sub(1).is_some_and(|at| {
            matches!(self.lean(&self.nodes[at]), Lean::Fused(Part::Norm | Part::MaxPool(_)))
        })
    }

    /// Its last node, if that is a matrix that gives the output.
    pub fn head(&self) -> Option<&str> {
        let last = self.nodes.last().filter(|node| node.outputs.start == self.output)?;
        matches!(self.lean(last), Lean::Projection(_)).then_some(&last.name)
    }

    /// Whether the net is deep, each trained weight gets one gradient, and none is a large share of them.
    pub fn is_deep_and_even(&self) -> bool {
        let trained = || self.weights.iter().filter(|(_, spec)| !spec.is_frozen);
        let sizes = || trained().map(|(shape, _)| shape.iter().product::<usize>() as f64);
        self.nodes.len() > 300
            && self.nodes.iter().filter(|node| node.weights.is_some()).count() == self.weights.len()
            && 16.0 * sizes().fold(0.0, f64::max) <= sizes().sum()
            && !self.nodes.iter().any(|node| node.op.traits().stops_gradient)
            && self.without_unused().is_none()
    }

    /// Whether the last weights on the way to the output are a matrix that made its last axis.
    pub(crate) fn ends_in_a_matrix(&self) -> bool {
        let last = self
            .nodes
            .iter()
            .rev()
            .filter(|node| node.outputs.start <= self.output)
            .find_map(|node| node.weights);
        let width = self.types[0][self.output].dims.last();
        last.is_some_and(|at| matches!(&self.weights[at].0[..], [_, out] if Some(out) == width))
    }

    pub fn differs_in_training(&self) -> bool {
        self.nodes.iter().any(|node| node.op.traits().differs_in_training)
    }

    pub fn has_workspace(&self) -> bool {
        self.nodes.iter().any(|node| node.op.traits().has_workspace)
    }
}
