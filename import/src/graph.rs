//! One run's forward pass, as nodes that can be rewritten.

use burn::tensor::DType;
use burn_ir::{IrVisitorMut, OperationIr, ScalarIr, TensorId, TensorIr};
use burn_meter::captured::{Constant, Run, Weight, needed_for};
use serde_json::{Value as Json, json};
use std::collections::{HashMap, HashSet};

/// A tensor's place in [`Graph::values`].
pub type Id = usize;

#[derive(Clone, Debug, Default)]
pub struct Node {
    /// The name of Burn's op, such as `MulScalar`, or in lower case that of a composite op.
    pub kind: String,
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
    /// The op's numbers, which may be infinite.
    pub scalars: Vec<f64>,
    /// Its other fields.
    pub attributes: Json,
}

impl Node {
    pub fn new(kind: &str, inputs: impl Into<Vec<Id>>) -> Self {
        Self {
            kind: kind.to_owned(),
            inputs: inputs.into(),
            attributes: json!({}),
            ..Default::default()
        }
    }

    pub fn with_scalars(self, scalars: impl Into<Vec<f64>>) -> Self {
        Self { scalars: scalars.into(), ..self }
    }

    pub fn with(mut self, key: &str, value: impl Into<Json>) -> Self {
        self.attributes[key] = value.into();
        self
    }

    pub fn flag(&self, key: &str) -> bool {
        self.attributes[key] == true
    }

    /// The whole numbers of an attribute, however they are nested. `path` is as in `options/stride`.
    pub fn numbers(&self, path: &str) -> Vec<usize> {
        fn flattened(value: &Json) -> Vec<usize> {
            match value {
                Json::Array(items) => items.iter().flat_map(flattened).collect(),
                _ => Vec::from_iter(value.as_u64().map(|number| number as usize)),
            }
        }
        self.attributes.pointer(&format!("/{path}")).map(flattened).unwrap_or_default()
    }

    /// Burn calls it `axis` in some ops and `dim` in others.
    pub fn axis(&self) -> usize {
        [self.numbers("axis"), self.numbers("dim")].concat().first().copied().unwrap_or(0)
    }

    /// Whether it only gives other strides to its input.
    pub fn is_view(&self) -> bool {
        matches!(&*self.kind, "Reshape" | "Permute" | "Expand" | "Slice")
    }
}

/// What a tensor is computed from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origins {
    pub weights: bool,
    /// Weights that got a gradient, and weights that train but got none, as behind a `detach`.
    pub trained: bool,
    pub detached: bool,
    /// Anything but weights.
    pub data: bool,
    /// Data whose shape follows a named size, which is a batch and not a fixed table.
    pub batch: bool,
}

