//! The norms from Burn's own ops, which run again in the backward pass.

use super::{Kind, Norm};
use crate::formula;
use crate::raw::{DynTensor, Flow, Raw, reshaped, widened};
use burn::tensor::Tensor;

/// A matrix with one sample (group norm) or one position (the others) in each row.
fn as_rows(kind: Kind, x: DynTensor) -> Tensor<2> {
    let shape = x.shape();
    let len = shape.num_elements();
    let rows = if let Kind::Groups(_) = kind { shape[0] } else { len / shape[shape.len() - 1] };
    reshaped(x.into_dispatch(), &[rows, len / rows])
}

fn channels(kind: Kind, shape: &[usize]) -> usize {
    if let Kind::Groups(_) = kind { shape[1] } else { shape[shape.len() - 1] }
}

fn normalise(norm: &Norm, x: Tensor<2>, weights: &[Tensor<1>], channels: usize) -> Tensor<2> {
    let (dims @ [rows, width], dtype) = (x.dims(), x.dtype());
    let groups = if let Kind::Groups(groups) = norm.kind { groups } else { 1 };
    let mut x = widened(x).reshape([rows * groups, width / groups]);
    if norm.kind != Kind::Rms {
        x = x.clone() - x.mean_dim(1);
    }
    let deviation = (x.clone().square().mean_dim(1) + norm.epsilon).sqrt();
    let mut y = (x / deviation).cast(dtype).reshape([rows, channels, width / channels]);
    for (weight, apply) in weights.iter().zip([Tensor::mul, Tensor::add]) {
        y = apply(y, weight.clone().reshape([1, channels, 1]));
    }
    y.reshape(dims)
}

pub(super) fn forward(norm: &Norm, x: DynTensor) -> Raw {
    let shape = x.shape();
    let y = normalise(norm, as_rows(norm.kind, x), &norm.weights, channels(norm.kind, &shape));
    reshaped::<1>(y.into_dispatch(), &shape).into_dispatch()
}

pub(super) fn backward(norm: &Norm, x: DynTensor, gradient: DynTensor) -> Flow {
    let shape = x.shape();
    let formula =
        |x, weights: &[Tensor<1>]| normalise(norm, x, weights, channels(norm.kind, &shape));
    let [x, gradient] = [x, gradient].map(|tensor| as_rows(norm.kind, tensor));
    let mut flow = formula::gradients(x, &norm.weights, gradient, formula);
    flow[0] = flow[0].take().map(|of_x| reshaped::<1>(of_x, &shape).into_dispatch());
    flow
}
