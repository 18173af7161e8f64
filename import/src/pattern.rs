//! Finds small subgraphs, which are written like calls.
//!
//! | in a pattern | matches |
//! | --- | --- |
//! | `x` | any tensor, and the same one wherever the name comes again |
//! | `Mul(a, b)` | a node of that kind whose first inputs match; `Add` and `Mul` in either order |
//! | `AddScalar[1](x)` | the same, with that first scalar |
//! | `e=Exp(x)` | the same, and names its result |

use crate::graph::{Graph, Id, Node};

#[derive(Debug)]
pub struct Pattern {
    name: &'static str,
    /// Empty for any tensor.
    kind: &'static str,
    scalar: Option<f64>,
    inputs: Vec<Pattern>,
}

impl Pattern {
    pub fn new(mut text: &'static str) -> Self {
        let pattern = Self::read(&mut text);
        assert!(text.is_empty(), "a pattern goes on with `{text}`");
        pattern
    }

    fn read(text: &mut &'static str) -> Self {
        fn word(text: &mut &'static str) -> &'static str {
            let own = text.trim_start();
            let found;
            (found, *text) =
                own.split_at(own.find(['=', '[', ']', '(', ')', ',']).unwrap_or(own.len()));
            found
        }
        fn skips(text: &mut &'static str, sign: char) -> bool {
            text.trim_start().strip_prefix(sign).map(|rest| *text = rest).is_some()
        }
        let first = word(text);
        let (name, kind) = match skips(text, '=') {
            true => (first, word(text)),
            false if text.starts_with(['[', '(']) => ("", first),
            false => (first, ""),
        };
        let scalar =
            skips(text, '[').then(|| word(text).parse().expect("a pattern's scalar is a number"));
        skips(text, ']');
        let mut inputs = Vec::new();
        if skips(text, '(') {
            while !skips(text, ')') {
                inputs.push(Self::read(text));
                skips(text, ',');
            }
        }
        Self { name, kind, scalar, inputs }
    }

    pub fn find<'a>(&self, graph: &'a Graph, value: Id) -> Option<Match<'a>> {
        // Most tries end here, before anything is allocated.
        graph.made_by(value, self.kind)?;
        let mut found = Match { graph, root: value, names: Vec::new(), results: Vec::new() };
        found.extend(vec![(self, value)]).then_some(found)
    }
}

/// Whether two numbers are the same, but for rounding to `f32`.
pub fn is_about(found: f64, expected: f64) -> bool {
    found == expected || (found - expected).abs() <= 1e-6 * expected.abs().min(found.abs())
}

pub struct Match<'a> {
    pub graph: &'a Graph<'a>,
    pub root: Id,
    names: Vec<(&'static str, Id)>,
    /// Those of the matched nodes.
    results: Vec<Id>,
}

impl<'a> Match<'a> {
    /// Matches all of `goals`, or leaves everything as it was.
    fn extend(&mut self, mut goals: Vec<(&Pattern, Id)>) -> bool {
        let Some((pattern, value)) = goals.pop() else { return true };
        if self.get(pattern.name).is_some_and(|known| known != value) {
            return false;
        }
        let (names, results) = (self.names.len(), self.results.len());
        self.names.extend((!pattern.name.is_empty()).then_some((pattern.name, value)));
        let has_scalar = |node: &Node| {
            pattern
                .scalar
                .is_none_or(|own| node.scalars.first().is_some_and(|found| is_about(*found, own)))
        };
        let is_found = match self.graph.made_by(value, pattern.kind) {
            _ if pattern.kind.is_empty() => self.extend(goals),
            Some(node)
                if node.outputs[0] == value
                    && node.inputs.len() >= pattern.inputs.len()
                    && has_scalar(node) =>
            {
                self.results.push(value);
                let mut with = |inputs: &[Id]| {
                    let own = pattern.inputs.iter().zip(inputs.iter().copied()).rev();
                    self.extend(goals.iter().copied().chain(own).collect())
                };
                with(&node.inputs)
                    || matches!(pattern.kind, "Add" | "Mul")
                        && with(&[node.inputs[1], node.inputs[0]])
            }
            _ => false,
        };
        if !is_found {
            self.names.truncate(names);
            self.results.truncate(results);
        }
        is_found
    }

    pub fn get(&self, name: &str) -> Option<Id> {
        self.names.iter().find(|(own, _)| *own == name).map(|(_, value)| *value)
    }

    pub fn value(&self, name: &str) -> Id {
        self.get(name).unwrap_or_else(|| panic!("the pattern has no `{name}`"))
    }

    pub fn dims(&self, name: &str) -> &'a [usize] {
        self.graph.dims(self.value(name))
    }

    pub fn node(&self, name: &str) -> &'a Node {
        self.graph.producer(self.value(name)).expect("the pattern names a node")
    }

    pub fn scalar(&self, name: &str) -> f64 {
        self.node(name).scalars[0]
    }

    /// A node of this kind that reads the named tensors.
    pub fn replacement(&self, kind: &str, inputs: &[&str]) -> Node {
        Node::new(kind, Vec::from_iter(inputs.iter().map(|name| self.value(name))))
    }

    /// Whether nothing outside needs a result from inside, which would then be computed twice. Views cost nothing,
    /// and what depends on no weight is data.
    pub fn is_closed(&self) -> bool {
        let mut results = self.results.clone();
        results.sort_unstable();
        results.dedup();
        let nodes = || results.iter().filter_map(|result| self.graph.producer(*result));
        nodes().all(|node| {
            let result = node.outputs[0];
            let readers = |value: Id| self.graph.values[value].readers;
            let inside =
                nodes().flat_map(|other| &other.inputs).filter(|input| **input == result).count();
            let is_free =
                result == self.root || node.is_view() || !self.graph.values[result].origins.weights;
            (is_free || readers(result) == inside)
                && node.outputs[1..].iter().all(|other| readers(*other) == 0)
        })
    }
}
