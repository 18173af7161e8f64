//! The fused op on a GPU. Its kernels walk an image channels-last, and also serve group norm.

mod backward;
mod form;
mod forward;
mod statistics;

pub(crate) use backward::Backward;
pub(crate) use form::{Form, Grouping};
pub(crate) use forward::Forward;
pub(crate) use statistics::statistics;

use super::stage::{Stage, Statistics};
use crate::device::GpuKernel;
use crate::raw::{DynTensor, Raw, any_rank};
use burn::tensor::Tensor;

fn form(stage: &Stage) -> Form {
    Form::new(stage.norm.as_ref().map(|_| stage.uses_batch()), stage.window, stage.activation)
}

/// The output with the batch's statistics, and the norm's coefficients for the backward pass.
pub(super) fn forward<const D: usize>(
    stage: &Stage,
    x: Tensor<D>,
    residual: Option<DynTensor>,
) -> ((Tensor<D>, Statistics), Option<Raw>) {
    let x = x.into_dispatch();
    let (coefficients, found) = stage
        .norm
        .clone()
        .map(|norm| {
            let weights = [norm.gamma, norm.beta].map(Tensor::into_dispatch);
            let Some(running) = norm.fixed else {
                let (coefficients, found) =
                    statistics(Grouping::BATCH, norm.epsilon, x.clone(), weights);
                return (coefficients, Some(found.map(any_rank)));
            };
            let inputs = weights.into_iter().chain(running.map(Tensor::into_dispatch));
            (statistics::Fixed { epsilon: norm.epsilon as f32 }.launch_one(inputs), None)
        })
        .unzip();
    let inputs =
        [x].into_iter().chain(coefficients.clone()).chain(residual.map(Tensor::into_dispatch));
    (
        (Tensor::from_dispatch(Forward(form(stage)).launch_one(inputs)), found.flatten()),
        coefficients,
    )
}

/// The gradients of the input and of the norm's weights.
pub(super) fn backward(
    stage: &Stage,
    x: Raw,
    coefficients: Option<Raw>,
    gradient: Raw,
) -> impl Iterator<Item = Raw> {
    let mut found =
        Backward(form(stage)).launch([x, gradient].into_iter().chain(coefficients)).into_iter();
    let of_x = found.next();
    let weights = stage.norm.iter().flat_map(|norm| [&norm.gamma, &norm.beta]);
    let of_weights =
        found.zip(weights).map(|(own, weight)| any_rank(own).cast(weight.dtype()).into_dispatch());
    of_x.into_iter().chain(of_weights)
}
