//! Matmuls of half-precision values. Each block is widened as it is used, and the sums are in `f32`.

use super::blocks::Blocking;
use super::buffer::{Buffer, Unwritten};
use super::matmul::Onto;
use super::matrix::{Finish, Matrix, ROWS, Target};
use super::tasks::{self, Shared};
use super::values::{Slots, UninitOutput, Values};
use crate::shape::pieces;
use burn::tensor::DType;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Floats of a task's sums.
const SUMS: usize = 1 << 17;

/// A row-major matrix of the sizes `stored`.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub values: Values<'a>,
    pub stored: [usize; 2],
    pub is_transposed: bool,
}

impl Operand<'_> {
    fn size(self, axis: usize) -> usize {
        self.stored[axis ^ usize::from(self.is_transposed)]
    }

    pub fn block<'r>(
        self,
        mut ranges: [&Range<usize>; 2],
        workspace: &'r mut [MaybeUninit<f32>],
    ) -> Matrix<'r> {
        ranges.rotate_left(usize::from(self.is_transposed));
        let ([lines, along], step) = (ranges, self.stored[1]);
        let workspace = &mut workspace[..lines.len() * along.len()];
        let stretch = if along.len() == step { workspace.len() } else { along.len() };
        for (line, workspace) in lines.clone().zip(workspace.chunks_mut(stretch)) {
            let start = line * step + along.start;
            self.values.at(start..start + stretch).copy_to(workspace);
        }
        // SAFETY: the stretches cover it.
        let values = unsafe { workspace.assume_init_ref() };
        Matrix::dense(values, [lines.len(), along.len()]).transposed_if(self.is_transposed)
    }
}

fn blocking(sizes: [usize; 3]) -> Blocking {
    let own = Blocking::new(sizes);
    // With all terms in one block, the sums are narrowed as soon as a few rows are done.
    let most = if own.terms < own.per_part { SUMS / own.columns / ROWS * ROWS } else { own.rows };
    Blocking { rows: own.rows.min(most), ..own }
}

/// Of the widened blocks of both operands, and of the sums.
fn wide_lens(blocking: &Blocking) -> [usize; 3] {
    let Blocking { rows, columns, terms, per_part, .. } = *blocking;
    [ROWS * terms, terms * columns, columns * if terms < per_part { rows } else { ROWS }]
}

/// The floats of a sum that is made in several parts.
fn parts_len([rows, terms, columns]: [usize; 3], blocking: &Blocking) -> usize {
    if blocking.per_part < terms { terms.div_ceil(blocking.per_part) * rows * columns } else { 0 }
}

/// The bytes that [`product`] uses as workspace for so many rows, terms and columns.
pub(crate) fn scratch(sizes: [usize; 3]) -> u64 {
    let blocking = blocking(sizes);
    let each: usize = blocking.lens().into_iter().chain(wide_lens(&blocking)).sum();
    ((blocking.workers * each + parts_len(sizes, &blocking)) * size_of::<f32>()) as u64
}

/// Writes all of the row-major result, with `bias` added to each row.
pub(crate) fn matmul(
    [left, right]: [Operand; 2],
    bias: Option<&[f32]>,
    finish: Finish,
    dtype: DType,
) -> UninitOutput {
    let sizes @ [rows, terms, columns] = [left.size(0), left.size(1), right.size(1)];
    assert!(terms == right.size(0) && !sizes.contains(&0));
    let (blocking, len) = (blocking(sizes), rows.checked_mul(columns).expect("capacity overflow"));
    let (mut out, mut parts) =
        (UninitOutput::new(len, dtype), Buffer::scratch(parts_len(sizes, &blocking)));
    let (slots, finish_now) = match parts.is_empty() {
        true => (out.slots(), finish),
        false => (Slots::Full(Shared::new(&mut parts)), None),
    };
    let own_room =
        |_| (blocking.lens().map(Buffer::scratch), wide_lens(&blocking).map(Unwritten::new));
    let mut scratch = Vec::from_iter((0..blocking.workers).map(own_room));
    tasks::with_scratch(&mut scratch, blocking.tasks(sizes), |workspace, [rows, part, own]| {
        let ([panels, strips], [of_left, of_right, sums]) = workspace;
        let (start, width) = (part.start / blocking.per_part * len + own.start, own.len());
        let first = bias.filter(|_| part.start == 0).map_or(Onto::Zero, Onto::Row).from(own.start);
        for terms in within(&part, blocking.terms) {
            let packed = right.block([&terms, &own], of_right.slots()).packed(panels);
            let onto = if terms.start == part.start { first } else { Onto::Output };
            for few in within(&rows, ROWS) {
                let skipped = if terms == part { 0 } else { few.start - rows.start };
                let sums = &mut sums.slots()[skipped * width..][..few.len() * width];
                let (left, target) = (
                    left.block([&few, &terms], of_left.slots()),
                    Target::new(Shared::unwritten(sums), width),
                );
                // SAFETY: the sums are this thread's, and the first terms write them.
                let sums = unsafe {
                    packed.multiply(left, strips, width, onto, target);
                    sums.assume_init_mut()
                };
                if terms.end < part.end {
                    continue;
                }
                finish_now.inspect(|finish| finish(sums));
                let stretch = if width == columns { sums.len() } else { width };
                for (row, values) in few.zip(sums.chunks(stretch)) {
                    // SAFETY: each task has its own block.
                    unsafe { slots.write(start + row * columns, values) };
                }
            }
        }
    });
    if let Some((sums, later)) = parts.split_at_mut_checked(len) {
        for part in later.chunks(len) {
            sums.iter_mut().zip(part).for_each(|(sum, part)| *sum += part);
        }
        finish.inspect(|finish| finish(sums));
        // SAFETY: the tasks have ended.
        unsafe { out.slots().write(0, sums) };
    }
    out
}

fn within(range: &Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let start = range.start;
    pieces(range.len(), size).map(move |own| start + own.start..start + own.end)
}
