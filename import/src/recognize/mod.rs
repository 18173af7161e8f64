//! Puts together again what Burn records as many small ops: activations, norms, linear layers, attention, recurrent
//! layers and losses. A file's `stock` runs each as the same small ops, and `lean` needs to know the whole.

mod activations;
mod attention;
mod linear;
pub mod loss;
mod norms;
mod recurrent;

use crate::graph::{Graph, Node};
use crate::pattern::{Match, Pattern};
use std::sync::LazyLock;

/// A pattern, and what takes the place of its root if the match is what it seems.
type Rule = (&'static str, fn(&Match) -> Option<Node>);

static RULES: LazyLock<Vec<(Pattern, Rule)>> = LazyLock::new(|| {
    let all = [activations::RULES, norms::RULES, linear::RULES, attention::RULES].concat();
    all.into_iter().map(|rule| (Pattern::new(rule.0), rule)).collect()
});

/// It goes from the inputs to the loss, so a pattern sees the composite ops that its parts have already become.
pub fn composite_ops(graph: &mut Graph) {
    for at in 0..graph.nodes.len() {
        while let Some(outputs) = graph.nodes[at].as_ref().map(|node| node.outputs.clone()) {
            let apply = |(pattern, (_, replace)): &(Pattern, Rule)| {
                replace(&pattern.find(graph, outputs[0]).filter(Match::is_closed)?)
            };
            let Some(node) = RULES.iter().find_map(apply) else { break };
            graph.put(at, Node { outputs, ..node });
        }
    }
    recurrent::whole_sequences(graph);
}
