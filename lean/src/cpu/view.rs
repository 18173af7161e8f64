//! Reads a CPU tensor in place, whatever its layout.

use super::copy::{self, Axis};
use crate::device::{CpuKernel, Implementation, Kernels, Needs, Output, Storage, select};
use crate::raw::{DynTensor, Raw, any_rank, exactly};
use crate::shape::{strides, three, volume};
use burn::backend::TensorMetadata;
use burn::backend::{Flex, flex::FlexTensor};
use burn::tensor::{DType, Tensor};
use std::ops::Range;

/// A tensor as `[batch, channels, depth, height, width]`, with strides that are not negative.
pub(crate) struct View {
    tensor: FlexTensor,
    pub dims: [usize; 5],
    pub strides: [usize; 5],
}

pub(crate) fn primitive<const D: usize>(tensor: Tensor<D>) -> FlexTensor {
    assert_eq!(tensor.dtype(), DType::F32, "tensors of one op must share a type");
    any_primitive(tensor.into_dispatch())
}

/// In `f32` or in half precision.
pub(crate) fn any_primitive(raw: Raw) -> FlexTensor {
    let tensor = Tensor::<1>::from_dispatch(raw);
    tensor.try_into_primitive::<Flex>().expect("tensors of one op must share a device")
}

pub(super) fn is_channels_last(tensor: &FlexTensor) -> bool {
    let (dims, own) = (tensor.layout().shape(), tensor.layout().strides());
    let expected = strides(dims, Storage::ChannelsLast);
    (0..dims.len()).all(|axis| dims[axis] == 1 || own[axis] == expected[axis] as isize)
}

pub(super) fn row_major(tensor: FlexTensor) -> FlexTensor {
    match tensor.layout().strides().iter().any(|stride| *stride < 0) {
        _ if tensor.is_contiguous() => tensor,
        true => tensor.to_contiguous(),
        false => copy::stored(&tensor, Storage::RowMajor),
    }
}

/// Copies it unless its last axis is a stretch of memory, and no stride is negative.
pub(crate) fn with_lines(tensor: FlexTensor) -> FlexTensor {
    let (dims, strides) = (tensor.layout().shape(), tensor.layout().strides());
    let has_lines = strides.last() == Some(&1) || dims.last() == Some(&1);
    if has_lines && strides.iter().all(|stride| *stride >= 0) { tensor } else { row_major(tensor) }
}

/// The elements of a tensor in row-major order, copied only if they are not.
pub(crate) struct Dense(FlexTensor);

impl Dense {
    pub fn of<const D: usize>(tensor: Tensor<D>) -> Self {
        let tensor = primitive(tensor);
        Self(row_major(tensor))
    }

    pub fn values(&self) -> &[f32] {
        let layout = self.0.layout();
        &self.0.storage()[layout.start_offset()..][..layout.num_elements()]
    }
}

impl View {
    pub fn of<const D: usize>(tensor: Tensor<D>) -> Self {
        let dims = volume(&tensor.shape());
        let mut tensor = primitive(tensor);
        if tensor.layout().strides().iter().any(|stride| *stride < 0) {
            tensor = tensor.to_contiguous();
        }
        let own = tensor.layout().strides();
        let [depth, height, width] = three(&own[2..], 0);
        let strides = [own[0], own[1], depth, height, width].map(|stride| stride as usize);
        Self { tensor, dims, strides }
    }

    /// Copies it unless its last axis is a stretch of memory.
    pub fn of_lines<const D: usize>(tensor: Tensor<D>) -> Self {
        Self::of(Tensor::<D>::from_primitive::<Flex>(with_lines(primitive(tensor))))
    }

    /// From the first element on.
    pub fn values(&self) -> &[f32] {
        &self.tensor.storage()[self.tensor.layout().start_offset()..]
    }

    pub fn is_channels_last(&self) -> bool {
        is_channels_last(&self.tensor)
    }

