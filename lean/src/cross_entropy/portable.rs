//! The cross entropy from Burn's own ops. Each function handles some of the rows of a mean.

use super::settings::{CrossEntropy, IGNORED, Targets, row_weights};
use crate::raw::{DynTensor, Raw, reshaped, widened};
use burn::tensor::{IndexingUpdateOp, Int, Tensor, activation::log_softmax};

/// The labels as a column of indices. An ignored row has the first class.
fn indices(labels: &Tensor<1, Int>) -> Tensor<2, Int> {
    labels.clone().mask_fill(labels.clone().equal_elem(IGNORED), 0).unsqueeze_dim(1)
}

/// The rows' summed loss, given the logarithms of their probabilities.
fn summed_loss(
    logarithms: Tensor<2>,
    labels: &Tensor<1, Int>,
    class_weights: Option<&Tensor<1>>,
    smoothing: f32,
) -> Tensor<1> {
    let [rows, classes] = logarithms.dims();
    let weighted =
        class_weights.iter().fold(logarithms, |own, weights| own * (*weights).clone().unsqueeze());
    let mut losses = weighted.clone().gather(1, indices(labels));
    if smoothing > 0.0 {
        let smoothing = f64::from(smoothing);
        losses = losses * (1.0 - smoothing) + weighted.sum_dim(1) * (smoothing / classes as f64);
    }
    -losses.reshape([rows]).mask_fill(labels.clone().equal_elem(IGNORED), 0.0).sum()
}

/// The loss on Burn's autodiff graph.
pub(super) fn tracked(loss: &CrossEntropy, input: Tensor<2>, labels: Tensor<1, Int>) -> Tensor<1> {
    let (labels, dtype) = (loss.marked(labels, input.dims()), input.dtype());
    let logarithms = match loss.takes_logits {
        true => log_softmax(widened(input), 1),
        false => {
            let least = dtype.finfo().expect("probabilities are floats").min_positive.sqrt();
            widened(input).clamp_min(least).log()
        }
    };
    let weights = loss.class_weights.clone().map(|weights| weights.cast(logarithms.dtype()));
    let total = row_weights(&labels, weights.as_ref(), logarithms.dtype()).sum();
    (summed_loss(logarithms, &labels, weights.as_ref(), loss.smoothing) / total).cast(dtype)
}

fn averaged(sum: Tensor<1>, targets: &Targets) -> Tensor<1> {
    match targets.total.clone() {
        Some(total) => sum / total,
        None => sum / targets.form.rows as f64,
    }
}

fn share_of(logarithms: Tensor<2>, targets: &Targets) -> Tensor<1> {
    let Targets { labels, class_weights, form, .. } = targets;
    averaged(summed_loss(logarithms, labels, class_weights.as_ref(), form.smoothing), targets)
}

pub(super) fn share_of_loss(logits: Tensor<2>, targets: Targets) -> Tensor<1> {
    share_of(log_softmax(widened(logits), 1), &targets)
}

pub(super) fn gradient_and_loss(
    logits: Tensor<2>,
    targets: Targets,
    factor: Option<&Tensor<1>>,
) -> (Tensor<2>, Tensor<1>) {
    let (dtype, dims @ [_, classes]) = (logits.dtype(), logits.dims());
    let logarithms = log_softmax(widened(logits), 1);
    let loss = share_of(logarithms.clone(), &targets);

    // The gradient is `softmax · sum(target) − target`, where the target is smoothed and weighted.
    let Targets { labels, class_weights, form, .. } = &targets;
    let smoothing = f64::from(form.smoothing);
    let on_label = row_weights(labels, class_weights.as_ref(), loss.dtype()) * (1.0 - smoothing);
    let ones = || Tensor::ones([classes], (&loss.device(), loss.dtype()));
    let spread = class_weights.clone().unwrap_or_else(ones) * (smoothing / classes as f64);
    let mass = on_label.clone() + spread.clone().sum();
    let gradient = (logarithms.exp() * mass.unsqueeze_dim(1) - spread.unsqueeze()).scatter(
        1,
        indices(labels),
        -on_label.unsqueeze_dim(1),
        IndexingUpdateOp::Add,
    );
    let factor = factor.map_or_else(|| loss.ones_like(), |factor| widened(factor.clone()));
    let is_ignored = labels.clone().equal_elem(IGNORED).unsqueeze_dim::<2>(1).expand(dims);
    let gradient = (gradient * averaged(factor, &targets).unsqueeze()).mask_fill(is_ignored, 0.0);
    (gradient.cast(dtype), loss)
}

pub(super) fn scaled(gradient: DynTensor, factor: Tensor<1>) -> Raw {
    let factor = reshaped::<1>(factor.into_dispatch(), &vec![1; gradient.shape().len()]);
    (gradient * factor).into_dispatch()
}
