//! Runs the backend's own convolution on slices whose unfolded matrix would fit the workspace.

use crate::conv::geometry::{Axis, Geometry, Task};
use crate::device;
use crate::raw::shaped;
use crate::shape::{elements, of_rank, pieces};
use burn::backend::{Dispatch, ops::ModuleOps};
use burn::tensor::Tensor;
use burn::tensor::ops::{ConvOptions, PadMode};
use std::ops::Range;

/// How the stretch that an axis reads lies on the input.
struct Overlap {
    /// Empty if it is all padding.
    inside: Range<usize>,
    before: usize,
    after: usize,
    /// Padding that the backend can add itself.
    native: usize,
}

impl Overlap {
    fn of(axis: &Axis) -> Self {
        match axis.symmetric_padding() {
            Some(native) => Self { inside: 0..axis.input, before: 0, after: 0, native },
            None => Self::explicit(axis),
        }
    }

    fn explicit(axis: &Axis) -> Self {
        let clamp = |position: isize| position.clamp(0, axis.input as isize) as usize;
        let inside = clamp(-axis.padding)..clamp(axis.reach() as isize - axis.padding);
        let before = (axis.padding.max(0) as usize).min(axis.reach());
        Self { before, after: axis.reach() - before - inside.len(), inside, native: 0 }
    }

    fn len(&self) -> usize {
        self.before + self.inside.len() + self.after
    }
}

/// A part of a convolution: some samples, and their input under some outputs or taps.
pub(crate) struct Piece {
    samples: Range<usize>,
    geometry: Geometry,
    overlaps: [Overlap; 3],
}

impl Piece {
    pub fn new(samples: Range<usize>, geometry: Geometry) -> Self {
        // Burn's grouped conv1d gets its weight gradient wrong if the stride leaves input unread.
        let is_grouped_1d = geometry.groups > 1 && geometry.first_axis == 2;
        let overlap = if is_grouped_1d { Overlap::explicit } else { Overlap::of };
        Self { samples, overlaps: geometry.axes.each_ref().map(overlap), geometry }
    }

    /// With all padding written out.
    pub fn padded(geometry: Geometry) -> Self {
        let overlaps = geometry.axes.each_ref().map(Overlap::explicit);
        Self { samples: 0..geometry.batch, overlaps, geometry }
    }

    fn shape<const D: usize>(&self) -> [usize; D] {
        let [depth, height, width] = self.overlaps.each_ref().map(Overlap::len);
        of_rank([self.samples.len(), self.geometry.channels_in, depth, height, width])
    }

    fn ranges<const D: usize>(
        &self,
        samples: Range<usize>,
        axis: fn(&Overlap) -> Range<usize>,
    ) -> [Range<usize>; D] {
        std::array::from_fn(|at| match at {
            0 => samples.clone(),
            1 => 0..self.geometry.channels_in,
            _ => axis(&self.overlaps[at + 3 - D]),
        })
    }

    fn is_all_padding(&self) -> bool {
        self.overlaps.iter().any(|overlap| overlap.inside.is_empty())
    }

    pub fn input<const D: usize>(&self, x: &Tensor<D>) -> Tensor<D> {
        if self.is_all_padding() {
            return Tensor::zeros(self.shape::<D>(), (&x.device(), x.dtype()));
        }
        let inside = part(x, self.ranges(self.samples.clone(), |overlap| overlap.inside.clone()));
        if inside.dims() == self.shape() {
            return inside;
        }
        let [depth, height, width] =
            self.overlaps.each_ref().map(|overlap| (overlap.before, overlap.after));
        inside.pad(of_rank::<_, D>([(0, 0), (0, 0), depth, height, width]), PadMode::Constant(0.0))
    }

    fn forward<const D: usize>(
        &self,
        x: Tensor<D>,
        weight: Tensor<D>,
        bias: Option<Tensor<1>>,
    ) -> Tensor<D> {
        let ([x, w], bias) =
            ([x, weight].map(Tensor::into_dispatch), bias.map(Tensor::into_dispatch));
        Tensor::from_dispatch(match D {
            3 => Dispatch::conv1d(x, w, bias, self.options()),
            4 => Dispatch::conv2d(x, w, bias, self.options()),
            _ => Dispatch::conv3d(x, w, bias, self.options()),
        })
    }

    /// With the padding that [`Self::input`] adds.
    fn input_gradient<const D: usize>(&self, weight: Tensor<D>, gradient: Tensor<D>) -> Tensor<D> {
        let [x, w, g] =
            [shaped(self.shape(), &gradient), weight, gradient].map(Tensor::into_dispatch);
        Tensor::from_dispatch(match D {
            3 => Dispatch::conv1d_x_backward(x, w, g, self.options()),
            4 => Dispatch::conv2d_x_backward(x, w, g, self.options()),
            _ => Dispatch::conv3d_x_backward(x, w, g, self.options()),
        })
    }

    fn weight_gradient<const D: usize>(&self, x: Tensor<D>, gradient: Tensor<D>) -> Tensor<D> {
        let weight = shaped(of_rank(self.geometry.weight()), &x);
        let [x, w, g] = [x, weight, gradient].map(Tensor::into_dispatch);
        Tensor::from_dispatch(match D {
            3 => Dispatch::conv1d_weight_backward(x, w, g, self.options()),
            4 => Dispatch::conv2d_weight_backward(x, w, g, self.options()),
            _ => Dispatch::conv3d_weight_backward(x, w, g, self.options()),
        })
    }

    fn options<const N: usize>(&self) -> ConvOptions<N> {
        let axis = |at: usize| self.geometry.axes[at + 3 - N];
        ConvOptions::new(
            std::array::from_fn(|at| axis(at).stride),
            std::array::from_fn(|at| self.overlaps[at + 3 - N].native),
            std::array::from_fn(|at| axis(at).dilation),
            self.geometry.groups,
        )
    }

