//! Where to cut a net into segments, all but the last of which are recomputed.

use crate::graph::{Graph, Node};
use crate::op::{Lean, Part};
use std::ops::Range;

pub struct Cuts {
    /// Elements that each node keeps for the backward pass, roughly.
    kept: Vec<f64>,
    /// A cut goes before a node that keeps its input anyway, and never before a batch norm.
    is_boundary: Vec<bool>,
    /// Elements that are alive across the start of each node.
    crossing: Vec<f64>,
    weights: f64,
}

impl Cuts {
    pub fn new(graph: &Graph) -> Self {
        let size = |value: usize| {
            graph.types.iter().map(|types| types[value].elements()).max().unwrap_or(0) as f64
        };
        let (last_uses, mut changes) = (graph.last_uses(), vec![0.0; graph.nodes.len() + 2]);
        for (at, node) in graph.nodes.iter().enumerate() {
            for value in node.outputs.clone() {
                changes[at + 1] += size(value);
                changes[last_uses[value].unwrap_or(at) + 1] -= size(value);
            }
        }
        let running = |total: &mut f64, change: &f64| {
            *total += change;
            Some(*total)
        };
        let kept = |node: &Node| {
            node.op.traits().keeps as f64 * node.inputs.first().map_or(0.0, |input| size(*input))
        };
        let is_boundary = |node: &Node| {
            node.op.traits().keeps > 0 && !matches!(graph.lean(node), Lean::Fused(Part::Norm))
        };
        Self {
            kept: graph.nodes.iter().map(kept).collect(),
            is_boundary: graph.nodes.iter().map(is_boundary).collect(),
            crossing: changes.iter().scan(0.0, running).collect(),
            weights: graph
                .weights
                .iter()
                .map(|(shape, _)| shape.iter().product::<usize>() as f64)
                .sum(),
        }
    }

    /// More than this many never save more.
    pub fn most_useful(&self) -> usize {
        2 * self.kept.iter().filter(|kept| **kept > 0.0).count().isqrt()
    }

    /// At most `checkpoints + 1` segments that keep about as much each.
    pub fn segments(&self, checkpoints: usize) -> Vec<Range<usize>> {
        let share = self.kept.iter().sum::<f64>() / (checkpoints + 1) as f64;
        let (mut starts, mut total) = (vec![0], 0.0);
        for (at, kept) in self.kept.iter().enumerate() {
            if at > 0
                && self.is_boundary[at]
                && starts.len() <= checkpoints
                && total + kept / 2.0 > share * starts.len() as f64
            {
                starts.push(at);
            }
            total += kept;
        }
        starts
            .iter()
            .zip(starts.iter().skip(1).chain([&self.kept.len()]))
            .map(|(start, end)| *start..*end)
            .collect()
    }

    /// The number that keeps least, where activations outweigh the weights and their state and
    /// recomputing saves a quarter of them.
    pub fn worthwhile(&self) -> usize {
        let held = |checkpoints: usize| {
            let (mut boundaries, mut most) = (0.0, 0.0f64);
            for segment in self.segments(checkpoints) {
                boundaries += self.crossing[segment.start];
                most = most.max(boundaries + self.kept[segment].iter().sum::<f64>());
            }
            most
        };
        let best =
            (0..=self.most_useful()).min_by(|a, b| held(*a).total_cmp(&held(*b))).unwrap_or(0);
        let matters = held(0) > 4.0 * self.weights && held(0) > f64::from(1 << 18);
        if matters && held(best) < 0.75 * held(0) { best } else { 0 }
    }
}
