//! Attention: Burn's own op, that of `MultiHeadAttention`, and any that is written by hand in the usual way.
//!
//! The inputs of `attention` are the queries, the keys, the values, perhaps a bias, and the masks. Its scalars are the
//! scale, the value of hidden scores, and the dropout.

use super::Rule;
use super::linear::is_transposition;
use crate::graph::{Graph, Id, Node};
use crate::pattern::{Match, Pattern};
use burn_meter::captured::Constant;
use std::sync::LazyLock;

/// Each with the flag that it sets. The last is within Burn's `attention`, which guards against a row with no key.
static SOFTMAXES: LazyLock<[(Pattern, &str); 3]> = LazyLock::new(|| {
    [
        ("axis=Softmax(scores)", "is_plain"),
        (
            "Div(powers=Exp(Sub(scores, top=MaskFill[0](max=MaxDim(scores), EqualElem(max)))), \
             Add(axis=SumDim(powers), Exp(Neg(top))))",
            "is_quiet",
        ),
        (
            "Div(powers=Exp(Sub(scores, clamp(MaxDim(scores)))), clamp(axis=SumDim(powers)))",
            "is_fused",
        ),
    ]
    .map(|(pattern, flag)| (Pattern::new(pattern), flag))
});

/// What happens to the scores between their matmul and the softmax.
#[derive(Default)]
struct Scores {
    scale: Option<f64>,
    bias: Option<Id>,
    masks: Vec<Id>,
    fill: Option<f64>,
}

impl Scores {
    /// Walks back from `value` to the matmul, which it returns too.
    fn of<'a>(graph: &'a Graph, value: Id) -> Option<(Self, &'a Node)> {
        let node = graph.producer(value)?;
        let earlier = |at: usize| {
            let input = node.inputs[at];
            Self::of(
                graph,
                Some(input).filter(|_| {
                    graph.values[input].readers == 1 && graph.dims(input) == graph.dims(value)
                })?,
            )
        };
        match &*node.kind {
            "Matmul" => Some((Self::default(), node)),
            kind @ ("MulScalar" | "DivScalar") => {
                let (scores, matmul) = earlier(0)
                    .filter(|(scores, _)| scores.bias.is_none() && scores.masks.is_empty())?;
                let factor =
                    if kind == "MulScalar" { node.scalars[0] } else { node.scalars[0].recip() };
                Some((Self { scale: Some(scores.scale.unwrap_or(1.0) * factor), ..scores }, matmul))
                    .filter(|_| factor > 0.0)
            }
            "MaskFill" => {
                let (mut scores, matmul) = earlier(0)?;
                scores.masks.push(node.inputs[1]);
                (*scores.fill.get_or_insert(node.scalars[0]) == node.scalars[0])
                    .then_some((scores, matmul))
            }
            "Add" => [0, 1].into_iter().find_map(|at| {
                let (scores, matmul) = earlier(at).filter(|(scores, _)| scores.bias.is_none())?;
                Some((Self { bias: Some(node.inputs[1 - at]), ..scores }, matmul))
            }),
            _ => None,
        }
    }

    fn into_node(self, graph: &Graph, tensors: [Id; 3], dropout: f64) -> Node {
        let is_causal = |mask: &Id| {
            graph.made_by(graph.behind(*mask, &["Reshape", "Expand"]), "causal").is_some()
        };
        let (causal, masks): (Vec<Id>, Vec<Id>) = self.masks.into_iter().partition(is_causal);
        Node::new("attention", Vec::from_iter(tensors.into_iter().chain(self.bias).chain(masks)))
            .with_scalars([
                self.scale.unwrap_or(1.0),
                self.fill.unwrap_or(f64::NEG_INFINITY),
                dropout,
            ])
            .with("has_bias", self.bias.is_some())
            .with("is_causal", !causal.is_empty())
    }
}

