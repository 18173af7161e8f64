//! The portable form of cheap ops: Burn's own, which run again in the backward pass.

use crate::device::{self, default_workspace};
use crate::graph;
use crate::raw::{DynTensor, Flow, Raw, any_rank, reshaped};
use crate::shape::pieces;
use burn::tensor::Tensor;

/// Temporaries of the input's size that such a formula may make.
const COPIES: usize = 8;

/// How many rows to differentiate at once.
fn rows_at_once(rows: usize, width: usize, workspace: usize) -> usize {
    /// With at least this many parts, the temporaries stay well below those of Burn's own backward pass.
    const MIN_PARTS: usize = 4;
    /// More parts would take too many launches, whatever the workspace.
    const MAX_PARTS: usize = 32;
    /// A tensor of this size is not worth splitting.
    const MIN_ELEMENTS: usize = 1 << 15;
    let within_workspace = workspace / (COPIES * size_of::<f32>() * width).max(1);
    let preferred = rows.div_ceil(MIN_PARTS).max(MIN_ELEMENTS / width.max(1));
    preferred.min(within_workspace).max(rows.div_ceil(MAX_PARTS))
}

/// The gradients of `formula(rows, weights)`, which treats each row on its own, a few rows at a time.
/// The gradient of `rows` comes first.
pub(crate) fn gradients(
    mut rows: Tensor<2>,
    weights: &[Tensor<1>],
    gradient: Tensor<2>,
    formula: impl Fn(Tensor<2>, &[Tensor<1>]) -> Tensor<2>,
) -> Flow {
    let ([count, width], device) = (rows.dims(), rows.device());
    let parts =
        Vec::from_iter(pieces(count, rows_at_once(count, width, default_workspace(&device))));
    let (handles, mut totals) =
        (std::iter::repeat_n(gradient, parts.len()), vec![None; weights.len()]);
    for (part, gradient) in parts.into_iter().zip(handles) {
        let input = device::autodiff(rows.clone().slice_dim(0, part.clone())).require_grad();
        let leaves =
            Vec::from_iter(weights.iter().map(|w| device::autodiff(w.clone()).require_grad()));
        let output = formula(input.clone(), &leaves).into_dispatch();
        let seed = gradient.slice_dim(0, part.clone()).into_dispatch();
        let Some(mut found) = graph::backward_from(vec![(output, seed)]) else { continue };
        for (total, leaf) in totals.iter_mut().zip(&leaves) {
            *total = total.take().into_iter().chain(found.take(leaf)).reduce(Tensor::add);
        }
        if let Some(own) = found.take(&input) {
            device::release(input.into_dispatch());
            // Each part of the input is overwritten by its own gradient.
            rows = if part.len() == count { own } else { rows.slice_assign([part, 0..width], own) };
        }
    }
    let of_weights = totals.into_iter().map(|total| total.map(Tensor::into_dispatch));
    [Some(rows.into_dispatch())].into_iter().chain(of_weights).collect()
}

/// The gradient of an element-wise function.
pub(crate) fn of_each_value(
    x: DynTensor,
    gradient: DynTensor,
    function: impl Fn(Tensor<2>) -> Tensor<2>,
) -> DynTensor {
    let shape = x.shape();
    let width = shape
        .last()
        .copied()
        .filter(|width| width * 32 <= shape.num_elements())
        .unwrap_or(1)
        .max(1);
    let [rows, gradient] = [x, gradient]
        .map(|x| reshaped::<2>(x.into_dispatch(), &[shape.num_elements() / width, width]));
    let found: Option<Raw> = gradients(rows, &[], gradient, |x, _| function(x)).remove(0);
    any_rank(reshaped::<1>(found.expect("the rows have a gradient"), &shape).into_dispatch())
}