    /// The elements from a box's corner on, and its strides, if it lies inside the tensor with its
    /// channels side by side, so that it need not be gathered.
    pub fn in_place(
        &self,
        origin: [isize; 4],
        extent: [usize; 4],
        channel: usize,
    ) -> Option<(&[f32], [usize; 4])> {
        let mut start = channel;
        let strides = [0, 2, 3, 4].map(|axis| self.strides[axis]);
        for (axis, len) in [0, 2, 3, 4].map(|axis| self.dims[axis]).into_iter().enumerate() {
            let first =
                usize::try_from(origin[axis]).ok().filter(|first| first + extent[axis] <= len)?;
            start += first * strides[axis];
        }
        (self.strides[1] == 1 || self.dims[1] == 1).then(|| (&self.values()[start..], strides))
    }

    /// Copies a box to `target`, channels-last and `width` floats to a position. Whatever lies
    /// outside the tensor, or beyond `channels`, becomes zero.
    ///
    /// `origin` and `extent` are over batch, depth, height and width.
    pub fn gather(
        &self,
        origin: [isize; 4],
        extent: [usize; 4],
        channels: Range<usize>,
        width: usize,
        target: &mut [f32],
    ) {
        let values = self.values();
        let [batch, _, depth, height, columns] = self.dims;
        let [per_sample, per_channel, per_plane, per_line, per_column] = self.strides;
        let inside = |at: usize, axis: usize, len: usize| {
            at.checked_add_signed(origin[axis]).filter(|at| *at < len)
        };
        let clamp = |column: isize| (column - origin[3]).clamp(0, extent[3] as isize) as usize;
        let (first, end, count) = (clamp(0), clamp(columns as isize), channels.len());
        let is_packed = per_channel == 1 || count == 1;

        let mut lines = target.chunks_exact_mut(extent[3] * width);
        for n in 0..extent[0] {
            for d in 0..extent[1] {
                for (h, line) in (0..extent[2]).zip(&mut lines) {
                    let place = (inside(n, 0, batch), inside(d, 1, depth), inside(h, 2, height));
                    let ((Some(n), Some(d), Some(h)), true) = (place, first < end) else {
                        line.fill(0.0);
                        continue;
                    };
                    let column = (origin[3] + first as isize) as usize;
                    let start = n * per_sample + d * per_plane + h * per_line + column * per_column;
                    let source = &values[start + channels.start * per_channel..];
                    if first > 0 {
                        line[..first * width].fill(0.0);
                    }
                    if end < extent[3] {
                        line[end * width..].fill(0.0);
                    }
                    let line = &mut line[first * width..end * width];
                    if is_packed && per_column == count && count == width {
                        line.copy_from_slice(&source[..line.len()]);
                        continue;
                    }
                    if count < width {
                        line.fill(0.0);
                    }
                    let positions = Axis { len: end - first, from: per_column, to: width };
                    copy::plane(
                        source,
                        line,
                        positions,
                        Axis { len: count, from: per_channel, to: 1 },
                    );
                }
            }
        }
    }
}

/// Stores a tensor densely in the given order, and copies it only if it is stored otherwise.
struct Rearrange(Storage);

impl CpuKernel for Rearrange {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Output { only_rearranges: true, ..Output::new(&inputs[0].shape(), self.0) }.into()
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [x] = exactly(inputs).map(any_primitive);
        let stored = if self.0 == Storage::ChannelsLast { by_channel(x) } else { row_major(x) };
        vec![DynTensor::from_primitive::<Flex>(stored).into_dispatch()]
    }
}

/// The same tensor, stored densely and channels-last.
pub(crate) fn channels_last<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    Tensor::from_dispatch(Rearrange(Storage::ChannelsLast).launch_one([tensor.into_dispatch()]))
}

pub(super) fn by_channel(tensor: FlexTensor) -> FlexTensor {
    if is_channels_last(&tensor) { tensor } else { copy::stored(&tensor, Storage::ChannelsLast) }
}

/// The same tensor, stored row-major. Burn would copy it on one thread. Off the CPU it stays as it is.
pub(crate) fn in_rows(x: DynTensor) -> DynTensor {
    match select(&Kernels::cpu_only("a change of layout"), &x) {
        Implementation::Cpu => {
            any_rank(Rearrange(Storage::RowMajor).launch_one([x.into_dispatch()]))
        }
        _ => x,
    }
}
