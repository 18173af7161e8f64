//! The operands of a matmul, and how they are packed for the micro-kernel.

use super::copy::{self, Axis};
use super::matmul::{Matmul, Onto, PANEL};
use super::tasks::Shared;
use super::vector::{LANES, lanes, padded, prefetch};
use crate::shape::pieces;
use std::ops::Range;

/// Rows of the left operand that meet each of a packed block's panels in turn.
pub(super) const ROWS: usize = 48;
/// The rows that the micro-kernel takes at once.
pub(super) const STRIP: usize = 6;

/// Either its rows or its columns are stretches of memory.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(super) values: &'a [f32],
    pub rows: usize,
    pub columns: usize,
    pub(super) steps: [usize; 2],
}

impl<'a> Matrix<'a> {
    /// With rows that start `step` apart.
    pub fn new(values: &'a [f32], [rows, columns]: [usize; 2], step: usize) -> Self {
        Self { values, rows, columns, steps: [step, 1] }
    }

    pub fn dense(values: &'a [f32], dims: [usize; 2]) -> Self {
        Self::new(values, dims, dims[1])
    }

    pub fn transposed(self) -> Self {
        let steps = [self.steps[1], self.steps[0]];
        Self { rows: self.columns, columns: self.rows, steps, ..self }
    }

    pub fn transposed_if(self, is_transposed: bool) -> Self {
        if is_transposed { self.transposed() } else { self }
    }

    pub fn of_rows(self, rows: &Range<usize>) -> Self {
        Self { values: &self.values[rows.start * self.steps[0]..], rows: rows.len(), ..self }
    }

    pub(super) fn of_columns(self, columns: &Range<usize>) -> Self {
        self.transposed().of_rows(columns).transposed()
    }

    /// Lays it out as a right operand in `scratch`, of [`packed_len`] floats or more.
    pub fn packed<'r>(self, scratch: &'r mut [f32]) -> Packed<'r> {
        let (terms, width) = (self.rows, panel_width(self.columns));
        let scratch = &mut scratch[..packed_len([terms, self.columns])];
        if !self.columns.is_multiple_of(width) {
            scratch[self.columns / width * terms * width..].fill(0.0);
        }
        if self.steps[1] == 1 {
            for term in 0..terms {
                let row = &self.values[term * self.steps[0]..][..self.columns];
                for (panel, values) in row.chunks(width).enumerate() {
                    let target = &mut scratch[(panel * terms + term) * width..];
                    // Lengths that are spelled out are copied without a call.
                    match values.len() {
                        PANEL => target[..PANEL].copy_from_slice(values),
                        LANES => target[..LANES].copy_from_slice(values),
                        len => target[..len].copy_from_slice(values),
                    }
                }
            }
        } else {
            for (columns, panel) in
                pieces(self.columns, width).zip(scratch.chunks_mut(terms * width))
            {
                let rows = Axis { len: terms, from: self.steps[0], to: width };
                let across = Axis { len: columns.len(), from: self.steps[1], to: 1 };
                copy::plane(self.of_columns(&columns).values, panel, rows, across);
            }
        }
        Packed { values: scratch, terms, width }
    }

    /// Lays a matrix whose columns are stretches out as `[strip][column][row]`.
    fn in_strips(self, scratch: &mut [f32]) {
        for column in 0..self.columns {
            let values = &self.values[column * self.steps[1]..][..self.rows];
            for line in (0..self.rows + LANES - 1).step_by(LANES) {
                prefetch(values.as_ptr().wrapping_add(12 * self.steps[1] + line));
            }
            let (whole, rest) = values.as_chunks::<STRIP>();
            for (strip, values) in whole.iter().enumerate() {
                scratch[(strip * self.columns + column) * STRIP..][..STRIP].copy_from_slice(values);
            }
            if !rest.is_empty() {
                scratch[(whole.len() * self.columns + column) * STRIP..][..rest.len()]
                    .copy_from_slice(rest);
            }
        }
    }
}

/// The columns that the micro-kernel takes at once, so that it reads a panel in order.
pub(super) fn panel_width(columns: usize) -> usize {
    if lanes() == LANES { padded(columns).min(PANEL) } else { LANES }
}

pub(crate) fn packed_len([terms, columns]: [usize; 2]) -> usize {
    terms * columns.next_multiple_of(panel_width(columns))
}

/// A right operand, as `[panel][term][column]`.
pub(crate) struct Packed<'a> {
    values: &'a [f32],
    terms: usize,
    width: usize,
}

/// A function of each value, which is given stretches of the finished matmul.
pub(crate) type Finish<'a> = Option<&'a (dyn Fn(&mut [f32]) + Sync)>;

/// Where a matmul goes: its first element, and the distance between its rows.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub values: Shared<'a>,
    pub start: usize,
    pub step: usize,
}

impl<'a> Target<'a> {
    pub fn new(values: Shared<'a>, step: usize) -> Self {
        Self { values, start: 0, step }
    }

    pub fn at(self, row: usize, column: usize) -> Self {
        Self { start: self.start + row * self.step + column, ..self }
    }

    /// # Safety
    ///
    /// So many rows and columns must have been written, and no other thread may touch them.
    pub(super) unsafe fn each_stretch(
        self,
        [rows, columns]: [usize; 2],
        change: impl Fn(&mut [f32]),
    ) {
        let (count, len) = if columns == self.step { (1, rows * columns) } else { (rows, columns) };
        for row in 0..count {
            change(unsafe { self.values.part(self.at(row, 0).start, len).assume_init_mut() });
        }
    }
}

impl Packed<'_> {
    /// `left` times as many of these terms as it has columns, and the first `columns` columns.
    /// With a buffer for `strips`, a transposed `left` is rearranged first.
    ///
    /// # Safety
    ///
    /// That of [`Matmul::run`], for `left.rows` by `columns` elements of `target`.
    pub unsafe fn multiply(
        &self,
        left: Matrix,
        strips: &mut [f32],
        columns: usize,
        onto: Onto,
        target: Target,
    ) {
        let len = left.columns;
        let has_strips = left.steps[1] != 1 && !strips.is_empty();
        let left_rows: [usize; ROWS] = std::array::from_fn(|row| match has_strips {
            true => row / STRIP * STRIP * len + row % STRIP,
            false => row * left.steps[0],
        });
        let out_rows: [usize; ROWS] = std::array::from_fn(|row| row * target.step);
        for rows in pieces(left.rows, ROWS) {
            let block = left.of_rows(&rows);
            let (values, left_step) = if has_strips {
                block.in_strips(strips);
                (&*strips, STRIP)
            } else {
                (block.values, left.steps[1])
            };
            for (columns, right) in
                pieces(columns, self.width).zip(self.values.chunks(self.terms * self.width))
            {
                let product = Matmul {
                    left: values,
                    left_rows: &left_rows[..rows.len()],
                    segments: &[0],
                    len,
                    left_step,
                    right,
                    right_step: self.width,
                    columns: columns.len(),
                    onto: onto.from(columns.start),
                    out_rows: &out_rows[..rows.len()],
                };
                unsafe { product.run(target.values, target.at(rows.start, columns.start).start) };
            }
        }
    }

    /// [`Self::multiply`] into rows that are `step` apart.
    pub fn write(&self, left: Matrix, columns: usize, onto: Onto, out: &mut [f32], step: usize) {
        // SAFETY: the borrow is exclusive, and initialised.
        unsafe { self.multiply(left, &mut [], columns, onto, Target::new(Shared::new(out), step)) }
    }
}
