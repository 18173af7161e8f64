//! Copies values from one order of storage or type to another, in tiles that stay in cache.

use super::tasks::{self, Shared};
use super::values::{Slots, UninitOutput, Values};
use super::vector::{AHEAD, LANES, prefetch};
use crate::device::Storage;
use crate::shape::{pieces, strides};
use burn::backend::flex::FlexTensor;
use bytemuck::Pod;
use std::mem::MaybeUninit;
use std::ops::Range;

const TILE: usize = 1 << 12;
/// Of a tile that is transposed: whole cache lines on both sides.
const SIDE: usize = 32;

/// An axis, with its strides in the source and in the target.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub len: usize,
    pub from: usize,
    pub to: usize,
}

/// Copies a plane, whose `columns` are the nearer in the target.
pub(crate) fn plane(source: &[f32], target: &mut [f32], rows: Axis, columns: Axis) {
    // SAFETY: the borrow is exclusive.
    unsafe { into_shared(source, Shared::new(target), 0, rows, columns) }
}

/// # Safety
///
/// No other thread may touch the plane's places in `target`.
#[inline]
pub(crate) unsafe fn into_shared<T: Pod>(
    source: &[T],
    target: Shared<T>,
    start: usize,
    rows: Axis,
    columns: Axis,
) {
    let last = |step: fn(&Axis) -> usize| {
        (rows.len - 1) * step(&rows) + (columns.len - 1) * step(&columns)
    };
    assert!(rows.len > 0 && columns.len > 0 && last(|axis| axis.from) < source.len());
    let (source, target) = (source.as_ptr(), target.pointer(start, last(|axis| axis.to) + 1));
    let from =
        |row: usize, column: usize| source.wrapping_add(row * rows.from + column * columns.from);
    let to = |row: usize, column: usize| target.wrapping_add(row * rows.to + column * columns.to);
    // SAFETY: throughout, both farthest corners are checked above.
    match [columns.from, columns.to] {
        [1, 1] if columns.len >= 32 => {
            // The processor does not foresee short rows that lie apart.
            let is_short = columns.len < AHEAD / 4 && rows.from > columns.len;
            let (fetched, later) = (if is_short { columns.len } else { 0 }, AHEAD / columns.len);
            return (0..rows.len).for_each(|row| unsafe {
                for column in (0..fetched).step_by(LANES) {
                    prefetch(from(row + later, column).cast());
                }
                to(row, 0).copy_from_nonoverlapping(from(row, 0), columns.len)
            });
        }
        [1, 1] if columns.len >= 4 => {
            for row in 0..rows.len {
                for column in fours(0..columns.len) {
                    unsafe { to(row, column).copy_from_nonoverlapping(from(row, column), 4) };
                }
            }
            return;
        }
        [0, 1] if columns.len >= 8 => {
            return (0..rows.len).for_each(|row| unsafe {
                let slots = std::slice::from_raw_parts_mut(to(row, 0).cast(), columns.len);
                slots.fill(MaybeUninit::new(from(row, 0).read()));
            });
        }
        #[cfg(target_arch = "x86_64")]
        [_, 1] if size_of::<T>() == 4 && rows.from == 1 && rows.len.min(columns.len) >= 4 => {
            use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_storeu_ps};
            // Sixteen columns fill a cache line of each row.
            for band in pieces(columns.len, 16) {
                for row in fours(0..rows.len) {
                    for column in fours(band.clone()) {
                        // SAFETY: every x86-64 has SSE.
                        unsafe {
                            let read = |at: usize| _mm_loadu_ps(from(row, column + at).cast());
                            let [mut a, mut b, mut c, mut d] = [read(0), read(1), read(2), read(3)];
                            _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
                            for (at, line) in [a, b, c, d].into_iter().enumerate() {
                                _mm_storeu_ps(to(row + at, column).cast(), line);
                            }
                        }
                    }
                }
            }
            return;
        }
        #[cfg(target_arch = "x86_64")]
        [_, 1] if size_of::<T>() == 2 && rows.from == 1 && rows.len.min(columns.len) >= 4 => {
            use std::arch::x86_64::{
                _mm_loadl_epi64, _mm_unpackhi_epi32, _mm_unpacklo_epi16, _mm_unpacklo_epi32,
            };
            for band in pieces(columns.len, 32) {
                for row in fours(0..rows.len) {
                    for column in fours(band.clone()) {
                        // SAFETY: every x86-64 has SSE2.
                        unsafe {
                            let read = |at: usize| _mm_loadl_epi64(from(row, column + at).cast());
                            let (a, b) = (
                                _mm_unpacklo_epi16(read(0), read(1)),
                                _mm_unpacklo_epi16(read(2), read(3)),
                            );
                            let lines: [u64; 4] = bytemuck::cast([
                                _mm_unpacklo_epi32(a, b),
                                _mm_unpackhi_epi32(a, b),
                            ]);
                            for (at, line) in lines.into_iter().enumerate() {
                                to(row + at, column).cast::<u64>().write_unaligned(line);
                            }
                        }
                    }
                }
            }
            return;
        }
        _ => {}
    }
    let copy = |row, column| unsafe { to(row, column).write(from(row, column).read()) };
    if columns.len >= rows.len.min(8) {
        (0..rows.len).for_each(|row| (0..columns.len).for_each(|column| copy(row, column)));
    } else {
        (0..columns.len).for_each(|column| (0..rows.len).for_each(|row| copy(row, column)));
    }
}

