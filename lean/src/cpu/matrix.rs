//! Matrix products on the micro-kernel: packing, blocking for the cache, and sharing among threads.

use super::buffer::{Buffer, Unwritten};
use super::copy::{self, Axis};
use super::product::{Onto, PANEL, Product};
use super::tasks::{self, Shared};
use super::thin;
use super::vector::{LANES, lanes, padded, prefetch};
use crate::shape::pieces;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Terms and columns of a packed block of the right operand, which stays in a core's own cache.
const TERMS: usize = 384;
const COLUMNS: usize = 6 * PANEL;
/// Rows of the left operand that meet each of that block's panels in turn.
pub(super) const ROWS: usize = 48;
/// The rows that the micro-kernel takes at once.
const STRIP: usize = 6;
/// A small result of many terms is summed in so many parts, whatever the threads.
const PARTS: usize = 8;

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

    pub fn of_columns(self, columns: &Range<usize>) -> Self {
        self.transposed().of_rows(columns).transposed()
    }

    /// Lays it out as a right operand in `room`, of [`packed_len`] floats or more.
    pub fn packed<'r>(self, room: &'r mut [f32]) -> Packed<'r> {
        let (terms, width) = (self.rows, panel_width(self.columns));
        let room = &mut room[..packed_len([terms, self.columns])];
        if !self.columns.is_multiple_of(width) {
            room[self.columns / width * terms * width..].fill(0.0);
        }
        if self.steps[1] == 1 {
            for term in 0..terms {
                let row = &self.values[term * self.steps[0]..][..self.columns];
                for (panel, values) in row.chunks(width).enumerate() {
                    let target = &mut room[(panel * terms + term) * width..];
                    // Lengths that are spelled out are copied without a call.
                    match values.len() {
                        PANEL => target[..PANEL].copy_from_slice(values),
                        LANES => target[..LANES].copy_from_slice(values),
                        len => target[..len].copy_from_slice(values),
                    }
                }
            }
        } else {
            for (columns, panel) in pieces(self.columns, width).zip(room.chunks_mut(terms * width))
            {
                let rows = Axis { len: terms, from: self.steps[0], to: width };
                let across = Axis { len: columns.len(), from: self.steps[1], to: 1 };
                copy::plane(self.of_columns(&columns).values, panel, rows, across);
            }
        }
        Packed { values: room, terms, width }
    }

    /// Lays a matrix whose columns are stretches out as `[strip][column][row]`.
    fn in_strips(self, room: &mut [f32]) {
        for column in 0..self.columns {
            let values = &self.values[column * self.steps[1]..][..self.rows];
            for line in (0..self.rows + LANES - 1).step_by(LANES) {
                prefetch(values.as_ptr().wrapping_add(12 * self.steps[1] + line));
            }
            let (whole, rest) = values.as_chunks::<STRIP>();
            for (strip, values) in whole.iter().enumerate() {
                room[(strip * self.columns + column) * STRIP..][..STRIP].copy_from_slice(values);
            }
            if !rest.is_empty() {
                room[(whole.len() * self.columns + column) * STRIP..][..rest.len()]
                    .copy_from_slice(rest);
            }
        }
    }
}

/// The columns that the micro-kernel takes at once, so that it reads a panel in order.
fn panel_width(columns: usize) -> usize {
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

/// Where a product goes: its first element, and the distance between its rows.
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
    unsafe fn each_stretch(self, [rows, columns]: [usize; 2], change: impl Fn(&mut [f32])) {
        let (count, len) = if columns == self.step { (1, rows * columns) } else { (rows, columns) };
        for row in 0..count {
            change(unsafe { self.values.part(self.at(row, 0).start, len).assume_init_mut() });
        }
    }
}