impl Origins {
    fn and(self, other: Self) -> Self {
        Self {
            weights: self.weights || other.weights,
            trained: self.trained || other.trained,
            detached: self.detached || other.detached,
            data: self.data || other.data,
            batch: self.batch || other.batch,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Value {
    /// `None` for a tensor that the model never made.
    pub in_trace: Option<TensorId>,
    pub dims: Vec<usize>,
    pub dtype: DType,
    pub origins: Origins,
    /// Its place among the run's weights.
    pub weight: Option<usize>,
    pub constant: Option<Constant>,
    producer: Option<usize>,
    pub readers: usize,
}

pub struct Graph<'a> {
    pub run: &'a Run,
    /// In the order in which they ran. A node that nothing needs any more is `None`.
    pub nodes: Vec<Option<Node>>,
    pub values: Vec<Value>,
    pub output: Id,
    /// Whether the model casts between types of floats.
    pub has_casts: bool,
}

fn forward_ops(run: &Run) -> Vec<&OperationIr> {
    needed_for(run.ops.iter().collect(), [run.loss], &HashSet::new())
}

fn is_leaf(op: &OperationIr) -> bool {
    matches!(op, OperationIr::Init(_)) || op.inputs().next().is_none()
}

/// The shapes of the tensors that the model makes from nothing and that no named size changes.
pub fn shapes_of_leaves_in_every_run(runs: &[Run]) -> HashSet<Vec<usize>> {
    let shapes = |run| -> HashSet<_> {
        forward_ops(run)
            .into_iter()
            .filter(|op| is_leaf(op))
            .flat_map(|op| op.outputs())
            .map(|own| own.shape.to_vec())
            .collect()
    };
    runs.iter().map(shapes).reduce(|common, own| &common & &own).unwrap_or_default()
}

impl<'a> Graph<'a> {
    /// `first` is the trace's first run, which says which weights get gradients.
    pub fn new(run: &'a Run, first: &Run, fixed_shapes: &HashSet<Vec<usize>>) -> Self {
        let mut graph =
            Self { run, nodes: Vec::new(), values: Vec::new(), output: 0, has_casts: false };
        let weights =
            HashMap::<_, _>::from_iter(run.weights.iter().map(|weight| weight.id).zip(0..));
        let constants = HashMap::<_, _>::from_iter(run.constants.iter().copied());
        let mut ids = HashMap::<TensorId, Id>::new();
        let value_of = |values: &mut Vec<Value>, ids: &mut HashMap<_, _>, tensor: &TensorIr| {
            *ids.entry(tensor.id).or_insert_with(|| {
                let (dims, weight) = (tensor.shape.to_vec(), weights.get(&tensor.id).copied());
                let origins = match weight.and_then(|at: usize| first.weights.get(at)) {
                    Some(own) => {
                        let detached =
                            own.is_trainable && first.has_backward && own.gradient.is_none();
                        Origins {
                            weights: true,
                            trained: own.is_trainable && !detached,
                            detached,
                            ..Default::default()
                        }
                    }
                    None => Origins {
                        data: true,
                        batch: !fixed_shapes.contains(&dims),
                        ..Default::default()
                    },
                };
                let (in_trace, dtype, constant) =
                    (Some(tensor.id), tensor.dtype, constants.get(&tensor.id).copied());
                values.push(Value {
                    in_trace,
                    dims,
                    dtype,
                    origins,
                    weight,
                    constant,
                    producer: None,
                    readers: 0,
                });
                values.len() - 1
            })
        };
        for op in forward_ops(run) {
            let inputs = op.inputs().filter(|_| !is_leaf(op));
            let inputs =
                Vec::from_iter(inputs.map(|input| value_of(&mut graph.values, &mut ids, input)));
            let node = Node { inputs, ..described(op) };
            if let (Some(output), "Cast") = (op.outputs().next(), &*node.kind) {
                graph.has_casts |=
                    output.dtype.is_float() && output.dtype != graph.values[node.inputs[0]].dtype;
                ids.insert(output.id, node.inputs[0]);
                continue;
            }
            let outputs =
                op.outputs().map(|output| value_of(&mut graph.values, &mut ids, output)).collect();
            graph.nodes.push(None);
            graph.put(
                graph.nodes.len() - 1,
                in_one_spelling(Node { outputs, ..node }, &graph.values),
            );
        }
        graph.output = ids.get(&run.loss).copied().unwrap_or_default();
        graph.values[graph.output].readers += 1;
        graph
    }

    pub fn producer(&self, value: Id) -> Option<&Node> {
        self.nodes[self.values[value].producer?].as_ref()
    }

    pub fn place_of_producer(&self, value: Id) -> Option<usize> {
        self.values[value].producer
    }

    /// The value's node, if that is of this kind.
    pub fn made_by(&self, value: Id, kind: &str) -> Option<&Node> {
        self.producer(value).filter(|node| node.kind == kind)
    }

    pub fn dims(&self, value: Id) -> &[usize] {
        &self.values[value].dims
    }

    pub fn weight(&self, value: Id) -> Option<&'a Weight> {
        Some(&self.run.weights[self.values[value].weight?])
    }

    /// Whether it is a weight, or computed from weights alone.
    pub fn is_of_weights(&self, value: Id) -> bool {
        let origins = self.values[value].origins;
        origins.weights && !origins.data
    }

    /// The value behind any number of nodes of these kinds.
    pub fn behind(&self, mut value: Id, kinds: &[&str]) -> Id {
        while let Some(node) = self.producer(value).filter(|node| kinds.contains(&&*node.kind)) {
            value = node.inputs[0];
        }
        value
    }

    /// A tensor of the type of `like` that the model never made.
    pub fn new_value(&mut self, like: Id, dims: Vec<usize>) -> Id {
        self.values.push(Value {
            in_trace: None,
            dims,
            producer: None,
            readers: 0,
            ..self.values[like].clone()
        });
        self.values.len() - 1
    }

    /// Puts a node in the place of another, and removes what only the other needed.
    pub fn put(&mut self, at: usize, node: Node) {
        node.inputs.iter().for_each(|input| self.values[*input].readers += 1);
        let origins =
            node.inputs.iter().map(|input| self.values[*input].origins).reduce(Origins::and);
        let mut replaced = Vec::from_iter(self.nodes[at].take());
        for output in &node.outputs {
            let value = &mut self.values[*output];
            value.origins = origins.unwrap_or(value.origins);
            replaced
                .extend(value.producer.replace(at).and_then(|earlier| self.nodes[earlier].take()));
        }
        self.nodes[at] = Some(node);
        self.release(replaced.into_iter().flat_map(|node| node.inputs).collect());
    }

    /// Makes another value the result, and removes the nodes after it.
    pub fn end_at(&mut self, output: Id) {
        self.values[output].readers += 1;
        let earlier = std::mem::replace(&mut self.output, output);
        self.release(vec![earlier]);
    }

    /// Takes one reader from each value.
    fn release(&mut self, mut released: Vec<Id>) {
        while let Some(value) = released.pop() {
            self.values[value].readers -= 1;
            let Some(at) = self.values[value].producer else { continue };
            let is_unread = |node: &mut Node| {
                node.outputs.iter().all(|output| self.values[*output].readers == 0)
            };
            released
                .extend(self.nodes[at].take_if(is_unread).into_iter().flat_map(|node| node.inputs));
        }
    }
}

/// An op's name, scalars and other fields. Burn has some 250 ops in a dozen enums, which all serialize alike.
fn described(op: &OperationIr) -> Node {
    struct Scalars(Vec<f64>);
    impl IrVisitorMut for Scalars {
        fn visit_scalar_mut(&mut self, scalar: &mut ScalarIr) {
            self.0.push(scalar.elem());
        }
    }
    let mut scalars = Scalars(Vec::new());
    op.clone().visit_mut(&mut scalars);
    let variant = |value: Json| match value {
        Json::Object(only) => only.into_iter().next(),
        _ => None,
    };
    let (family, content) = serde_json::to_value(op).ok().and_then(variant).unwrap_or_default();
    let (kind, mut attributes) = match content {
        _ if matches!(op, OperationIr::Init(_) | OperationIr::Custom(_)) => (family, json!({})),
        Json::Array(mut typed) => typed.pop().and_then(variant).unwrap_or_default(),
        content => variant(content).unwrap_or_default(),
    };
    // Of a tensor, only whether it is there matters here.
    let fields = attributes.as_object_mut().into_iter().flat_map(|fields| fields.values_mut());
    fields.filter(|field| field.get("id").is_some()).for_each(|tensor| *tensor = true.into());
    Node { kind, scalars: scalars.0, attributes, ..Default::default() }
}

/// Burn records some ops in several forms, by whether they are tracked or how they were written.
fn in_one_spelling(mut node: Node, values: &[Value]) -> Node {
    if node.kind == "SwapDims" {
        let mut axes = Vec::from_iter(0..values[node.inputs[0]].dims.len());
        axes.swap(node.numbers("dim1")[0], node.numbers("dim2")[0]);
        return Node { kind: "Permute".to_owned(), ..node }.with("axes", axes);
    }
    node.kind = node.kind.trim_end_matches("WithIndices").replace("PowiScalar", "PowfScalar");
    node
}
