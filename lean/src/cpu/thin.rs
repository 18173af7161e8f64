//! Matmuls of a few columns, which would leave most of the micro-kernel's lanes empty.
//! Their vectors run along the terms or the rows instead.

use super::copy::{self, Axis};
use super::matmul::Onto;
use super::matrix::{Finish, Matrix};
use super::vector::{load, store, vectorized};
use crate::shape::pieces;
use pulp::Simd;
use std::mem::MaybeUninit;

const MOST_COLUMNS: usize = 4;
/// Rows of so few terms have a loop for each length.
const FEW_TERMS: usize = 4;
/// A transposed operand of so few rows is copied into rows.
const FEW_ROWS: usize = 8;
/// Rows of the result that stay in cache until they are finished.
const ROWS: usize = 1024;

/// Whether it is quicker here than on the micro-kernel.
pub(super) fn supports(left: Matrix, columns: usize) -> bool {
    // A row must pay for adding up the lanes of each column's sum.
    columns <= MOST_COLUMNS
        && (left.steps[1] != 1 || has_short_rows(left) || left.columns >= 8 * columns)
}

#[inline(always)]
fn has_short_rows(left: Matrix) -> bool {
    left.columns <= FEW_TERMS && left.steps == [left.columns, 1]
}

/// Writes all of the row-major `out`. `of_right` and `of_left` are scratch buffers for pieces of the operands.
///
/// # Safety
///
/// With [`Onto::Output`], it must have been written.
pub(super) unsafe fn multiply(
    [left, right]: [Matrix; 2],
    onto: Onto,
    finish: Finish,
    [of_right, of_left]: [&mut [f32]; 2],
    out: &mut [MaybeUninit<f32>],
) {
    let at_once = (of_right.len() / MOST_COLUMNS).min(of_left.len() / FEW_ROWS);
    for (rows, out) in pieces(left.rows, ROWS).zip(out.chunks_mut(ROWS * right.columns)) {
        match onto {
            Onto::Zero => out.fill(MaybeUninit::new(0.0)),
            Onto::Row(row) => repeat(&row[..right.columns], out),
            Onto::Output => {}
        }
        // SAFETY: it is written above, or the caller has.
        let out = unsafe { out.assume_init_mut() };
        for terms in pieces(left.columns, at_once) {
            let mut left = left.of_rows(&rows).of_columns(&terms);
            if left.steps[1] != 1 && left.rows <= FEW_ROWS {
                left = Matrix::dense(in_rows(left, of_left), [left.rows, left.columns]);
            }
            add(left, in_rows(right.of_rows(&terms).transposed(), of_right), out);
        }
        finish.inspect(|finish| finish(out));
    }
}

/// By doubling, since a row is too short for a copy of its own.
fn repeat(row: &[f32], out: &mut [MaybeUninit<f32>]) {
    let mut done = out[..row.len()].write_copy_of_slice(row).len();
    while done < out.len() {
        let more = done.min(out.len() - done);
        out.copy_within(..more, done);
        done += more;
    }
}

/// Its values row by row, which are copied into `scratch` unless they lie so.
fn in_rows<'a>(matrix: Matrix<'a>, scratch: &'a mut [f32]) -> &'a [f32] {
    let Matrix { values, rows, columns, steps } = matrix;
    if steps[1] == 1 && (rows == 1 || steps[0] == columns) {
        return &values[..rows * columns];
    }
    let scratch = &mut scratch[..rows * columns];
    let down = Axis { len: rows, from: steps[0], to: columns };
    copy::plane(values, scratch, down, Axis { len: columns, from: steps[1], to: 1 });
    scratch
}

vectorized! {
    /// `right` is `[column][term]`.
    fn add<'a, S>(simd, left: Matrix<'a>, right: &'a [f32], out: &'a mut [f32]) {
        match right.len() / left.columns {
            1 => add_columns::<S, 1>(simd, left, right, out.as_chunks_mut().0),
            2 => add_columns::<S, 2>(simd, left, right, out.as_chunks_mut().0),
            3 => add_columns::<S, 3>(simd, left, right, out.as_chunks_mut().0),
            _ => add_columns::<S, MOST_COLUMNS>(simd, left, right, out.as_chunks_mut().0),
        }
    }
}

