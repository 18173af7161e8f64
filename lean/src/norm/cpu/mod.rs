//! Chooses among the norms' three pairs of CPU kernels.
//!
//! A forward kernel takes the input and the weights. A backward kernel takes the input, the output's
//! gradient and the weights, and gives the gradients of the input and of each weight.

mod groups;
mod long;
mod rows;

use super::{Kind, Norm};
use crate::cpu::{flat::floats, view::channels_last};
use crate::device::CpuKernel;
use crate::raw::{DynTensor, Raw};
use burn::tensor::Tensor;

#[derive(Clone, Copy)]
struct Settings {
    kind: Kind,
    epsilon: f64,
}

/// The number of groups, if the kernels for channels-last samples suit the call.
fn channels_last_groups(kind: Kind, dims: &[usize]) -> Option<usize> {
    let Kind::Groups(count) = kind else { return None };
    groups::supports(dims).then_some(count)
}

/// Stores the input as both passes read it, so that neither has to copy it.
pub(super) fn laid_out(kind: Kind, x: DynTensor) -> DynTensor {
    if channels_last_groups(kind, &x.shape()).is_some() { channels_last(x) } else { x }
}

fn inputs<const N: usize>(first: [DynTensor; N], norm: &Norm) -> impl Iterator<Item = Raw> {
    first.into_iter().chain(norm.weights.iter().cloned()).map(Tensor::into_dispatch)
}

pub(super) fn forward(norm: &Norm, x: DynTensor) -> Raw {
    let (shape, &Norm { kind, epsilon, .. }) = (x.shape(), norm);
    let (settings, inputs) = (Settings { kind, epsilon }, inputs([x], norm));
    match channels_last_groups(kind, &shape) {
        Some(groups) => groups::Forward { groups, epsilon }.launch_one(inputs),
        None if long::supports(kind, &shape) => long::Forward(settings).launch_one(inputs),
        None => rows::Forward(settings).launch_one(inputs),
    }
}

pub(super) fn backward(norm: &Norm, x: DynTensor, gradient: DynTensor) -> Vec<Raw> {
    let (shape, &Norm { kind, epsilon, .. }) = (x.shape(), norm);
    let (settings, inputs) =
        (Settings { kind, epsilon }, inputs([x, laid_out(kind, gradient)], norm));
    match channels_last_groups(kind, &shape) {
        Some(groups) => groups::Backward { groups, epsilon }.launch(inputs),
        None if long::supports(kind, &shape) => long::Backward(settings).launch(inputs),
        None => rows::Backward(settings).launch(inputs),
    }
}

/// The values of the scale and of the shift: ones and zeros for a norm that has none.
fn scale_and_shift(weights: &[Raw], channels: usize) -> [Vec<f32>; 2] {
    [(0, 1.0), (1, 0.0)].map(|(at, neutral)| match weights.get(at) {
        Some(weight) => floats(weight.clone()),
        None => vec![neutral; channels],
    })
}
