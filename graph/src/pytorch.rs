//! Writes a graph as a PyTorch module. Text from a user's file goes only into comments, escaped.

use crate::graph::{Graph, Value};
use crate::op::Source;
use std::ops::Range;

pub(crate) const PRELUDE: &str = include_str!("prelude.py");

/// Defines `Network(rate, recomputed)`: `rate` may change a dropout's rate, and `recomputed` runs
/// each of `segments`. Its `forward` takes the number of the set of input shapes, and
/// then the inputs. With `leaves_head`, it gives the last layer's input and module in place of running that.
pub fn pytorch_source(graph: &Graph, segments: &[Range<usize>], leaves_head: bool) -> String {
    let mut script = Script { graph, last_uses: graph.last_uses(), text: PRELUDE.to_owned() };
    script.line(0, "\n\nclass Network(nn.Module):");
    script.line(1, "def __init__(self, rate, recomputed):");
    script.line(2, "super().__init__()");
    script.line(2, "self.rate, self.recomputed = rate, recomputed");
    script.line(2, "self.layers = nn.ModuleList([");
    for (_, spec) in &graph.weights {
        script.line(
            3,
            &format!(
                "{}{},",
                spec.pytorch,
                if spec.is_frozen { ".requires_grad_(False)" } else { "" }
            ),
        );
    }
    script.line(2, "])");

    let borders: Vec<_> =
        segments.iter().map(|nodes| graph.border(nodes, &script.last_uses)).collect();
    for (number, (nodes, [read, written])) in segments.iter().zip(&borders).enumerate() {
        script.line(1, &format!("def part{number}(self, shapes, {}):", list(read)));
        script.nodes(nodes);
        script.line(2, &format!("return [{}]", list(written)));
    }
    script.line(
        1,
        &format!("def forward(self, shapes, {}):", list(&Vec::from_iter(0..graph.inputs))),
    );
    script.line(2, "self.device = x0.device");
    let mut start = 0;
    for (number, (nodes, [read, written])) in segments.iter().zip(&borders).enumerate() {
        script.nodes(&(std::mem::replace(&mut start, nodes.end)..nodes.start));
        let call =
            format!("self.recomputed(self, partial(self.part{number}, shapes), {})", list(read));
        script.line(2, &format!("[{}] = {call}", list(written)));
        script.release(read.iter().copied(), nodes.end);
    }
    let head = graph
        .nodes
        .last()
        .filter(|_| leaves_head)
        .and_then(|node| Some((node.inputs[0], node.weights?)));
    script.nodes(&(start..graph.nodes.len() - usize::from(head.is_some())));
    script.line(
        2,
        &match head {
            Some((input, at)) => format!("return x{input}, self.layers[{at}]"),
            None => format!("return x{}", graph.output),
        },
    );
    script.text
}

fn list(values: &[Value]) -> String {
    values.iter().map(|value| format!("x{value}")).collect::<Vec<_>>().join(", ")
}

struct Script<'a> {
    graph: &'a Graph,
    last_uses: Vec<Option<usize>>,
    text: String,
}

impl Script<'_> {
    fn line(&mut self, depth: usize, line: &str) {
        self.text += &format!("{}{line}\n", "    ".repeat(depth));
    }

    /// Deletes those of `values` that no node from `until` on reads.
    fn release(&mut self, values: impl Iterator<Item = Value>, until: usize) {
        let mut spent: Vec<Value> =
            values.filter(|value| self.last_uses[*value] < Some(until)).collect();
        spent.sort_unstable();
        spent.dedup();
        if !spent.is_empty() {
            self.line(2, &format!("del {}", list(&spent)));
        }
    }

    fn nodes(&mut self, nodes: &Range<usize>) {
        let graph = self.graph;
        for (at, node) in nodes.clone().zip(&graph.nodes[nodes.clone()]) {
            let call = Source {
                inputs: node.inputs.iter().map(|input| list(&[*input])).collect(),
                rank: graph.rank(node),
                module: node.weights.map_or_else(String::new, |at| format!("self.layers[{at}]")),
                output: graph.shape_text(node.outputs.start),
                is_twin: true,
            };
            let outputs = list(&Vec::from_iter(node.outputs.clone()));
            self.line(
                2,
                &format!("{outputs} = {}  # {}", node.pytorch(call), node.name.escape_default()),
            );
            self.release(node.inputs.iter().copied().chain(node.outputs.clone()), at + 1);
        }
    }
}
