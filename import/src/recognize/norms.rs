//! Layer, RMS, group and batch norm.

use super::Rule;
use crate::graph::Node;
use crate::pattern::Match;

/// Whether `view` shows the weight `name` as one value for each place on this axis of the result.
fn is_along(found: &Match, name: &str, view: &str, axis: usize) -> bool {
    let (result, view) = (found.graph.dims(found.root), found.dims(view));
    let is_weight = found.graph.weight(found.value(name)).is_some();
    is_weight
        && result
            .get(axis)
            .is_some_and(|len| found.dims(name) == [*len] && view.get(axis) == Some(len))
}

fn last_axis(found: &Match) -> usize {
    found.graph.dims(found.root).len() - 1
}

fn is_over_last_axis(found: &Match, means: &[&str]) -> bool {
    last_axis(found) > 0 && means.iter().all(|mean| found.node(mean).axis() == last_axis(found))
}

fn norm(found: &Match, kind: &str, inputs: &[&str], epsilon: &str) -> Node {
    found.replacement(kind, inputs).with_scalars([found.scalar(epsilon)])
}

fn batch_norm(found: &Match) -> Option<Node> {
    let statistic = found.graph.weight(found.value("mean"));
    Some(match statistic.and_then(|mean| mean.is_norm_training) {
        Some(false) => {
            norm(found, "batch_norm", &["x", "gamma", "beta", "mean", "variance"], "own")
        }
        _ if statistic.is_some() || found.graph.values[found.value("mean")].origins.data => {
            norm(found, "batch_norm", &["x", "gamma", "beta"], "own")
        }
        _ => return None,
    })
}

pub(super) const RULES: &[Rule] = &[
    (
        "Div(centred=Sub(x, mean=MeanDim(x)), Sqrt(own=AddScalar(variance=MeanDim(square(centred)))))",
        |found| {
            is_over_last_axis(found, &["mean", "variance"])
                .then(|| norm(found, "LayerNorm", &["x"], "own"))
        },
    ),
    ("Mul(own=LayerNorm(x), view=Reshape(gamma))", |found| {
        let fits = found.node("own").inputs.len() == 1
            && is_along(found, "gamma", "view", last_axis(found));
        fits.then(|| norm(found, "LayerNorm", &["x", "gamma"], "own"))
    }),
    ("Add(own=LayerNorm(x, gamma), view=Reshape(beta))", |found| {
        let fits = found.node("own").inputs.len() == 2
            && is_along(found, "beta", "view", last_axis(found));
        fits.then(|| norm(found, "LayerNorm", &["x", "gamma", "beta"], "own"))
    }),
    ("Mul(Div(x, Sqrt(own=AddScalar(mean=MeanDim(square(x))))), view=Reshape(gamma))", |found| {
        let fits = is_over_last_axis(found, &["mean"])
            && is_along(found, "gamma", "view", last_axis(found));
        fits.then(|| norm(found, "rms_norm", &["x", "gamma"], "own"))
    }),
    (
        "Add(Mul(Reshape(own=LayerNorm(groups=Reshape(x))), scale=Reshape(gamma)), shift=Reshape(beta))",
        |found| {
            let (x, &[batch, groups, _]) = (found.dims("x"), found.dims("groups")) else {
                return None;
            };
            let fits = found.node("own").inputs.len() == 1
                && is_along(found, "gamma", "scale", 1)
                && is_along(found, "beta", "shift", 1)
                && x == found.graph.dims(found.root)
                && x[0] == batch
                && x[1].is_multiple_of(groups);
            fits.then(|| {
                norm(found, "group_norm", &["x", "gamma", "beta"], "own").with("groups", groups)
            })
        },
    ),
    ("own=BatchNorm(x, gamma, beta, mean, variance)", batch_norm),
    (
        "Add(Mul(Div(Sub(x, view=Reshape(mean)), Sqrt(own=AddScalar(Reshape(variance)))), Reshape(gamma)), Reshape(beta))",
        |found| batch_norm(found).filter(|_| is_along(found, "mean", "view", 1)),
    ),
];