/// [`into_shared`] for a tile, with a `convert` that writes a value for each that it reads.
unsafe fn converted<S: Pod, T: Pod>(
    source: &[S],
    target: Shared<T>,
    start: usize,
    [rows, columns]: [Axis; 2],
    convert: impl Fn(&[S], &mut [MaybeUninit<T>]),
) {
    let (width, len) = (columns.len, rows.len * columns.len);
    if [columns.from, columns.to] == [1, 1] && width >= SIDE {
        return (0..rows.len).for_each(|row| {
            convert(&source[row * rows.from..][..width], unsafe {
                target.part(start + row * rows.to, width)
            })
        });
    }
    let (mut before, mut after) = ([MaybeUninit::uninit(); TILE], [MaybeUninit::uninit(); TILE]);
    let (before, after) = (&mut before[..len], &mut after[..len]);
    // SAFETY: each step writes all of the tile that the next one reads.
    unsafe {
        into_shared(
            source,
            Shared::unwritten(before),
            0,
            Axis { to: width, ..rows },
            Axis { to: 1, ..columns },
        );
        if [rows.to, columns.to] == [width, 1] {
            return convert(before.assume_init_ref(), target.part(start, len));
        }
        convert(before.assume_init_ref(), after);
        into_shared(
            after.assume_init_ref(),
            target,
            start,
            Axis { from: width, ..rows },
            Axis { from: 1, ..columns },
        );
    }
}

/// [`into_shared`] for a tile of any types.
unsafe fn tile(source: Values, target: Slots, start: usize, both @ [rows, columns]: [Axis; 2]) {
    unsafe {
        match (source, target) {
            (Values::Full(source), Slots::Full(target)) => {
                into_shared(source, target, start, rows, columns)
            }
            (Values::Full(source), Slots::Half(half, target)) => {
                converted(source, target, start, both, |wide, bits| half.narrow(wide, bits))
            }
            (Values::Half(half, source), Slots::Full(target)) => {
                converted(source, target, start, both, |bits, wide| _ = half.widen(bits, wide))
            }
            (Values::Half(own, source), Slots::Half(half, target)) => {
                assert!(own == half, "tensors of one op must share a type");
                into_shared(source, target, start, rows, columns)
            }
        }
    }
}

/// Where groups of four start that cover a range. The last moves back until it ends with the range.
#[inline(always)]
fn fours(range: Range<usize>) -> impl Iterator<Item = usize> {
    (0..range.len().div_ceil(4)).map(move |at| (range.start + 4 * at).min(range.end - 4))
}

