//! What each step of `lean` keeps and computes, roughly. It ranks ways of recomputing, and `plan` gives their true peaks.

use crate::fusion::Fusion;
use crate::graph::{Graph, Node, Value};
use crate::op::{Autocast, Lean};
use std::ops::Range;

/// The multiply-adds that take as long as bringing one value from memory and back.
const PER_VALUE: f64 = 25.0;

/// One node, or several that are fused. Sizes are in elements, and work is in multiply-adds.
pub(crate) struct Unit {
    pub nodes: Range<usize>,
    /// What it saves for the backward pass, apart from tensors that a later unit saves too.
    pub kept: f64,
    /// The gradients that pass through it or by it.
    pub passing: f64,
    pub work: f64,
    /// At the end of a segment it does not run again, since its backward pass needs only its inputs.
    pub can_be_unread: bool,
    pub is_tuned: bool,
    /// Recomputed, an embedding's gradient would be a whole table.
    pub must_stay: bool,
}

impl Graph {
    /// The largest that it gets. The loop holds the inputs anyway.
    pub(crate) fn activation_size(&self, value: Value) -> f64 {
        let sizes =
            self.types.iter().filter(|_| value >= self.inputs).map(|types| types[value].elements());
        sizes.max().unwrap_or(0) as f64
    }

    /// The elements that are alive across the start of each node.
    pub(crate) fn crossing(&self) -> Vec<f64> {
        let (last_uses, mut changes) = (self.last_uses(), vec![0.0; self.nodes.len() + 2]);
        for (at, node) in self.nodes.iter().enumerate() {
            for value in node.outputs.clone() {
                changes[at + 1] += self.activation_size(value);
                changes[last_uses[value].unwrap_or(at) + 1] -= self.activation_size(value);
            }
        }
        let running = |total: &mut f64, change: &f64| {
            *total += change;
            Some(*total)
        };
        changes.iter().scan(0.0, running).collect()
    }

    fn work(&self, node: &Node) -> f64 {
        let (types, traits) = (&self.types[0], node.op.traits());
        let (output, size) =
            (&types[node.outputs.start].dims, |value: Value| types[value].elements() as f64);
        let moved =
            node.inputs.iter().copied().chain(node.outputs.clone()).map(size).sum::<f64>() / 2.0;
        let per_output = match (node.weights.map(|at| &self.weights[at].0), node.inputs.get(1)) {
            _ if traits.autocast != Autocast::Half => 0.0,
            (Some(weight), _) => {
                let channels = output[if traits.has_workspace { 1 } else { output.len() - 1 }];
                weight.iter().product::<usize>() as f64 / channels as f64
            }
            // Attention and `matmul` go through the rows of their second operand.
            (None, Some(other)) => {
                2.0 * types[*other].dims.iter().nth_back(1).map_or(1.0, |rows| *rows as f64)
            }
            (None, None) => 0.0,
        };
        PER_VALUE * moved * traits.keeps.max(1) as f64 + per_output * size(node.outputs.start)
    }

    /// The multiply-adds of a forward pass, with its traffic to memory counted as such.
    pub fn forward_work(&self) -> f64 {
        self.nodes.iter().map(|node| self.work(node)).sum()
    }

    pub(crate) fn units(&self) -> Vec<Unit> {
        let (last_uses, crossing, mut start) = (self.last_uses(), self.crossing(), 0);
        let (mut units, mut last_saver) = (Vec::new(), vec![None; self.types[0].len()]);
        while let Some(node) = self.nodes.get(start) {
            let fusion = Fusion::find(self, start..self.nodes.len(), &last_uses);
            let nodes = start..start + fusion.as_ref().map_or(1, |fusion| fusion.nodes);
            let (traits, output) = (node.op.traits(), self.nodes[nodes.end - 1].outputs.start);
            let saved = match &fusion {
                Some(fusion) => fusion.saved(node.inputs[0], output),
                None => node.inputs.iter().copied().take(traits.keeps).collect(),
            };
            saved.iter().for_each(|value| last_saver[*value] = Some(units.len()));
            let (input, form) = (
                node.inputs.first().map_or(0.0, |input| self.activation_size(*input)),
                self.lean(node),
            );
            units.push(Unit {
                kept: if fusion.is_some() {
                    0.0
                } else {
                    traits.keeps.saturating_sub(saved.len()) as f64 * input
                },
                // A head that is fused with its loss never has its whole output.
                passing: crossing[start]
                    + if nodes.end == self.nodes.len() && self.head().is_some() {
                        input
                    } else {
                        self.activation_size(output)
                    },
                // A norm reads its input once more, for the statistics.
                work: self.work(node) * if nodes.len() > 1 { 1.5 } else { 1.0 },
                can_be_unread: traits.has_workspace || matches!(form, Lean::Projection(_)),
                is_tuned: !matches!(form, Lean::Stock),
                must_stay: traits.tokens.is_some() || nodes.end == self.nodes.len(),
                nodes: nodes.clone(),
            });
            start = nodes.end;
        }
        for (value, saver) in last_saver.into_iter().enumerate() {
            saver.into_iter().for_each(|unit| units[unit].kept += self.activation_size(value));
        }
        units
    }
}
