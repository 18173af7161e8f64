//! A net's branches: those that run side by side, and those that never reach the output.

use crate::graph::{Graph, Node, Value};
use crate::types::Element;

impl Graph {
    /// For each node, whether the output or a node that `is_wanted` depends on it.
    fn needed(&self, is_wanted: impl Fn(&Node) -> bool) -> Vec<bool> {
        let (mut is_read, mut is_needed) =
            (vec![false; self.types[0].len()], vec![false; self.nodes.len()]);
        is_read[self.output] = true;
        for (at, node) in self.nodes.iter().enumerate().rev() {
            is_needed[at] = is_wanted(node) || is_read[node.outputs.clone()].contains(&true);
            node.inputs.iter().for_each(|input| is_read[*input] |= is_needed[at]);
        }
        is_needed
    }

    /// A norm that keeps running statistics counts as used.
    fn is_used(&self) -> Vec<bool> {
        self.needed(|node| node.weights.is_some() && node.op.traits().differs_in_training)
    }

    pub(crate) fn used_nodes(&self) -> Vec<usize> {
        self.is_used()
            .into_iter()
            .enumerate()
            .filter_map(|(at, is_used)| is_used.then_some(at))
            .collect()
    }

    /// The same weights and results, and the names of the nodes that it lacks. `None` if every node is used.
    pub fn without_unused(&self) -> Option<(Self, Vec<&str>)> {
        let is_needed = self.is_used();
        let those = |wanted: bool| {
            self.nodes
                .iter()
                .zip(&is_needed)
                .filter(move |(_, is)| **is == wanted)
                .map(|(node, _)| node)
        };
        let names = Vec::from_iter(those(false).map(|node| node.name.as_str()));
        (!names.is_empty())
            .then(|| (Self { nodes: those(true).cloned().collect(), ..self.clone() }, names))
    }

    /// Whether some layer does not wait for the one before it. A skip connection alone is no branch.
    pub fn has_parallel_branches(&self) -> bool {
        let is_float = |value: &Value| self.types[0][*value].element == Element::Float;
        let goes_backward =
            |node: &&Node| node.weights.is_some() || node.inputs.iter().any(is_float);
        let layers = Vec::from_iter(self.nodes.iter().filter(goes_backward));
        let follows =
            |pair: &[&Node]| pair[1].inputs.iter().any(|input| pair[0].outputs.contains(input));
        !layers.windows(2).all(follows)
    }

    /// The last results of tracked branches that share no tracked tensor with the output's graph,
    /// each with its node's name. A backward pass never visits such a graph, so Burn never frees it.
    pub fn stranded(&self) -> Vec<(Value, &str)> {
        if !self.output_has_weights() {
            return Vec::new();
        }
        // Weights that meet in a node are in one graph, which the root of their tree stands for.
        let mut parents = Vec::from_iter(0..self.weights.len());
        let root = |parents: &[usize], mut at: usize| {
            while parents[at] != at {
                at = parents[at];
            }
            at
        };
        let mut graph_of: Vec<Option<usize>> = vec![None; self.types[0].len()];
        for node in &self.nodes {
            let meeting =
                node.inputs.iter().filter_map(|input| graph_of[*input]).chain(self.trained(node));
            let roots = Vec::from_iter(meeting.map(|at| root(&parents, at)));
            let first = roots.iter().copied().min();
            roots.into_iter().for_each(|at| parents[at] = first.unwrap_or(at));
            graph_of[node.outputs.clone()].fill(first.filter(|_| !node.op.traits().stops_gradient));
        }
        let (graph, last_uses) =
            (|value: Value| graph_of[value].map(|at| root(&parents, at)), self.last_uses());
        let is_stranded = |value: Value| {
            last_uses[value].is_none()
                && graph(value).is_some()
                && graph(value) != graph(self.output)
        };
        self.nodes
            .iter()
            .filter(|node| !node.inputs.is_empty())
            .map(|node| (node.outputs.start, node.name.as_str()))
            .filter(|(value, _)| is_stranded(*value))
            .collect()
    }
}
