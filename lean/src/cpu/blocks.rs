//! Whole matmuls, cut into blocks for the cache and shared among threads.

use super::buffer::{Buffer, Unwritten};
use super::matmul::{Onto, PANEL};
use super::matrix::{Finish, Matrix, ROWS, STRIP, Target, panel_width};
use super::tasks::{self, Shared};
use super::thin;
use super::vector::LANES;
use crate::shape::pieces;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Terms and columns of a packed block of the right operand, which stays in a core's own cache.
const TERMS: usize = 384;
const COLUMNS: usize = 6 * PANEL;
/// A small result of many terms is summed in so many parts, whatever the threads.
const PARTS: usize = 8;

/// How a matmul is cut into tasks.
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

/// The bytes that [`multiply`] uses as workspace for so many rows, terms and columns.
pub(crate) fn scratch(sizes @ [rows, terms, columns]: [usize; 3]) -> u64 {
    let blocking = Blocking::new(sizes);
    let parts = (terms.div_ceil(blocking.per_part) - 1) * rows * columns;
    ((blocking.workers * blocking.lens().iter().sum::<usize>() + parts) * size_of::<f32>()) as u64
}

/// Row-major, and with `bias` added to each row.
pub(crate) fn matmul(left: Matrix, right: Matrix, bias: Option<&[f32]>, finish: Finish) -> Buffer {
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
        |[workspace, strips], [rows, part, own]| {
            let (values, onto) = parts[part.start / blocking.per_part];
            let left = left.of_rows(&rows).of_columns(&part);
            let right = right.of_columns(&own).of_rows(&part);
            if thin::supports(left, columns) {
                let finish = finish.filter(|_| part.len() == terms);
                // SAFETY: with so few columns, each task has whole rows of its own.
                return unsafe {
                    let out = values.part(rows.start * columns, rows.len() * columns);
                    thin::multiply([left, right], onto, finish, [workspace, strips], out)
                };
            }
            let target = Target::new(values, columns).at(rows.start, own.start);
            for terms in pieces(part.len(), blocking.terms) {
                let onto = if terms.start == 0 { onto.from(own.start) } else { Onto::Output };
                let packed = right.of_rows(&terms).packed(workspace);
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
