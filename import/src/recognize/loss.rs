//! The loss. One that a file has no name for stays in the graph, and the file takes its mean.

use crate::graph::{Graph, Id};
use crate::pattern::{Match, Pattern};

#[derive(Default)]
pub struct Loss {
    /// Its name in a file.
    pub name: &'static str,
    /// What it is computed from.
    pub output: Id,
    pub targets: Option<Id>,
    pub class_axis: Option<i64>,
    pub ignored: Vec<i64>,
    pub smoothing: f64,
    pub class_weights: Option<Id>,
}

fn find<'a>(graph: &'a Graph, value: Id, pattern: &'static str) -> Option<Match<'a>> {
    Pattern::new(pattern).find(graph, value)
}

pub fn of(graph: &Graph) -> Loss {
    let root = graph.behind(graph.output, &["Reshape"]);
    let named = cross_entropy(graph, root)
        .or_else(|| mean_squared_error(graph, root))
        .or_else(|| binary(graph, root));
    let is_data = |value: &Id| !graph.values[*value].origins.weights;
    named.filter(|loss| loss.targets.iter().chain(&loss.class_weights).all(is_data)).unwrap_or_else(
        || Loss {
            name: "mean",
            output: graph.made_by(root, "Mean").map_or(root, |mean| mean.inputs[0]),
            ..Default::default()
        },
    )
}

fn mean_squared_error(graph: &Graph, root: Id) -> Option<Loss> {
    let found = find(graph, root, "Mean(square(Sub(output, targets)))")?;
    let targets = found.value("targets");
    // An autoencoder's targets are its input, and a file's targets would be a second tensor.
    let is_own = graph.values[targets].readers == 1
        && graph.producer(targets).is_none_or(|node| node.inputs.is_empty());
    (is_own && found.dims("targets") == found.dims("output")).then(|| Loss {
        name: "mse",
        output: found.value("output"),
        targets: Some(targets),
        ..Default::default()
    })
}

fn binary(graph: &Graph, root: Id) -> Option<Loss> {
    let found = find(
        graph,
        root,
        "Mean(Sub(Mul(AddScalar[1](Neg(IntoFloat(labels))), output), LogSigmoid(output)))",
    )?;
    let (output, targets) = (found.value("output"), Some(found.value("labels")));
    // A file would take a last sigmoid for the one that the loss includes.
    graph.made_by(output, "Sigmoid").is_none().then(|| Loss {
        name: "bce",
        output,
        targets,
        ..Default::default()
    })
}

/// The labels that a padding mask tests for.
fn ignored_labels(graph: &Graph, mask: Id, labels: Id) -> Option<Vec<i64>> {
    let node = graph.producer(mask)?;
    match &*node.kind {
        "EqualElem" if node.inputs[0] == labels && node.scalars[0] >= 0.0 => {
            Some(vec![node.scalars[0] as i64])
        }
        "Or" => Some(
            [
                ignored_labels(graph, node.inputs[0], labels)?,
                ignored_labels(graph, node.inputs[1], labels)?,
            ]
            .concat(),
        ),
        _ => None,
    }
}

fn cross_entropy(graph: &Graph, root: Id) -> Option<Loss> {
    const ROWS: [&str; 4] = [
        "Reshape(Gather(own=LogSoftmax(logits), Reshape(labels)))",
        "Mul(Reshape(Gather(own=LogSoftmax(logits), Reshape(labels))), Gather(weights, labels))",
        "Reshape(SumDim(Mul(own=LogSoftmax(logits), AddScalar(kept=MulScalar(Scatter(Zeros(), Reshape(labels), Ones()))))))",
        "Reshape(SumDim(Mul(Mul(own=LogSoftmax(logits), AddScalar(kept=MulScalar(Scatter(Zeros(), Reshape(labels), Ones())))), \
         RepeatDim(Reshape(weights)))))",
    ];
    const MEANS: [&str; 3] = [
        "Div(Neg(Sum(MaskFill[0](rows, mask))), Sum(MaskFill[0](counted, mask)))",
        "Div(Neg(Sum(rows)), Sum(counted))",
        "Neg(Mean(rows))",
    ];
    let mean = MEANS.into_iter().find_map(|pattern| find(graph, root, pattern))?;
    let rows = ROWS.into_iter().find_map(|pattern| find(graph, mean.value("rows"), pattern))?;
    let (logits, labels, class_weights) =
        (rows.value("logits"), rows.value("labels"), rows.get("weights"));
    let is_averaged_as_burn_does = match (mean.get("counted"), class_weights) {
        (Some(counted), Some(weights)) => {
            graph.made_by(counted, "Gather")?.inputs == [weights, labels]
        }
        (Some(counted), None) => graph.made_by(counted, "Ones").is_some(),
        (None, weights) => weights.is_none(),
    };
    let (&[count, classes], 1) = (graph.dims(logits), rows.node("own").axis()) else { return None };
    let (output, class_axis) = before_flattening(graph, logits, classes);
    (is_averaged_as_burn_does && graph.dims(labels) == [count]).then_some(Loss {
        name: "cross_entropy",
        output,
        targets: Some(labels),
        class_axis,
        ignored: mean
            .get("mask")
            .map_or(Some(Vec::new()), |mask| ignored_labels(graph, mask, labels))?,
        smoothing: rows
            .get("kept")
            .map_or(0.0, |_| ((1.0 - rows.scalar("kept")) * 1e6).round() / 1e6),
        class_weights,
    })
}

/// A file's loss flattens the rows itself, and `lean` can fuse it with the head only if no layer comes between.
fn before_flattening(graph: &Graph, logits: Id, classes: usize) -> (Id, Option<i64>) {
    let rows = graph.behind(logits, &["Reshape"]);
    let (rank, last) = (graph.dims(rows).len(), graph.dims(rows).last());
    let moves_axis_1_last = |node: &&crate::graph::Node| {
        node.numbers("axes").into_iter().eq([0].into_iter().chain(2..rank).chain([1]))
    };
    match graph.made_by(rows, "Permute").filter(moves_axis_1_last) {
        _ if rank < 3 || last != Some(&classes) => (logits, None),
        Some(moved) => (moved.inputs[0], Some(1)),
        None => (rows, Some(-1)),
    }
}
