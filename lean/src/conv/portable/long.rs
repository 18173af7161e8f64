//! A 1D convolution as matmuls over blocks of taps, for filters as long as their input.

use super::sliced::{Piece, part};
use crate::conv::geometry::{Geometry, Task};
use crate::device;
use crate::shape::{elements, of_rank, pieces};
use burn::tensor::{Slice, Tensor};
use std::ops::Range;

/// Taps in one running sum. Longer sums lose digits, and leave most of a GPU idle.
const RUN: usize = 1024;

/// Elements per tap: the unfolded input and the weight, and a rearranged copy of each.
fn per_tap(geometry: &Geometry) -> usize {
    2 * geometry.channels_in * (geometry.batch * geometry.axes[2].output + geometry.channels_out)
}

fn taps_at_once(task: &Task) -> usize {
    // Scratch beyond half the operands would buy little speed.
    let operands = elements(task.geometry.input()) + elements(task.geometry.weight());
    (task.workspace.min(operands.max(1 << 16) / 2) / per_tap(&task.geometry))
        .clamp(1, task.geometry.taps())
}

pub(crate) fn scratch(task: &Task) -> usize {
    taps_at_once(task) * per_tap(&task.geometry)
}

/// Blocks that are whole runs, or shorter than one.
fn blocks(task: &Task) -> impl Iterator<Item = (Range<usize>, Geometry)> {
    let (geometry, size) = (task.geometry, taps_at_once(task));
    let size = if size > RUN { size / RUN * RUN } else { size };
    let split = |block: Range<usize>| {
        let runs_end = block.start + block.len() / RUN * RUN;
        [block.start..runs_end, runs_end..block.end]
    };
    let blocks = pieces(geometry.taps(), size).flat_map(split).filter(|taps| !taps.is_empty());
    blocks.map(move |taps| (taps.clone(), geometry.with_first_axis(|axis| axis.only_taps(&taps))))
}

fn rank3<const D: usize>(tensor: &Tensor<D>) -> Tensor<3> {
    Tensor::from_dispatch(tensor.clone().into_dispatch())
}

/// `[batch, channels, positions, taps]`
fn unfolded(x: &Tensor<3>, geometry: Geometry) -> Tensor<4> {
    let axis = geometry.axes[2];
    let stretch = Piece::padded(geometry).input(x);
    let windows: Tensor<4> = match axis.output {
        1 => stretch.unsqueeze_dim(2),
        _ => stretch.unfold(2, axis.span(), axis.stride),
    };
    match axis.dilation {
        1 => windows,
        step => windows.slice_dim(3, Slice::new(0, None, step as isize)),
    }
}

fn of_taps(weight: &Tensor<3>, taps: Range<usize>) -> Tensor<3> {
    let [outputs, inputs, _] = weight.dims();
    part(weight, [0..outputs, 0..inputs, taps])
}

pub(crate) fn forward<const D: usize>(
    task: &Task,
    x: &Tensor<D>,
    weight: &Tensor<D>,
    bias: Option<&Tensor<1>>,
) -> Tensor<D> {
    let (x, weight) = (rank3(x), rank3(weight));
    let [batch, outputs, _, _, positions] = task.geometry.output();
    let share = |(taps, geometry): (Range<usize>, Geometry)| {
        let run = taps.len().min(RUN);
        let runs = geometry.channels_in * taps.len() / run;
        let rows = unfolded(&x, geometry).swap_dims(1, 2).reshape([batch * positions, runs, run]);
        let columns = of_taps(&weight, taps).reshape([outputs, runs, run]);
        rows.swap_dims(0, 1).matmul(columns.permute([1, 2, 0])).sum_dim(0)
    };
    let bias = bias.map(|bias| bias.clone().reshape([1, 1, outputs]));
    let sum = blocks(task).map(share).chain(bias).reduce(Tensor::add).expect("a filter has taps");
    Tensor::from_dispatch(sum.reshape([batch, positions, outputs]).swap_dims(1, 2).into_dispatch())
}

pub(crate) fn input_gradient<const D: usize>(
    task: &Task,
    weight: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let (weight, gradient, dims) = (rank3(weight), rank3(gradient), of_rank(task.geometry.input()));
    let add = |total, (taps, geometry)| {
        Some(Piece::padded(geometry).add_input_gradient(
            total,
            dims,
            of_taps(&weight, taps),
            gradient.clone(),
        ))
    };
    Tensor::from_dispatch(blocks(task).fold(None, add).expect("a filter has taps").into_dispatch())
}

pub(crate) fn weight_gradient<const D: usize>(
    task: &Task,
    x: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let (x, dims) = (rank3(x), of_rank::<_, 3>(task.geometry.weight()));
    let [outputs, inputs, _] = dims;
    let gradient: Tensor<2> = rank3(gradient).swap_dims(0, 1).flatten(1, 2);
    let mut whole = device::once_allocated(Tensor::<3>::empty(dims, (&x.device(), x.dtype())));
    for (taps, geometry) in blocks(task) {
        let rows = unfolded(&x, geometry)
            .swap_dims(1, 2)
            .reshape([gradient.dims()[1], inputs * taps.len()]);
        // With one position this is an outer product, which matrix kernels handle badly.
        let share = if gradient.dims()[1] == 1 {
            gradient.clone() * rows
        } else {
            gradient.clone().matmul(rows)
        };
        let share = share.reshape([outputs, inputs, taps.len()]);
        whole = whole.slice_assign([0..outputs, 0..inputs, taps], share);
    }
    Tensor::from_dispatch(whole.into_dispatch())
}
