//! Burn's `Lstm` and `Gru`, which record a few dozen ops for each token.
//!
//! The inputs of `recurrent` are the sequence, the first state, and the weights that its attribute `fields` names.
//! Its outputs are the sequence, the last hidden state and, for an LSTM, the last cell.

use crate::graph::{Graph, Id, Node};
use crate::pattern::{Match, Pattern};
use std::collections::HashMap;
use std::sync::LazyLock;

struct Cell {
    /// Of one step's hidden state.
    pattern: Pattern,
    /// Burn's names for its gates, each with the pattern's names for its two linear layers.
    gates: &'static [(&'static str, [&'static str; 2])],
    /// How often a step reads the hidden state before it.
    reads_of_hidden: usize,
}

static CELLS: LazyLock<[Cell; 2]> = LazyLock::new(|| {
    let lstm = "Mul(Sigmoid(Add(xo=linear(x=Reshape(token=Slice(sequence))), ho=linear(hidden))), Tanh(next_cell=Add(\
                Mul(Sigmoid(Add(xf=linear(x), hf=linear(hidden))), cell), \
                Mul(Sigmoid(Add(xi=linear(x), hi=linear(hidden))), Tanh(Add(xc=linear(x), hc=linear(hidden)))))))";
    let gru = "Add(Mul(Tanh(Add(xn=linear(x=Reshape(token=Slice(sequence))), \
               Mul(Sigmoid(Add(xr=linear(x), hr=linear(hidden))), hn=linear(hidden)))), \
               AddScalar[1](Neg(update=Sigmoid(Add(xu=linear(x), hu=linear(hidden)))))), Mul(update, hidden))";
    [
        Cell {
            pattern: Pattern::new(lstm),
            gates: &[
                ("input_gate", ["xi", "hi"]),
                ("forget_gate", ["xf", "hf"]),
                ("output_gate", ["xo", "ho"]),
                ("cell_gate", ["xc", "hc"]),
            ],
            reads_of_hidden: 4,
        },
        Cell {
            pattern: Pattern::new(gru),
            gates: &[
                ("update_gate", ["xu", "hu"]),
                ("reset_gate", ["xr", "hr"]),
                ("new_gate", ["xn", "hn"]),
            ],
            reads_of_hidden: 4,
        },
    ]
});

struct Step {
    cell: &'static Cell,
    sequence: Id,
    token: usize,
    /// The hidden state and, for an LSTM, the cell.
    before: Vec<Id>,
    after: Vec<Id>,
    /// With their fields in Burn's module.
    weights: Vec<(String, Id)>,
}

impl Step {
    fn of(cell: &'static Cell, found: &Match) -> Option<Self> {
        let mut weights = Vec::new();
        for (gate, layers) in cell.gates {
            for (layer, transform) in layers
                .iter()
                .map(|name| found.node(name))
                .zip(["input_transform", "hidden_transform"])
            {
                let is_plain = layer.scalars.is_empty() && !layer.flag("is_transposed");
                for (field, value) in ["weight", "bias"].into_iter().zip(&layer.inputs[1..]) {
                    found.graph.weight(*value).filter(|_| is_plain)?;
                    weights.push((format!("{gate}.{transform}.{field}"), *value));
                }
            }
        }
        let &[batch, _, width] = found.dims("sequence") else { return None };
        let has_all_biases_or_none = weights.len().is_multiple_of(2 * cell.gates.len());
        (found.dims("token") == [batch, 1, width] && has_all_biases_or_none).then(|| Self {
            cell,
            sequence: found.value("sequence"),
            token: found.node("token").numbers("ranges/1/start")[0],
            before: [found.value("hidden")].into_iter().chain(found.get("cell")).collect(),
            after: [found.root].into_iter().chain(found.get("next_cell")).collect(),
            weights,
        })
    }

    fn follows(&self, earlier: &Self) -> bool {
        (self.sequence, &self.before, &self.weights)
            == (earlier.sequence, &earlier.after, &earlier.weights)
            && self.token.abs_diff(earlier.token) == 1
    }
}

pub(super) fn whole_sequences(graph: &mut Graph) {
    let (mut chains, mut chain_of) = (Vec::<Vec<Step>>::new(), HashMap::new());
    // For each hidden state, the sequence just after it was written into that.
    let mut written = HashMap::new();
    for node in graph.nodes.iter().flatten() {
        if node.kind == "SliceAssign" {
            written.extend(
                graph
                    .made_by(node.inputs[1], "Reshape")
                    .map(|view| (view.inputs[0], node.outputs[0])),
            );
        }
        let step =
            |cell: &'static Cell| Step::of(cell, &cell.pattern.find(graph, node.outputs[0])?);
        let Some(step) = CELLS.iter().find_map(step) else { continue };
        let continues =
            |at: &usize| chains[*at].last().is_some_and(|earlier| step.follows(earlier));
        let at = chain_of.remove(&step.before[0]).filter(continues).unwrap_or(chains.len());
        chains.resize_with(chains.len().max(at + 1), Vec::new);
        chain_of.insert(step.after[0], at);
        chains[at].push(step);
    }
    for chain in chains {
        replace(graph, &chain, &written);
    }
}

fn replace(graph: &mut Graph, chain: &[Step], written: &HashMap<Id, Id>) -> Option<()> {
    let (first, (last, earlier)) = (&chain[0], chain.split_last()?);
    let &[batch, tokens, _] = graph.dims(first.sequence) else { return None };
    let is_private = |step: &Step| {
        let hidden = step.after[0];
        graph.values[hidden].readers
            == step.cell.reads_of_hidden + usize::from(written.contains_key(&hidden))
    };
    if first.token.abs_diff(last.token) + 1 != tokens
        || chain.len() != tokens
        || !earlier.iter().all(is_private)
    {
        return None;
    }
    let is_zero = |state: &Id| graph.made_by(*state, "Zeros").is_some();
    let state = if first.before.iter().all(is_zero) { &[][..] } else { &first.before };
    let (fields, weights): (Vec<_>, Vec<_>) = first.weights.iter().cloned().unzip();
    let node = Node::new("recurrent", [&[first.sequence], state, &weights].concat())
        .with("fields", fields)
        .with("is_reversed", first.token > last.token);
    let (hidden, units) = (last.after[0], graph.dims(last.after[0])[1]);
    let outputs = written
        .get(&hidden)
        .copied()
        .unwrap_or_else(|| graph.new_value(hidden, vec![batch, tokens, units]));
    graph.put(
        graph.place_of_producer(hidden)?,
        Node { outputs: [&[outputs], &last.after[..]].concat(), ..node },
    );
    Some(())
}
