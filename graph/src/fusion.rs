//! Consecutive nodes that are one [`Fused`] op.

use crate::graph::{Graph, Node, Value};
use crate::op::{Call, Lean, Part};
use crate::ranked;
use crate::tensor::{Floats, array, cast};
use burn_lean::{Activation, Fused};
use std::ops::Range;

#[derive(Default)]
pub struct Fusion<'a> {
    pub nodes: usize,
    /// What is added to the norm's result.
    residual: Option<Value>,
    /// What a lone activation's result is multiplied by.
    gated: Option<Value>,
    has_norm: bool,
    pool: Option<[&'a [usize]; 3]>,
    activation: Option<Activation>,
}

/// The nodes that `lean` runs as one op.
pub struct Group<'a> {
    pub fusion: Option<Fusion<'a>>,
    /// The activation that a linear layer applies.
    pub folded: Option<Activation>,
    pub nodes: usize,
}

impl<'a> Group<'a> {
    pub const SINGLE: Self = Self { fusion: None, folded: None, nodes: 1 };

    /// From the start of `nodes`. The flags allow gates, and activations that are folded into a matmul.
    pub fn find(
        graph: &'a Graph,
        nodes: Range<usize>,
        last_uses: &[Option<usize>],
        [gates, folds]: [bool; 2],
    ) -> Self {
        let fusion = |nodes: Range<usize>| {
            let found = Fusion::find(graph, nodes.clone(), last_uses)?;
            Some(if gates { found.with_gate(graph, nodes, last_uses) } else { found })
        };
        let is_gate_next =
            || fusion(nodes.start + 1..nodes.end).is_some_and(|next| next.gated.is_some());
        let folded = folds
            .then(|| folded(graph, nodes.clone(), last_uses))
            .flatten()
            .filter(|_| !is_gate_next());
        let fusion = fusion(nodes.clone());
        Self {
            nodes: fusion.as_ref().map_or(1 + folded.iter().len(), |fusion| fusion.nodes),
            fusion,
            folded,
        }
    }
}

/// The other input, if `node` takes `value` and another of the same shape.
fn other_input(graph: &Graph, node: &Node, value: Value) -> Option<Value> {
    let [first, second] = node.inputs[..] else { return None };
    let other = if first == value { second } else { first };
    let is_alike = graph.types.iter().all(|types| types[other].dims == types[value].dims);
    (other != value && node.inputs.contains(&value) && is_alike).then_some(other)
}

/// The activation after the first of `nodes`, if that is a linear layer whose result nothing else reads.
fn folded(graph: &Graph, nodes: Range<usize>, last_uses: &[Option<usize>]) -> Option<Activation> {
    let [linear, next, ..] = &graph.nodes[nodes.clone()] else { return None };
    let result = linear.outputs.start;
    let is_own = next.inputs == [result] && last_uses[result] == Some(nodes.start + 1);
    if !is_own || !matches!(graph.lean(linear), Lean::Projection(_)) {
        return None;
    }
    let fusion = Fusion::find(graph, nodes.start + 1..nodes.end, last_uses)?;
    fusion.activation.filter(|_| fusion.nodes == 1)
}

impl<'a> Fusion<'a> {
    /// The longest run from the start of `nodes` whose inner results nothing else reads.
    pub fn find(
        graph: &'a Graph,
        nodes: Range<usize>,
        last_uses: &[Option<usize>],
    ) -> Option<Self> {
        let (mut fusion, mut previous) = (Self::default(), None);
        for at in nodes {
            let (node, rank) = (&graph.nodes[at], graph.rank(&graph.nodes[at]));
            let term = previous
                .filter(|_| fusion.has_norm && fusion.nodes == 1 && node.op.traits().is_sum)
                .and_then(|value| other_input(graph, node, value));
            let follows =
                |value| (term.is_some() || node.inputs == [value]) && last_uses[value] == Some(at);
            if !previous.is_none_or(follows) {
                break;
            }
            // ReLU alone gives the same before a max-pool as after it.
            let takes_pool = fusion.pool.is_none()
                && fusion.residual.is_none()
                && fusion.activation.is_none_or(|own| own == Activation::Relu);
            match node.op.lean(rank) {
                _ if term.is_some() => fusion.residual = term,
                Lean::Fused(Part::Activation(own))
                    if fusion.activation.is_none()
                        && (fusion.pool.is_none() || own == Activation::Relu) =>
                {
                    fusion.activation = Some(own)
                }
                _ if !(2..=5).contains(&rank) => break,
                Lean::Fused(Part::Norm) if fusion.nodes == 0 => fusion.has_norm = true,
                Lean::Fused(Part::MaxPool(pool)) if takes_pool => fusion.pool = Some(pool),
                _ => break,
            }
            (fusion.nodes, previous) = (fusion.nodes + 1, Some(node.outputs.start));
        }
        (fusion.nodes > 0).then_some(fusion)
    }

