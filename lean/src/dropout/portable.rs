//! Dropout with a stored boolean mask.

use super::ApplyMask;
use crate::raw::DynTensor;
use burn::tensor::Distribution;

pub(super) fn draw_mask(rate: f64, x: &DynTensor) -> ApplyMask {
    let is_dropped = x.random_like(Distribution::Bernoulli(rate)).greater_elem(0.5);
    Box::new(move |values| values.mask_fill(is_dropped.clone(), 0.0) / (1.0 - rate))
}
