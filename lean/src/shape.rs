//! Arithmetic on shapes, which most ops take as batch, channels and three spatial axes.

use crate::device::Storage;
use std::ops::Range;

/// The last three of `values`, with `fill` in front where there are fewer.
pub(crate) fn three<T: Copy>(values: &[T], fill: T) -> [T; 3] {
    std::array::from_fn(|axis| (values.len() + axis).checked_sub(3).map_or(fill, |at| values[at]))
}

/// `[batch, channels, depth, height, width]` of a tensor with up to three spatial axes.
pub(crate) fn volume(dims: &[usize]) -> [usize; 5] {
    assert!(
        (2..=5).contains(&dims.len()),
        "expected batch, channels and up to 3 more axes: {dims:?}"
    );
    let [depth, height, width] = three(&dims[2..], 1);
    [dims[0], dims[1], depth, height, width]
}

/// The inverse of [`volume`].
pub(crate) fn of_rank<T: Copy, const D: usize>(volume: [T; 5]) -> [T; D] {
    std::array::from_fn(|axis| volume[if axis < 2 { axis } else { axis + 5 - D }])
}

pub(crate) fn channels_last_strides([_, channels, depth, height, width]: [usize; 5]) -> [usize; 5] {
    let line = width * channels;
    [depth * height * line, 1, height * line, line, channels]
}

pub(crate) fn strides(dims: &[usize], storage: Storage) -> Vec<usize> {
    if storage == Storage::ChannelsLast {
        let all = channels_last_strides(volume(dims));
        return [&all[..2], &all[7 - dims.len()..]].concat();
    }
    (0..dims.len()).map(|axis| dims[axis + 1..].iter().product()).collect()
}

/// It never wraps, since buffers are sized by it.
pub(crate) fn elements(shape: [usize; 5]) -> usize {
    let count = shape.into_iter().try_fold(1usize, usize::checked_mul);
    count.unwrap_or_else(|| panic!("capacity overflow: a tensor of shape {shape:?}"))
}

/// `0..len` in pieces of at most `size`.
pub(crate) fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let size = size.clamp(1, len.max(1));
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// Fills `table` with the offset of each cell of a box, in row-major order.
pub(crate) fn offsets(table: &mut Vec<usize>, extent: [usize; 4], strides: [usize; 4]) {
    table.clear();
    for a in 0..extent[0] {
        for b in 0..extent[1] {
            for c in 0..extent[2] {
                let start = a * strides[0] + b * strides[1] + c * strides[2];
                table.extend((0..extent[3]).map(|d| start + d * strides[3]));
            }
        }
    }
}
