//! The micro-kernel behind convolutions and linear layers: a matmul whose left rows lie anywhere.
//!
//! Rows may overlap, as a convolution's windows do, which a GEMM library could take only after
//! unfolding them. Invariant: `multiply` checks the farthest element that each pointer
//! reaches before the loops use it.

use super::tasks::Shared;
use super::vector::{AHEAD, LANES, load, padded, prefetch, vectorized, write_first};
use pulp::Simd;

/// Columns of the right operand that are packed together.
pub(crate) const PANEL: usize = 64;

/// What a matmul is added to.
#[derive(Clone, Copy)]
pub(crate) enum Onto<'a> {
    Zero,
    /// One value per column.
    Row(&'a [f32]),
    Output,
}

impl Onto<'_> {
    /// For the columns from this one on.
    pub fn from(self, column: usize) -> Self {
        if let Self::Row(values) = self { Self::Row(&values[column..]) } else { self }
    }
}

/// `out[out_rows[r] + c] = onto + Σ left[left_rows[r] + segment + k · left_step] · right[i · right_step + c]`,
/// over all segments and `k < len`, where `i` counts the terms.
pub(crate) struct Matmul<'a> {
    pub left: &'a [f32],
    pub left_rows: &'a [usize],
    pub segments: &'a [usize],
    pub len: usize,
    pub left_step: usize,
    /// Each row must be padded to whole vectors.
    pub right: &'a [f32],
    pub right_step: usize,
    pub columns: usize,
    pub onto: Onto<'a>,
    pub out_rows: &'a [usize],
}

impl Matmul<'_> {
    pub fn write(&self, out: &mut [f32]) {
        // SAFETY: the borrow is exclusive.
        unsafe { self.run(Shared::new(out), 0) }
    }

    /// Writes at `start + out_rows[r]`.
    ///
    /// # Safety
    ///
    /// No other thread may touch those rows' columns. With [`Onto::Output`] they must have been written.
    pub unsafe fn run(&self, out: Shared, start: usize) {
        multiply(self, out, start);
    }
}

#[inline(always)]
fn farthest(offsets: &[usize]) -> usize {
    let mut most = offsets[0];
    for &offset in offsets {
        most = most.max(offset);
    }
    most
}

vectorized! {
    fn multiply<'a, S>(simd, matmul: &'a Matmul<'a>, out: Shared<'a>, start: usize) {
        let Matmul { left, left_rows, segments, len, out_rows, columns, .. } = *matmul;
        assert!(left_rows.len() == out_rows.len() && len > 0);
        assert!(farthest(left_rows) + farthest(segments) + (len - 1) * matmul.left_step < left.len());
        assert!((segments.len() * len - 1) * matmul.right_step + padded(columns) <= matmul.right.len());
        let out = out.pointer(start, farthest(out_rows) + columns);

        // The processor foresees neither terms that lie far apart, nor the short rows after these.
        let are_rows_short = matmul.left_step == 1
            && len <= AHEAD / 4
            && left_rows.get(1) == Some(&(left_rows[0] + segments.len() * len));
        // SAFETY: the bounds are checked above.
        unsafe {
            match are_rows_short || matmul.left_step >= LANES {
                true => all_columns::<S, true>(simd, matmul, out),
                false => all_columns::<S, false>(simd, matmul, out),
            }
        }
    }
}

/// `FETCHES` asks for the left operand ahead of its use.
#[inline(always)]
unsafe fn all_columns<S: Simd, const FETCHES: bool>(simd: S, matmul: &Matmul, out: *mut f32) {
    let mut column = 0;
    while column < matmul.columns {
        let vectors = (matmul.columns - column).div_ceil(S::F32_LANES);
        // As many accumulators as the registers hold, and enough to hide the latency.
        let done = unsafe {
            match (vectors, S::REGISTER_COUNT >= 32) {
                (4.., true) => block::<S, 6, 4, FETCHES>(simd, matmul, out, column),
                (3, true) => block::<S, 8, 3, FETCHES>(simd, matmul, out, column),
                (2, true) => block::<S, 8, 2, FETCHES>(simd, matmul, out, column),
                (2.., false) => block::<S, 6, 2, FETCHES>(simd, matmul, out, column),
                _ => block::<S, 8, 1, FETCHES>(simd, matmul, out, column),
            }
        };
        column += done * S::F32_LANES;
    }
}