impl Packed<'_> {
    /// `left` times as many of these terms as it has columns, and the first `columns` columns.
    /// With room for `strips`, a transposed `left` is rearranged first.
    ///
    /// # Safety
    ///
    /// That of [`Product::run`], for `left.rows` by `columns` elements of `target`.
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
                let product = Product {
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

/// How a product is cut into tasks.
#[derive(Clone, Copy)]
pub(super) struct Blocking {
    pub workers: usize,
    /// Of a task.
    pub rows: usize,
    pub columns: usize,
    /// Of a packed block, and of a part of the sum.
    pub terms: usize,
    pub per_part: usize,
}

impl Blocking {
    pub fn new([rows, terms, columns]: [usize; 3]) -> Self {
        let workers = tasks::workers(
            (rows + LANES).saturating_mul(terms + 4).saturating_mul(columns.div_ceil(LANES)),
        );
        let evenly =
            |len: usize, parts: usize, unit: usize| len.div_ceil(parts).next_multiple_of(unit);
        let is_split = rows * columns <= 1 << 14 && terms >= PARTS * TERMS;
        let wanted = if is_split || workers == 1 { 1 } else { 2 * workers };
        let mut across = columns.div_ceil(COLUMNS);
        // Each task packs its columns anew, which many rows must pay for.
        let down = (3 * wanted).div_ceil(across).min(rows / 768).max(1).min(if is_split {
            1
        } else {
            rows
        });
        if across * down < wanted {
            across = wanted.div_ceil(down).min(columns.div_ceil(PANEL));
        }
        let down = down.max(wanted.div_ceil(across).min(rows.div_ceil(ROWS)));
        let per_part = if is_split { terms.div_ceil(PARTS) } else { terms };
        Self {
            workers,
            rows: evenly(rows, down, STRIP),
            columns: evenly(columns, across, panel_width(columns)),
            terms: evenly(per_part, per_part.div_ceil(TERMS), 1),
            per_part,
        }
    }

    /// The rows, terms and columns of each task.
    pub fn tasks(
        self,
        [rows, terms, columns]: [usize; 3],
    ) -> impl Iterator<Item = [Range<usize>; 3]> {
        pieces(terms, self.per_part).flat_map(move |terms| {
            pieces(rows, self.rows).flat_map(move |rows| {
                let terms = terms.clone();
                pieces(columns, self.columns)
                    .map(move |columns| [rows.clone(), terms.clone(), columns])
            })
        })
    }

    /// Of the packed block, and of the strips.
    pub fn lens(&self) -> [usize; 2] {
        [self.terms * self.columns, self.terms * ROWS]
    }
}

/// The bytes that [`multiply`] borrows for so many rows, terms and columns.
pub(crate) fn scratch(sizes @ [rows, terms, columns]: [usize; 3]) -> u64 {
    let blocking = Blocking::new(sizes);
    let parts = (terms.div_ceil(blocking.per_part) - 1) * rows * columns;
    ((blocking.workers * blocking.lens().iter().sum::<usize>() + parts) * size_of::<f32>()) as u64
}

/// A function of each value, which is given stretches of the finished product.
pub(crate) type Finish<'a> = Option<&'a (dyn Fn(&mut [f32]) + Sync)>;

/// Row-major, and with `bias` added to each row.
pub(crate) fn product(left: Matrix, right: Matrix, bias: Option<&[f32]>, finish: Finish) -> Buffer {
    let mut out = Unwritten::new(left.rows.checked_mul(right.columns).expect("capacity overflow"));
    // SAFETY: nothing is added to the output, and all of it is written.
    unsafe {
        multiply(left, right, bias.map_or(Onto::Zero, Onto::Row), finish, out.slots());
        out.written()
    }
}

/// Writes all of the row-major `out`.
///
/// # Safety
///
/// With [`Onto::Output`], it must have been written.
pub(crate) unsafe fn multiply(
    left: Matrix,
    right: Matrix,
    onto: Onto,
    finish: Finish,
    out: &mut [MaybeUninit<f32>],
) {
    let sizes @ [rows, terms, columns] = [left.rows, left.columns, right.columns];
    assert!(terms == right.rows && out.len() == rows * columns && !sizes.contains(&0));
    let blocking = Blocking::new(sizes);
    let mut scratch =
        Vec::from_iter((0..blocking.workers).map(|_| blocking.lens().map(Buffer::scratch)));
    let mut later_parts = Buffer::scratch((terms.div_ceil(blocking.per_part) - 1) * out.len());
    let later = later_parts.chunks_mut(out.len()).map(|part| (Shared::new(part), Onto::Zero));
    let parts = Vec::from_iter([(Shared::unwritten(out), onto)].into_iter().chain(later));
    tasks::with_scratch(
        &mut scratch,
        blocking.tasks(sizes),
        |[room, strips], [rows, part, own]| {
            let (values, onto) = parts[part.start / blocking.per_part];
            let left = left.of_rows(&rows).of_columns(&part);
            let right = right.of_columns(&own).of_rows(&part);
            if thin::takes(left, columns) {
                let finish = finish.filter(|_| part.len() == terms);
                // SAFETY: with so few columns, each task has whole rows of its own.
                return unsafe {
                    let out = values.part(rows.start * columns, rows.len() * columns);
                    thin::multiply([left, right], onto, finish, [room, strips], out)
                };
            }
            let target = Target::new(values, columns).at(rows.start, own.start);
            for terms in pieces(part.len(), blocking.terms) {
                let onto = if terms.start == 0 { onto.from(own.start) } else { Onto::Output };
                let packed = right.of_rows(&terms).packed(room);
                let finish = finish.filter(|_| terms.end == sizes[1]);
                for rows in pieces(rows.len(), ROWS) {
                    let (left, target) =
                        (left.of_rows(&rows).of_columns(&terms), target.at(rows.start, 0));
                    // SAFETY: each task has its own block, which its first terms write.
                    unsafe {
                        packed.multiply(left, strips, own.len(), onto, target);
                        finish
                            .inspect(|finish| target.each_stretch([rows.len(), own.len()], finish));
                    }
                }
            }
        },
    );
    // SAFETY: the tasks cover it.
    let out = unsafe { out.assume_init_mut() };
    for part in later_parts.chunks(out.len()) {
        out.iter_mut().zip(part).for_each(|(sum, part)| *sum += part);
    }
    if let Some(finish) = finish.filter(|_| !later_parts.is_empty()) {
        finish(out);
    }
}