    /// Adds this piece's share to the gradient of the whole input, of shape `dims`.
    pub fn add_input_gradient<const D: usize>(
        &self,
        total: Option<Tensor<D>>,
        dims: [usize; D],
        weight: Tensor<D>,
        gradient: Tensor<D>,
    ) -> Tensor<D> {
        let zeros = |like: &Tensor<D>| Tensor::zeros(dims, (&like.device(), like.dtype()));
        if self.is_all_padding() {
            return total.unwrap_or_else(|| zeros(&gradient));
        }
        let padded = self.input_gradient(weight, gradient);
        let unpadded = |overlap: &Overlap| overlap.before..overlap.before + overlap.inside.len();
        let share = part(&padded, self.ranges(0..self.samples.len(), unpadded));
        let target: [_; D] = self.ranges(self.samples.clone(), |overlap| overlap.inside.clone());
        match total {
            None if share.dims() == dims => share,
            None => device::once_allocated(zeros(&share)).slice_assign(target, share),
            Some(total) => {
                let sum = share + total.clone().slice(target.clone());
                total.slice_assign(target, sum)
            }
        }
    }
}

/// A slice, without the copy when it is the whole tensor.
pub(crate) fn part<const D: usize>(tensor: &Tensor<D>, ranges: [Range<usize>; D]) -> Tensor<D> {
    let is_whole = ranges.iter().map(Range::len).eq(tensor.dims());
    if is_whole { tensor.clone() } else { tensor.clone().slice(ranges) }
}

/// The `channels` of `x` and the stretch of its first axis that `geometry` reads, and the geometry on that.
pub(crate) fn needed_part<const D: usize>(
    x: Tensor<D>,
    channels: Range<usize>,
    geometry: Geometry,
) -> (Tensor<D>, Geometry) {
    let inside = Overlap::of(&geometry.axes[geometry.first_axis]).inside;
    let inside = if inside.is_empty() { 0..x.dims()[2] } else { inside };
    let mut ranges = x.dims().map(|len| 0..len);
    (ranges[1], ranges[2]) = (channels, inside.clone());
    let shift = |axis: Axis| Axis {
        input: inside.len(),
        padding: axis.padding + inside.start as isize,
        ..axis
    };
    (part(&x, ranges), geometry.with_first_axis(shift))
}

/// Elements of the unfolded input, the input and the output, for one sample and one output
/// position of the first axis.
fn per_row(geometry: &Geometry) -> usize {
    let rows = geometry.batch * geometry.axes[geometry.first_axis].output;
    let unfolded = elements(geometry.output()) / geometry.channels_out
        * geometry.channels_in
        * geometry.taps();
    (unfolded + elements(geometry.input()) + elements(geometry.output())).div_ceil(rows)
}

/// Samples and first-axis outputs in a slice.
fn slice_size(task: &Task) -> (usize, usize) {
    let outputs = task.geometry.axes[task.geometry.first_axis].output;
    let rows = (task.workspace / per_row(&task.geometry)).max(1);
    ((rows / outputs).clamp(1, task.geometry.batch), rows.min(outputs))
}

pub(crate) fn scratch(task: &Task) -> usize {
    let (samples, rows) = slice_size(task);
    samples * rows * per_row(&task.geometry)
}

/// Each slice, and where it lies in the output.
fn slices<const D: usize>(task: &Task) -> impl Iterator<Item = (Piece, [Range<usize>; D])> {
    let (geometry, (samples, rows)) = (task.geometry, slice_size(task));
    pieces(geometry.batch, samples).flat_map(move |samples| {
        pieces(geometry.axes[geometry.first_axis].output, rows).map(move |rows| {
            let mut ranges = of_rank::<_, D>(geometry.output()).map(|len| 0..len);
            (ranges[0], ranges[2]) = (samples.clone(), rows.clone());
            (
                Piece::new(
                    samples.clone(),
                    geometry.with_first_axis(|axis| axis.only_outputs(&rows)),
                ),
                ranges,
            )
        })
    })
}

pub(crate) fn forward<const D: usize>(
    task: &Task,
    x: &Tensor<D>,
    weight: &Tensor<D>,
    bias: Option<&Tensor<1>>,
) -> Tensor<D> {
    let dims: [usize; D] = of_rank(task.geometry.output());
    let mut whole = None;
    let empty = || device::once_allocated(Tensor::empty(dims, (&x.device(), x.dtype())));
    for (piece, ranges) in device::rounds(&x.device(), slices::<D>(task)) {
        let output = piece.forward(piece.input(x), weight.clone(), bias.cloned());
        if output.dims() == dims {
            return output;
        }
        whole = Some(whole.unwrap_or_else(empty).slice_assign(ranges, output));
    }
    whole.unwrap_or_else(empty)
}

pub(crate) fn input_gradient<const D: usize>(
    task: &Task,
    weight: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let dims = of_rank(task.geometry.input());
    let add = |total, (piece, ranges): (Piece, _)| {
        Some(piece.add_input_gradient(total, dims, weight.clone(), part(gradient, ranges)))
    };
    let slices = device::rounds(&gradient.device(), slices::<D>(task));
    slices.fold(None, add).expect("a convolution has at least one output")
}

pub(crate) fn weight_gradient<const D: usize>(
    task: &Task,
    x: &Tensor<D>,
    gradient: &Tensor<D>,
) -> Tensor<D> {
    let share =
        |(piece, ranges): (Piece, _)| piece.weight_gradient(piece.input(x), part(gradient, ranges));
    let slices = device::rounds(&x.device(), slices::<D>(task));
    slices.map(share).reduce(Tensor::add).expect("a convolution has at least one output")
}