#[inline(always)]
fn add_columns<S: Simd, const COLUMNS: usize>(
    simd: S,
    left: Matrix,
    right: &[f32],
    out: &mut [[f32; COLUMNS]],
) {
    match (has_short_rows(left), left.columns) {
        (true, 1) => short_rows::<1, COLUMNS>(left.values, right, out),
        (true, 2) => short_rows::<2, COLUMNS>(left.values, right, out),
        (true, 3) => short_rows::<3, COLUMNS>(left.values, right, out),
        (true, _) => short_rows::<FEW_TERMS, COLUMNS>(left.values, right, out),
        _ if left.steps[1] == 1 => along_terms(simd, left, right, out),
        _ => along_rows(simd, left, right, out),
    }
}

/// With constant sizes, the compiler takes several rows at once.
#[inline(always)]
fn short_rows<const TERMS: usize, const COLUMNS: usize>(
    left: &[f32],
    right: &[f32],
    out: &mut [[f32; COLUMNS]],
) {
    let mut factors = [[0.0; TERMS]; COLUMNS];
    factors.as_flattened_mut().copy_from_slice(right);
    for (row, sums) in left.as_chunks::<TERMS>().0.iter().zip(out) {
        for column in 0..COLUMNS {
            for term in 0..TERMS {
                sums[column] += row[term] * factors[column][term];
            }
        }
    }
}

/// Unlike a `math::dot` for each column, it loads a row once and its sums do not wait for each other.
#[inline(always)]
fn along_terms<S: Simd, const COLUMNS: usize>(
    simd: S,
    left: Matrix,
    right: &[f32],
    out: &mut [[f32; COLUMNS]],
) {
    let (len, mut columns) = (left.columns, [right; COLUMNS]);
    for (column, own) in columns.iter_mut().zip(right.chunks(len)) {
        *column = own;
    }
    for (row, out) in out.iter_mut().enumerate() {
        let row = &left.values[row * left.steps[0]..][..len];
        let mut sums = [simd.splat_f32s(0.0); COLUMNS];
        for at in (0..len).step_by(S::F32_LANES) {
            let values = load(simd, &row[at..]);
            for (sum, column) in sums.iter_mut().zip(columns) {
                *sum = simd.mul_add_e_f32s(values, load(simd, &column[at..len]), *sum);
            }
        }
        for (out, sum) in out.iter_mut().zip(sums) {
            *out += simd.reduce_sum_f32s(sum);
        }
    }
}

/// For a left operand whose columns are stretches of memory.
#[inline(always)]
fn along_rows<S: Simd, const COLUMNS: usize>(
    simd: S,
    left: Matrix,
    right: &[f32],
    out: &mut [[f32; COLUMNS]],
) {
    /// As many streams as the processor fetches ahead by itself.
    const TERMS: usize = 8;
    let mut totals = [[0.0; ROWS]; COLUMNS];
    for terms in pieces(left.columns, TERMS) {
        for row in (0..left.rows).step_by(S::F32_LANES) {
            let mut sums = [simd.splat_f32s(0.0); COLUMNS];
            for term in terms.clone() {
                let values = load(simd, &left.values[term * left.steps[1]..][row..left.rows]);
                for (column, sum) in sums.iter_mut().enumerate() {
                    let factor = simd.splat_f32s(right[column * left.columns + term]);
                    *sum = simd.mul_add_e_f32s(values, factor, *sum);
                }
            }
            for (totals, sum) in totals.iter_mut().zip(sums) {
                let total = simd.add_f32s(load(simd, &totals[row..]), sum);
                store(simd, &mut totals[row..], total);
            }
        }
    }
    for (row, out) in out.iter_mut().enumerate() {
        for (out, totals) in out.iter_mut().zip(&totals) {
            *out += totals[row];
        }
    }
}
