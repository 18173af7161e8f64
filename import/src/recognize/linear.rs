//! Linear layers. By their shapes, Burn either merges the leading axes into one matrix or broadcasts the weight over
//! them, so the runs of one model differ until both forms are one node.
//!
//! The inputs of `linear` are `x`, the matrix or a LoRA layer's three, and perhaps a bias.

use super::Rule;
use crate::graph::Node;
use crate::pattern::Match;

/// The layer of `x` and `matrix`, if `view` is that matrix, perhaps with leading axes of size 1.
fn by_matrix(found: &Match, view: &str) -> Option<Node> {
    let (graph, matrix) = (found.graph, found.dims("matrix"));
    let is_layer =
        graph.is_of_weights(found.value("matrix")) && !graph.is_of_weights(found.value("x"));
    let fits = matrix.len() == 2 && found.dims(view).ends_with(matrix);
    (is_layer && fits).then(|| found.replacement("linear", &["x", "matrix"]))
}

fn swaps_last_two_axes(node: &Node) -> bool {
    let (mut axes, rank) = (node.numbers("axes"), node.numbers("axes").len());
    rank >= 2 && {
        axes.swap(rank - 2, rank - 1);
        axes.is_sorted()
    }
}

pub(super) fn is_transposition(node: &Node) -> bool {
    node.kind == "Permute" && swaps_last_two_axes(node)
}

/// The node `own` with other inputs.
fn reading(found: &Match, inputs: &[&str]) -> Node {
    Node {
        attributes: found.node("own").attributes.clone(),
        scalars: found.node("own").scalars.clone(),
        ..found.replacement("linear", inputs)
    }
}

pub(super) const RULES: &[Rule] = &[
    ("Matmul(x, view=Reshape(matrix))", |found| by_matrix(found, "view")),
    ("Matmul(x, swapped=Permute(view=Reshape(matrix)))", |found| {
        Some(by_matrix(found, "view")?.with("is_transposed", true))
            .filter(|_| is_transposition(found.node("swapped")))
    }),
    ("Matmul(x, matrix)", |found| by_matrix(found, "matrix")),
    ("own=linear(x, swapped=Permute(matrix))", |found| {
        let is_plain =
            found.node("own").inputs.len() == 2 && !found.node("own").flag("is_transposed");
        (is_plain && is_transposition(found.node("swapped")))
            .then(|| reading(found, &["x", "matrix"]).with("is_transposed", true))
    }),
    ("own=linear(x, Add(base, Reshape(scaled=MulScalar(Matmul(down, up)))))", |found| {
        let trains = |name| Some(found.graph.weight(found.value(name))?.is_trainable);
        let is_adapter = [trains("base")?, trains("down")?, trains("up")?] == [false, true, true];
        let is_plain =
            found.node("own").inputs.len() == 2 && !found.node("own").flag("is_transposed");
        (is_adapter && is_plain && found.scalar("scaled") > 0.0).then(|| {
            reading(found, &["x", "base", "down", "up"]).with_scalars([found.scalar("scaled")])
        })
    }),
    ("Add(own=linear(), view=Reshape(bias))", |found| {
        let (layer, width) = (found.node("own"), found.dims("own").last()?);
        let fits = found.dims("bias") == [*width] && found.dims("view").last() == Some(width);
        let mut layer = Some(layer.clone())
            .filter(|own| fits && !own.flag("has_bias") && !own.flag("is_merged"))?;
        layer
            .inputs
            .push(Some(found.value("bias")).filter(|bias| found.graph.is_of_weights(*bias))?);
        Some(layer.with("has_bias", true))
    }),
    ("Reshape(own=linear(rows=Reshape(x)))", |found| {
        let (x, y) = (found.dims("x"), found.graph.dims(found.root));
        let is_merged =
            found.dims("rows").len() == 2 && x.len() > 2 && x.split_last()?.1 == y.split_last()?.1;
        let mut layer = Some(found.node("own").clone())
            .filter(|_| is_merged && found.dims("rows").last() == x.last())?;
        layer.inputs[0] = found.value("x");
        Some(layer.with("is_merged", true))
    }),
];