/// `VECTORS` vectors of columns for all rows, `ROWS` at a time. Returns `VECTORS`.
#[inline(always)]
#[expect(
    clippy::needless_range_loop,
    reason = "constant bounds let the accumulators stay in registers"
)]
unsafe fn block<S: Simd, const ROWS: usize, const VECTORS: usize, const FETCHES: bool>(
    simd: S,
    matmul: &Matmul,
    out: *mut f32,
    column: usize,
) -> usize {
    let (lanes, rows) = (S::F32_LANES, matmul.left_rows.len());
    let is_whole = column + VECTORS * lanes <= matmul.columns;
    let mut initial = [simd.splat_f32s(0.0); VECTORS];
    if let Onto::Row(values) = matmul.onto {
        for v in 0..VECTORS {
            initial[v] = load(simd, &values[column + v * lanes..matmul.columns]);
        }
    }
    let accumulates = matches!(matmul.onto, Onto::Output);
    // Where the prefetches start, from a group's first row, and how far each term moves them.
    let (ahead, pace) = match matmul.left_step {
        1 => (AHEAD.max(ROWS * matmul.len), ROWS),
        step if step <= PANEL => (matmul.len * step, step),
        step => (2 * LANES, step),
    };
    for first in (0..rows).step_by(ROWS) {
        // A last, short group repeats its last row and stores it once.
        let mut offsets = [0; ROWS];
        for r in 0..ROWS {
            offsets[r] = matmul.left_rows[(first + r).min(rows - 1)];
        }
        for &row in &matmul.out_rows[first..rows.min(first + ROWS)] {
            for v in 0..VECTORS {
                prefetch(out.wrapping_add(row + column + v * lanes));
            }
        }
        let mut sums = [initial; ROWS];
        let mut right = matmul.right.as_ptr().wrapping_add(column);
        for &segment in matmul.segments {
            let mut left = matmul.left.as_ptr().wrapping_add(segment);
            let mut later = left.wrapping_add(offsets[0] + ahead);
            for _ in 0..matmul.len {
                if FETCHES {
                    prefetch(later);
                    later = later.wrapping_add(pace);
                }
                let mut factors = initial;
                for v in 0..VECTORS {
                    factors[v] = unsafe { right.add(v * lanes).cast::<S::f32s>().read_unaligned() };
                }
                for r in 0..ROWS {
                    let value = simd.splat_f32s(unsafe { *left.add(offsets[r]) });
                    for v in 0..VECTORS {
                        sums[r][v] = simd.mul_add_e_f32s(value, factors[v], sums[r][v]);
                    }
                }
                left = left.wrapping_add(matmul.left_step);
                right = right.wrapping_add(matmul.right_step);
            }
        }
        if is_whole && first + ROWS <= rows {
            for r in 0..ROWS {
                let row = unsafe { out.add(matmul.out_rows[first + r] + column).cast::<S::f32s>() };
                for v in 0..VECTORS {
                    let mut sum = sums[r][v];
                    if accumulates {
                        sum = simd.add_f32s(sum, unsafe { row.add(v).read_unaligned() });
                    }
                    unsafe { row.add(v).write_unaligned(sum) };
                }
            }
            continue;
        }
        if VECTORS == 1 && first + ROWS <= rows {
            let len = matmul.columns - column;
            let mask = simd.mask_between_m32s(0, len as u32);
            for r in 0..ROWS {
                let (row, mut sum) =
                    (unsafe { out.add(matmul.out_rows[first + r] + column) }, sums[r][0]);
                if accumulates {
                    sum = simd.add_f32s(sum, unsafe { simd.mask_load_ptr_f32s(mask, row) });
                }
                unsafe { write_first(simd, row, len, sum) };
            }
            continue;
        }
        // A copy, so that only this path indexes the sums by variables.
        let edge = std::hint::black_box(sums);
        for (sums, &row) in edge.iter().zip(&matmul.out_rows[first..]) {
            for (&sum, first) in sums.iter().zip((column..matmul.columns).step_by(lanes)) {
                let len = (matmul.columns - first).min(lanes);
                let mask = simd.mask_between_m32s(0, len as u32);
                let (target, mut sum) = (unsafe { out.add(row + first) }, sum);
                if accumulates {
                    sum = simd.add_f32s(sum, unsafe { simd.mask_load_ptr_f32s(mask, target) });
                }
                unsafe { write_first(simd, target, len, sum) };
            }
        }
    }
    VECTORS
}