/// In the target's order, and with those joined that follow each other on both sides.
fn joined(mut axes: Vec<Axis>) -> Vec<Axis> {
    axes.retain(|axis| axis.len > 1);
    axes.sort_by_key(|axis| std::cmp::Reverse(axis.to));
    axes.dedup_by(|inner, outer| {
        let follows = outer.from == inner.len * inner.from && outer.to == inner.len * inner.to;
        if follows {
            *outer = Axis { len: outer.len * inner.len, ..*inner };
        }
        follows
    });
    axes
}

/// Copies `tensor` to a box of `target`, which has all of `dims` and is stored as `storage`.
/// The box starts at `corner`.
pub(crate) fn place(
    tensor: &FlexTensor,
    target: Slots,
    (dims, storage): (&[usize], Storage),
    corner: &[usize],
) {
    let (layout, to) = (tensor.layout(), strides(dims, storage));
    if layout.strides().iter().any(|stride| *stride < 0) {
        return place(&tensor.to_contiguous(), target, (dims, storage), corner);
    }
    let axis = |at: usize| Axis {
        len: layout.shape()[at],
        from: layout.strides()[at] as usize,
        to: to[at],
    };
    assert!((0..dims.len()).all(|at| axis(at).len > 0 && corner[at] + axis(at).len <= dims[at]));
    let source = Values::of(tensor);
    let start: usize = corner.iter().zip(&to).map(|(at, step)| at * step).sum();

    const NONE: Axis = Axis { len: 1, from: 0, to: 0 };
    let mut outer = joined((0..dims.len()).map(axis).collect());
    let columns = outer.pop().unwrap_or(NONE);
    let turned = outer.iter().rposition(|axis| axis.from == 1 && columns.from > 1);
    let rows = turned.or(outer.len().checked_sub(1)).map_or(NONE, |at| outer.remove(at));
    let width = columns.len.min(if turned.is_some() { SIDE.max(TILE / rows.len) } else { TILE });
    let height = rows.len.min(TILE / width);
    let tiles = |axis: Axis, size: usize| Axis {
        len: axis.len.div_ceil(size),
        from: axis.from * size,
        to: axis.to * size,
    };
    outer.extend([tiles(rows, height), tiles(columns, width)]);

    let count: usize = outer.iter().map(|axis| axis.len).product();
    tasks::each(layout.num_elements(), pieces(count, 8 * TILE / (width * height)), |tiles| {
        let (mut place, mut rest) = (vec![0; outer.len()], tiles.start);
        for (at, axis) in place.iter_mut().zip(&outer).rev() {
            (*at, rest) = (rest % axis.len, rest / axis.len);
        }
        for _ in tiles {
            let (from, to) = place.iter().zip(&outer).fold((0, start), |(from, to), (at, axis)| {
                (from + at * axis.from, to + at * axis.to)
            });
            let cut = |axis: Axis, size: usize, back: usize| Axis {
                len: size.min(axis.len - place[place.len() - back] * size),
                ..axis
            };
            let sides = [cut(rows, height, 2), cut(columns, width, 1)];
            // SAFETY: each task has its own tiles, and no two places of a box are one.
            unsafe { tile(source.at(from..source.len()), target, to, sides) };
            for (at, axis) in place.iter_mut().zip(&outer).rev() {
                *at = if *at + 1 < axis.len { *at + 1 } else { 0 };
                if *at > 0 {
                    break;
                }
            }
        }
    });
}

pub(crate) fn stored(tensor: &FlexTensor, storage: Storage) -> FlexTensor {
    let layout = tensor.layout();
    let (dims, mut scratch) =
        (layout.shape(), UninitOutput::new(layout.num_elements(), tensor.dtype()));
    if !dims.contains(&0) {
        place(tensor, scratch.slots(), (dims, storage), &vec![0; dims.len()]);
    }
    // SAFETY: the box is all of it.
    unsafe { scratch.into_flex(dims, storage) }
}
