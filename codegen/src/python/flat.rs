//! Lays a net out as one module, for the PyTorch reference.
//!
//! That differs from a module for each block in three ways that a measurement needs. A tensor is deleted after its last
//! use, where a block's caller would hold it. A recomputed segment may cross the borders of blocks. And the weights are
//! in one list, under the names that Burn's have in `verify`.

use super::modules::{node_source, weights};
use crate::modules::{Body, Field, Layout, Line, Member, Module, Takes};
use crate::template::{Token, filled};
use burn_repro_graph::{Graph, Segment, Value};
use std::collections::BTreeSet;
use std::ops::Range;

/// With `leaves_head`, the forward function gives the last layer's input and module in place of running that layer.
/// With `names_layers`, each node goes through `layers`, under its entry of `NAMES`.
pub fn layout(
    graph: &Graph,
    segments: &[Segment],
    leaves_head: bool,
    names_layers: bool,
) -> Layout {
    let mut writer = Writer {
        graph,
        last_uses: graph.last_uses(),
        fields: Vec::new(),
        parts: Vec::new(),
        names_layers,
    };
    let all = Vec::from_iter((0..graph.weights.len()).map(|place| weights(graph, place)));
    writer.add_field("layers".to_owned(), format!("nn.ModuleList([{}])", all.join(", ")));

    let head = graph
        .nodes
        .last()
        .filter(|_| leaves_head)
        .and_then(|node| Some((node.inputs[0], node.weights?)));
    let lines = writer.through(0..graph.nodes.len() - usize::from(head.is_some()), segments);
    let results = match head {
        Some((input, place)) => vec![variable(input), format!("self.layers[{place}]")],
        None => vec![variable(graph.output)],
    };
    let inputs = Vec::from_iter(0..graph.inputs);
    let body = writer.body(&inputs, lines, results);
    let net = Module {
        name: "Net".to_owned(),
        sizes: Vec::new(),
        fields: writer.fields,
        body,
        parts: writer.parts,
    };
    Layout { modules: vec![net], inputs, context: vec!["shapes".to_owned()], ..Layout::default() }
}

fn variable(value: Value) -> String {
    format!("x{value}")
}

fn variables(values: impl IntoIterator<Item = Value>) -> Vec<String> {
    values.into_iter().map(variable).collect()
}

struct Writer<'a> {
    graph: &'a Graph,
    last_uses: Vec<Option<usize>>,
    fields: Vec<(Field, Option<String>)>,
    parts: Vec<(String, Body)>,
    names_layers: bool,
}

impl Writer<'_> {
    fn add_field(&mut self, name: String, init: String) {
        self.fields.push((
            Field { name, member: Member { kind: "nn.Module".to_owned(), init }, count: None },
            None,
        ));
    }

    fn body(&self, inputs: &[Value], lines: Vec<Line>, results: Vec<String>) -> Body {
        let typed = |value: &Value| {
            let of = &self.graph.types[0][*value];
            (variable(*value), Takes::Tensor(of.dims.len(), of.element))
        };
        let parameters =
            inputs.iter().map(typed).chain([("shapes".to_owned(), Takes::Context)]).collect();
        // Python's printer does not look at the results' types.
        Body {
            parameters,
            lines,
            results: results.into_iter().map(|name| (name, Takes::Context)).collect(),
        }
    }

    /// Deletes those of `values` that no node from `until` on reads.
    fn release(&self, values: impl Iterator<Item = Value>, until: usize) -> Vec<Line> {
        let spent =
            BTreeSet::from_iter(values.filter(|value| self.last_uses[*value] < Some(until)));
        spent.into_iter().map(|value| Line::new(vec!["_".to_owned()], variable(value))).collect()
    }

    /// The lines of `nodes`, of which the `segments` become methods that are recomputed.
    fn through(&mut self, nodes: Range<usize>, segments: &[Segment]) -> Vec<Line> {
        let mut lines = Vec::new();
        for (nodes, segment) in Segment::stretches(segments, nodes) {
            let Some(Segment { inner, .. }) = segment else {
                lines.extend(self.nodes(nodes));
                continue;
            };
            let (own, [read, written]) =
                (self.through(nodes.clone(), inner), self.graph.border(&nodes, &self.last_uses));
            let (name, arguments) = (
                format!("part{}", self.parts.len()),
                String::from_iter(read.iter().map(|value| format!("{}, ", variable(*value)))),
            );
            let mut code = format!("recomputed(self, self.{name}, {arguments}shapes)");
            if self.names_layers {
                let (first, last) = (nodes.start, nodes.end - 1);
                code = format!(
                    "layers.segment(NAMES[{first}] + \" to \" + NAMES[{last}], lambda: {code})"
                );
            }
            lines.push(Line::new(variables(written.iter().copied()), code));
            lines.extend(self.release(read.iter().copied(), nodes.end));
            self.parts.push((name, self.body(&read, own, variables(written))));
        }
        lines
    }

    fn nodes(&mut self, nodes: Range<usize>) -> Vec<Line> {
        let (graph, mut lines) = (self.graph, Vec::new());
        for (at, node) in nodes.clone().zip(&graph.nodes[nodes]) {
            let source = node_source(graph, node);
            let module = node.weights.map_or_else(
                || format!("self.random{at}"),
                |place| format!("self.layers[{place}]"),
            );
            if let Some(member) = source.member.filter(|_| node.weights.is_none()) {
                self.add_field(format!("random{at}"), member.init);
            }
            let mut code = filled(&source.code, |token| match token {
                Token::Input(input) if self.names_layers => Some(format!("given[{input}]")),
                Token::Input(input) => Some(variable(node.inputs[input])),
                Token::Module(_) => Some(module.clone()),
                _ => None,
            });
            if self.names_layers {
                let inputs = String::from_iter(
                    node.inputs.iter().map(|value| format!(", {}", variable(*value))),
                );
                let weights =
                    node.weights.map_or_else(String::new, |_| format!(", weights={module}"));
                code = format!("layers.run(NAMES[{at}], lambda *given: ({code}){inputs}{weights})");
            }
            lines.push(Line::new(variables(node.outputs.clone()), code));
            lines.extend(
                self.release(node.inputs.iter().copied().chain(node.outputs.clone()), at + 1),
            );
        }
        lines
    }
}
