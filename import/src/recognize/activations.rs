//! Activations, softmax and dropout.

use super::Rule;
use crate::graph::Node;
use crate::pattern::{Match, is_about};

/// The composite op `kind` of the pattern's `x`.
fn of_x(found: &Match, kind: &str) -> Option<Node> {
    Some(found.replacement(kind, &["x"]))
}

fn clamp(found: &Match, bounds: [f64; 2]) -> Option<Node> {
    Some(of_x(found, "clamp")?.with_scalars(bounds))
}

/// A softmax whose maximum and sum are over the same axis.
fn over_one_axis(found: &Match, kind: &str) -> Option<Node> {
    let axis = found.node("max").axis();
    Some(of_x(found, kind)?.with("axis", axis)).filter(|_| found.node("sum").axis() == axis)
}

fn dropout(found: &Match) -> Option<Node> {
    let keep = found.node("mask").attributes["distribution"]["Bernoulli"].as_f64()?;
    let is_dropout =
        is_about(found.scalar("scaled"), keep.recip()) && found.dims("mask") == found.dims("x");
    // Subtracting leaves digits that nobody wrote.
    Some(of_x(found, "dropout")?.with_scalars([((1.0 - keep) * 1e12).round() / 1e12]))
        .filter(|_| is_dropout)
}

pub(super) const RULES: &[Rule] = &[
    ("Mul(x, x)", |found| of_x(found, "square")),
    ("PowfScalar[2](x)", |found| of_x(found, "square")),
    ("outer=Permute(inner=Permute(x))", |found| {
        let inner = found.node("inner").numbers("axes");
        let axes =
            Vec::from_iter(found.node("outer").numbers("axes").into_iter().map(|axis| inner[axis]));
        Some(of_x(found, "Permute")?.with("axes", axes))
    }),
    ("own=Clamp(x)", |found| clamp(found, [found.scalar("own"), found.node("own").scalars[1]])),
    ("own=ClampMin(x)", |found| clamp(found, [found.scalar("own"), f64::INFINITY])),
    ("own=ClampMax(x)", |found| clamp(found, [f64::NEG_INFINITY, found.scalar("own")])),
    ("own=MaskFill(x, test=LowerElem(x))", |found| {
        clamp(found, [found.scalar("own"), f64::INFINITY])
            .filter(|_| found.scalar("own") == found.scalar("test"))
    }),
    ("own=MaskFill(x, test=GreaterElem(x))", |found| {
        clamp(found, [f64::NEG_INFINITY, found.scalar("own")])
            .filter(|_| found.scalar("own") == found.scalar("test"))
    }),
    ("outer=clamp(inner=clamp(x))", |found| {
        match (&found.node("outer").scalars[..], &found.node("inner").scalars[..]) {
            (&[least, f64::INFINITY], &[f64::NEG_INFINITY, most]) if least <= most => {
                clamp(found, [least, most])
            }
            _ => None,
        }
    }),
    ("own=clamp[0](x)", |found| {
        of_x(found, "relu6").filter(|_| found.node("own").scalars[1] == 6.0)
    }),
    ("own=clamp[0](AddScalar[0.5](MulScalar[0.16666667](x)))", |found| {
        of_x(found, "hard_sigmoid").filter(|_| found.node("own").scalars[1] == 1.0)
    }),
    ("own=HardSigmoid[0.16666667](x)", |found| {
        of_x(found, "hard_sigmoid").filter(|_| found.node("own").scalars[1] == 0.5)
    }),
    ("Mul(x, hard_sigmoid(x))", |found| of_x(found, "hard_swish")),
    ("Mul(x, Sigmoid(x))", |found| of_x(found, "silu")),
    (
        "MulScalar[0.5](Mul(x, AddScalar[1](Tanh(MulScalar[0.79788456](Add(x, MulScalar[0.044715](PowfScalar[3](x))))))))",
        |found| of_x(found, "gelu_tanh"),
    ),
    ("MaskWhere(x, LowerElem[0](x), scaled=MulScalar(x))", |found| {
        Some(of_x(found, "LeakyRelu")?.with_scalars([found.scalar("scaled")]))
    }),
    ("MaskWhere(x, LowerEqualElem[0](x), scaled=MulScalar(SubScalar[1](Exp(x))))", |found| {
        Some(of_x(found, "elu")?.with_scalars([found.scalar("scaled")]))
    }),
    (
        "MaskWhere(MulScalar[1.75809934](SubScalar[1](Exp(x))), GreaterEqualElem[0](x), MulScalar[1.05070099](x))",
        |found| of_x(found, "selu"),
    ),
    (
        "MaskWhere(DivScalar[1](Log1p(Exp(MaskFill(scaled=MulScalar[1](x), large=GreaterElem[20](scaled))))), large, x)",
        |found| of_x(found, "softplus"),
    ),
    ("Mul(x, Tanh(softplus(x)))", |found| of_x(found, "mish")),
    ("Div(powers=Exp(Sub(x, max=MaxDim(x))), sum=SumDim(powers))", |found| {
        over_one_axis(found, "Softmax")
    }),
    ("Sub(shifted=Sub(x, max=MaxDim(x)), Log(sum=SumDim(Exp(shifted))))", |found| {
        over_one_axis(found, "LogSoftmax")
    }),
    ("scaled=MulScalar(Mul(x, mask=Random()))", dropout),
];
