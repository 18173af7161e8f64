//! The transforms of Winograd's F(4×4, 3×3), a vector of channels at a time.
//!
//! The interpolation points are 0, ±A, ±B and infinity. With A · B near 1 the matrices are better
//! conditioned than with the textbook ±1, ±2.

use crate::cpu::tasks::Shared;
use crate::cpu::vector::{fill, load, vectorized};
use pulp::Simd;
use std::mem::MaybeUninit;

const A: f32 = 0.625;
const B: f32 = 1.5;
const AA: f32 = A * A;
const BB: f32 = B * B;

/// Row `i` is the product of `x − p` over all finite points `p` but the `i`-th.
const INPUT: [[f32; 6]; 6] = [
    [AA * BB, 0.0, -AA - BB, 0.0, 1.0, 0.0],
    [0.0, -A * BB, -BB, A, 1.0, 0.0],
    [0.0, A * BB, -BB, -A, 1.0, 0.0],
    [0.0, -B * AA, -AA, B, 1.0, 0.0],
    [0.0, B * AA, -AA, -B, 1.0, 0.0],
    [0.0, AA * BB, 0.0, -AA - BB, 0.0, 1.0],
];

/// Powers of a point, over the value there of that point's row of `INPUT`.
const fn weight_row(point: f32, other_squared: f32) -> [f32; 3] {
    let value = 2.0 * point * point * (point * point - other_squared);
    [1.0 / value, point / value, point * point / value]
}

const WEIGHT: [[f32; 3]; 6] = [
    [1.0 / (AA * BB), 0.0, 0.0],
    weight_row(A, BB),
    weight_row(-A, BB),
    weight_row(B, AA),
    weight_row(-B, AA),
    [0.0, 0.0, 1.0],
];

const OUTPUT: [[f32; 6]; 4] = [
    [1.0, 1.0, 1.0, 1.0, 1.0, 0.0],
    [0.0, A, -A, B, -B, 0.0],
    [0.0, AA, AA, BB, BB, 0.0],
    [0.0, A * AA, -A * AA, B * BB, -B * BB, 1.0],
];

const fn transposed<const R: usize, const C: usize>(matrix: [[f32; C]; R]) -> [[f32; R]; C] {
    let (mut result, mut at) = ([[0.0; R]; C], 0);
    while at < R * C {
        result[at % C][at / C] = matrix[at / C][at % C];
        at += 1;
    }
    result
}

const fn flipped(mut matrix: [[f32; 3]; 6]) -> [[f32; 3]; 6] {
    let mut row = 0;
    while row < 6 {
        matrix[row].swap(0, 2);
        row += 1;
    }
    matrix
}

/// `matrix · column`. Unrolled, the tests on constants vanish.
#[inline(always)]
fn apply<S: Simd, const R: usize, const C: usize>(
    simd: S,
    matrix: &[[f32; C]; R],
    column: [S::f32s; C],
) -> [S::f32s; R] {
    let mut result = [column[0]; R];
    for r in 0..R {
        let mut is_first = true;
        for c in 0..C {
            let factor = simd.splat_f32s(matrix[r][c]);
            if matrix[r][c] != 0.0 {
                result[r] = match is_first {
                    true => simd.mul_f32s(factor, column[c]),
                    false => simd.mul_add_e_f32s(factor, column[c], result[r]),
                };
                is_first = false;
            }
        }
    }
    result
}

/// A square of cells, each `width` floats (whole vectors) and `stride` from the last.
pub(super) struct Cells<'a> {
    pub source: &'a [f32],
    pub source_stride: usize,
    pub target: Shared<'a>,
    pub target_start: usize,
    pub target_stride: usize,
    pub width: usize,
}

/// `matrix · cells · matrixᵀ`
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds make it unroll")]
fn sandwich<S: Simd, const R: usize, const C: usize>(
    simd: S,
    matrix: &[[f32; C]; R],
    cells: &Cells,
) {
    let (lanes, zero) = (S::F32_LANES, simd.splat_f32s(0.0));
    assert!(cells.width.is_multiple_of(lanes));
    let source = cells.source[..(C * C - 1) * cells.source_stride + cells.width].as_ptr();
    let target =
        cells.target.pointer(cells.target_start, (R * R - 1) * cells.target_stride + cells.width);
    for channel in (0..cells.width).step_by(lanes) {
        let mut half = [[zero; C]; R];
        for c in 0..C {
            let mut column = [zero; C];
            for r in 0..C {
                let at = (r * C + c) * cells.source_stride + channel;
                // SAFETY: within the bounds checked above.
                column[r] = unsafe { source.add(at).cast::<S::f32s>().read_unaligned() };
            }
            let column = apply(simd, matrix, column);
            for r in 0..R {
                half[r][c] = column[r];
            }
        }
        for r in 0..R {
            let row = apply(simd, matrix, half[r]);
            for c in 0..R {
                let at = (r * R + c) * cells.target_stride + channel;
                // SAFETY: within the bounds checked above; `transform`'s caller owns these cells.
                unsafe { target.add(at).cast::<S::f32s>().write_unaligned(row[c]) };
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Transform {
    /// 6×6 inputs to 6×6 factors.
    Input,
    /// 3×3 weights to 6×6 factors.
    Weight,
    /// The same for the weights in the opposite order.
    FlippedWeight,
    /// 6×6 products to 4×4 outputs.
    Output,
    /// 4×4 output gradients to 6×6 factors.
    OutputGradient,
    /// 6×6 products to 3×3 weight gradients.
    WeightGradient,
}

impl Transform {
    /// # Safety
    ///
    /// No other thread may touch the target's cells.
    pub unsafe fn shared(self, cells: &Cells) {
        transform(self, cells);
    }

    pub fn run(
        self,
        width: usize,
        (source, source_stride): (&[f32], usize),
        (target, target_stride): (&mut [f32], usize),
    ) {
        let target = Shared::new(target);
        transform(
            self,
            &Cells { source, source_stride, target, target_start: 0, target_stride, width },
        );
    }
}

vectorized! {
    fn transform<'a, S>(simd, kind: Transform, cells: &'a Cells<'a>) {
        match kind {
            Transform::Input => sandwich(simd, &INPUT, cells),
            Transform::Weight => sandwich(simd, &WEIGHT, cells),
            Transform::FlippedWeight => sandwich(simd, &const { flipped(WEIGHT) }, cells),
            Transform::Output => sandwich(simd, &OUTPUT, cells),
            Transform::OutputGradient => sandwich(simd, &const { transposed(OUTPUT) }, cells),
            Transform::WeightGradient => sandwich(simd, &const { transposed(WEIGHT) }, cells),
        }
    }
}

vectorized! {
    /// Fills each row of `target` from the next `width` floats of `cells`, plus `bias`.
    pub(super) fn scatter<'a, S>(simd, cells: &'a [f32], width: usize, bias: &'a [f32], rows: &'a mut [Option<&'a mut [MaybeUninit<f32>]>]) {
        for (cell, row) in cells.chunks(width).zip(rows) {
            let Some(row) = row else { continue };
            for (at, target) in row.chunks_mut(S::F32_LANES).enumerate() {
                let at = at * S::F32_LANES;
                fill(simd, target, simd.add_f32s(load(simd, &cell[at..]), load(simd, &bias[at..])));
            }
        }
    }
}