fn written_out(found: &Match) -> Option<Node> {
    let (graph, values) = (found.graph, found.value("values"));
    let only_read_here = |value: Id| Some(value).filter(|value| graph.values[*value].readers == 1);
    let mut weights = only_read_here(found.value("weights"))?;
    let dropout = graph.made_by(weights, "dropout");
    if let Some(dropout) = dropout {
        weights = only_read_here(dropout.inputs[0])?;
    }
    let (softmax, flag) =
        SOFTMAXES.iter().find_map(|(pattern, flag)| Some((pattern.find(graph, weights)?, flag)))?;
    let (scores, rank) = (softmax.value("scores"), graph.dims(weights).len());
    // The longer forms read the scores for their maximum too.
    let is_own = softmax.is_closed()
        && graph.values[scores].readers == if *flag == "is_plain" { 1 } else { 2 };
    let (scores, matmul) =
        Scores::of(graph, scores).filter(|_| is_own && softmax.node("axis").axis() == rank - 1)?;
    let [queries, keys] = [matmul.inputs[0], matmul.inputs[1]];
    let shares_batch_axes = [queries, keys, values]
        .iter()
        .all(|own| graph.dims(*own)[..rank - 2] == graph.dims(weights)[..rank - 2]);
    let transposition = graph.producer(keys).filter(|node| is_transposition(node));
    let tensors = [queries, transposition.map_or(keys, |node| node.inputs[0]), values];
    let node = scores.into_node(graph, tensors, dropout.map_or(0.0, |dropout| dropout.scalars[0]));
    let masks = node.inputs.len() - 3 - usize::from(node.flag("has_bias"));
    let fits = shares_batch_axes
        && (3..=4).contains(&rank)
        && (*flag != "is_fused" || masks < 2 && dropout.is_none());
    fits.then(|| node.with(flag, true).with("has_transposed_keys", transposition.is_none()))
}

/// Burn's op, which is whole outside autodiff.
fn whole(found: &Match) -> Option<Node> {
    let (own, options) = (found.node("own"), &found.node("own").attributes["options"]);
    let mut further = own.inputs[3..].iter().copied();
    let [mask, bias] =
        ["mask", "attn_bias"].map(|key| own.flag(key).then(|| further.next()).flatten());
    let scale = options["scale"]["Float"]
        .as_f64()
        .unwrap_or((*found.dims("queries").last()? as f64).sqrt().recip());
    let scores = Scores { scale: Some(scale), bias, masks: Vec::from_iter(mask), fill: None };
    let node = scores.into_node(found.graph, [own.inputs[0], own.inputs[1], own.inputs[2]], 0.0);
    let is_causal = node.flag("is_causal") || options["is_causal"] == true;
    options["softcap"].is_null().then(|| node.with("is_fused", true).with("is_causal", is_causal))
}

/// Takes in the reshapes that split the heads and join them again.
fn with_heads(found: &Match) -> Option<Node> {
    const BY_HEAD: [usize; 4] = [0, 2, 1, 3];
    let (graph, mut node) = (found.graph, found.node("own").clone());
    let &[batch, heads, tokens, width] = found.dims("own") else { return None };
    for at in 0..3 {
        let order =
            if at == 1 && node.flag("has_transposed_keys") { [0, 2, 3, 1] } else { BY_HEAD };
        let permuted = graph
            .made_by(node.inputs[at], "Permute")
            .filter(|own| own.numbers("axes") == order)?
            .inputs[0];
        let joined = graph.made_by(permuted, "Reshape")?.inputs[0];
        node.inputs[at] = Some(joined).filter(|_| {
            graph.dims(joined).len() == 3 && graph.dims(joined)[..2] == graph.dims(permuted)[..2]
        })?;
    }
    let is_joined = found.node("back").numbers("axes") == BY_HEAD
        && graph.dims(found.root) == [batch, tokens, heads * width];
    is_joined.then(|| node.with("heads", heads).with("has_transposed_keys", false))
}

/// A square mask that hides each row's later columns.
fn causal(found: &Match) -> Option<Node> {
    let counts =
        |name| found.graph.values[found.value(name)].constant == Some(Constant::CountingFrom(0));
    let is_square = matches!(found.graph.dims(found.root), [.., rows, columns] if [*rows] == found.dims("rows") && rows == columns);
    let is_oriented = found.dims("down").last() == Some(&1)
        && found.dims("across").last() == found.dims("columns").last();
    (counts("rows") && counts("columns") && is_square && is_oriented)
        .then(|| Node::new("causal", []))
}

pub(super) const RULES: &[Rule] = &[
    ("LowerElem[0](Sub(down=Reshape(rows), SubScalar[0](across=Reshape(columns))))", causal),
    ("Lower(AddScalar[0](down=Reshape(rows)), across=Reshape(columns))", causal),
    ("Matmul(weights, values)", written_out),
    ("own=Attention(queries)", whole),
    ("Reshape(back=Permute(own=attention()))", with_heads),
];