    /// Adds the multiplication that follows a lone activation, as in SwiGLU. `nodes` start with the activation.
    fn with_gate(self, graph: &Graph, nodes: Range<usize>, last_uses: &[Option<usize>]) -> Self {
        let [own, next, ..] = &graph.nodes[nodes.clone()] else { return self };
        let is_gate = self.nodes == 1
            && self.activation.is_some()
            && next.op.traits().is_product
            && last_uses[own.outputs.start] == Some(nodes.start + 1);
        match other_input(graph, next, own.outputs.start).filter(|_| is_gate) {
            Some(values) => Self { nodes: 2, gated: Some(values), ..self },
            None => self,
        }
    }

    /// What it reads besides the input of its first node.
    pub fn further_input(&self) -> Option<Value> {
        self.residual.or(self.gated)
    }

    /// Which of its input and its output it keeps for the backward pass.
    pub fn saved(&self, input: Value, output: Value) -> Vec<Value> {
        match (self.has_norm || self.pool.is_some(), self.activation) {
            (true, Some(_)) if self.residual.is_some() => vec![input, output],
            (false, Some(activation)) if activation.keeps_output() => vec![output],
            _ => vec![input],
        }
    }

    /// [`Self::apply`] as a [template](crate::source) of Rust.
    pub fn rust(&self) -> String {
        let activation = self.activation.map(|own| format!("burn_lean::Activation::{own:?}"));
        match &activation {
            Some(activation) if self.gated.is_some() => {
                return format!("{activation}.gate($0, $1)");
            }
            Some(activation) if self.nodes == 1 => return format!("{activation}.forward($0)"),
            _ => {}
        }
        let steps = [
            self.has_norm.then(|| ".norm(&$m)".to_owned()),
            activation.map(|own| format!(".activation({own})")),
            self.pool.map(|[kernel, stride, padding]| {
                format!(".max_pool_with({kernel:?}, {stride:?}, {padding:?})")
            }),
        ];
        let run = if self.residual.is_some() { "forward_adding($0, $1)" } else { "forward($0)" };
        format!("burn_lean::Fused::new(){}.{run}", String::from_iter(steps.into_iter().flatten()))
    }

    /// The call's weights are those of the first node.
    pub fn apply(&self, mut call: Call) -> Floats {
        if let (Some(activation), Some(_)) = (self.activation, self.gated) {
            return activation.gate(call.floats(), call.floats());
        }
        if let (Some(activation), 1) = (self.activation, self.nodes) {
            return activation.forward(call.floats());
        }
        let fused = if self.has_norm { Fused::new().norm(call.module()) } else { Fused::new() };
        let fused = self.activation.into_iter().fold(fused, Fused::activation);
        ranked!(call.input.len(), D in [2 3 4 5] => {
            let pooled = |pool: [&[usize]; 3]| {
                let [kernel, stride, padding] = pool.map(array::<_, { D - 2 }>);
                fused.max_pool_with(kernel, stride, padding)
            };
            let (fused, x) = (self.pool.map_or(fused, pooled), cast(call.floats()));
            if self.residual.is_some() { fused.forward_adding::<D>(x, cast(call.floats())) } else { fused.forward::<D>(x) }
        })
    }
}
