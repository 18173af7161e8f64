//! The CPU kernels of the norms over a very long last axis, such as a whole image.
//!
//! The threads share each row, and nothing as long as a row is borrowed: there may be only one.

use super::{Kind, Settings};
use crate::cpu::flat::Flat;
use crate::cpu::math::{dot, sum};
use crate::cpu::tasks;
use crate::cpu::values::{UninitOutput, Values, widening};
use crate::cpu::vector::vectorized;
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use crate::shape::pieces;
use burn::backend::TensorMetadata;
use std::ops::Range;

/// Values of a row that are taken at once.
const BLOCK: usize = 1 << 11;
/// The scale and the shift of a norm that has none.
static NEUTRAL: [[f32; BLOCK]; 2] = [[1.0; BLOCK], [0.0; BLOCK]];

/// A shorter row stays in a core's cache with its gradient and weights.
pub(super) fn supports(kind: Kind, dims: &[usize]) -> bool {
    !matches!(kind, Kind::Groups(_)) && dims[dims.len() - 1] >= 1 << 16
}

/// The sums over a block of `x − centre`, of its square, of the scaled gradient, and of the two's product.
#[derive(Clone, Copy, Default)]
struct Block {
    centre: f32,
    sums: [f32; 4],
}

/// Through the statistics, every input's gradient loses `slope · (x − mean) + level`.
#[derive(Clone, Copy)]
struct Row {
    mean: f32,
    inverse: f32,
    level: f32,
    slope: f32,
}

struct Long {
    width: usize,
    weights: Vec<Flat>,
    is_centred: bool,
    epsilon: f64,
}

impl Long {
    fn new(norm: Settings, weights: Vec<Raw>, width: usize) -> Self {
        let weights = weights.into_iter().map(Flat::row_major);
        let is_centred = norm.kind != Kind::Rms;
        Self { width, weights: weights.collect(), is_centred, epsilon: norm.epsilon }
    }

    /// A block of the scale, or of the shift.
    fn weight(&self, which: usize, columns: Range<usize>) -> Values<'_> {
        match self.weights.get(which) {
            Some(weight) => weight.all().at(columns),
            None => Values::Full(&NEUTRAL[which][..columns.len()]),
        }
    }

    fn rows(&self, x: &Flat, gradient: Option<&Flat>) -> Vec<Row> {
        let per_row = self.width.div_ceil(BLOCK);
        let mut blocks = vec![Block::default(); x.len() / self.width * per_row];
        // Neighbouring blocks go to one thread, for the sake of the prefetcher.
        let share = 16;
        tasks::each(x.len(), blocks.chunks_mut(share).enumerate(), |(task, blocks)| {
            for (at, block) in (task * share..).zip(blocks) {
                let column = at % per_row * BLOCK;
                let (start, len) =
                    (at / per_row * self.width + column, BLOCK.min(self.width - column));
                x.read(start, len, |x| match gradient {
                    None => summarise(self.is_centred, x, None, block),
                    Some(gradient) => gradient.read(start, len, |gradient| {
                        self.weight(0, column..column + len).read(0..len, |scale| {
                            summarise(self.is_centred, x, Some([gradient, scale]), block)
                        })
                    }),
                });
            }
        });
        blocks.chunks(per_row).map(|blocks| self.row(blocks)).collect()
    }

    fn row(&self, blocks: &[Block]) -> Row {
        let mean_of = |term: &dyn Fn(f64, f64, [f64; 4]) -> f64| {
            let terms = pieces(self.width, BLOCK).zip(blocks).map(|(own, block)| {
                term(own.len() as f64, block.centre.into(), block.sums.map(f64::from))
            });
            terms.sum::<f64>() / self.width as f64
        };
        let (mean, level) = match self.is_centred {
            true => (
                mean_of(&|len, centre, [plain, ..]| plain + len * centre),
                mean_of(&|_, _, [_, _, scaled, _]| scaled),
            ),
            false => (0.0, 0.0),
        };
        let variance = mean_of(&|len, centre, [plain, squares, ..]| {
            squares + (centre - mean) * (2.0 * plain + len * (centre - mean))
        });
        let along = mean_of(&|_, centre, [.., scaled, product]| product + (centre - mean) * scaled);
        // Not `max`, which would swallow a NaN.
        let square = (variance.clamp(0.0, f64::INFINITY) + self.epsilon).recip();
        let [mean, inverse, level, slope] =
            [mean, square.sqrt(), level, along * square].map(|value| value as f32);
        Row { mean, inverse, level, slope }
    }

    /// Lets `change` rewrite stretches that lie within one row, given that row and their columns.
    fn rewrite(&self, own: Flat, change: impl Fn(usize, Range<usize>, &mut [f32]) + Sync) -> Raw {
        own.rewrite(BLOCK, |start, values| {
            let (row, column) = (start / self.width, start % self.width);
            let (first, second) = values.split_at_mut(values.len().min(self.width - column));
            change(row, column..column + first.len(), first);
            if !second.is_empty() {
                change(row + 1, 0..second.len(), second);
            }
        })
    }

    /// In the weights' own types.
    fn weight_gradients(&self, rows: &[Row], x: &Flat, gradient: &Flat) -> Vec<Raw> {
        if self.weights.is_empty() {
            return Vec::new();
        }
        let workspace = |weight: &Flat| UninitOutput::new(self.width, weight.dtype());
        let mut rooms = Vec::from_iter(self.weights.iter().map(workspace));
        let slots = Vec::from_iter(rooms.iter_mut().map(UninitOutput::slots));
        tasks::each(x.len(), pieces(self.width, BLOCK), |columns| {
            let (mut sums, len) = ([[0.0; BLOCK]; 2], columns.len());
            for (start, row) in (columns.start..).step_by(self.width).zip(rows) {
                x.read(start, len, |x| {
                    gradient.read(start, len, |gradient| add_row(*row, x, gradient, &mut sums))
                });
            }
            for (slots, sums) in slots.iter().zip(&sums) {
                // SAFETY: each task has its own columns.
                unsafe { slots.write(columns.start, &sums[..len]) };
            }
        });
        // SAFETY: the tasks cover them.
        let written = |workspace: UninitOutput| unsafe {
            workspace.into_raw(&[self.width], Storage::RowMajor)
        };
        rooms.into_iter().map(written).collect()
    }
}

vectorized! {
    /// `factors` are the gradient and the scale.
    fn summarise<'a, S>(simd, is_centred: bool, x: &'a [f32], factors: Option<[&'a [f32]; 2]>, block: &'a mut Block) {
        let centre = if is_centred { sum(simd, x) / x.len() as f32 } else { 0.0 };
        *block = Block { centre, sums: [0.0; 4] };
        let [mut centred, mut scaled] = [[0.0; 256]; 2];
        for own in pieces(x.len(), centred.len()) {
            let (centred, scaled) = (&mut centred[..own.len()], &mut scaled[..own.len()]);
            for (value, x) in centred.iter_mut().zip(&x[own.start..]) {
                *value = x - centre;
            }
            block.sums[0] += sum(simd, centred);
            block.sums[1] += dot(simd, centred, centred);
            if let Some([gradient, scale]) = factors {
                for ((value, gradient), scale) in scaled.iter_mut().zip(&gradient[own.start..]).zip(&scale[own.start..]) {
                    *value = gradient * scale;
                }
                block.sums[2] += sum(simd, scaled);
                block.sums[3] += dot(simd, scaled, centred);
            }
        }
    }
}

vectorized! {
    fn normalise<'a, S>(_simd, row: Row, scale: &'a [f32], shift: &'a [f32], values: &'a mut [f32]) {
        for ((value, scale), shift) in values.iter_mut().zip(scale).zip(shift) {
            *value = (*value - row.mean) * row.inverse * scale + shift;
        }
    }
}

vectorized! {
    fn add_row<'a, S>(_simd, row: Row, x: &'a [f32], gradient: &'a [f32], sums: &'a mut [[f32; BLOCK]; 2]) {
        let [of_scale, of_shift] = sums;
        for (((of_scale, of_shift), x), gradient) in of_scale.iter_mut().zip(of_shift).zip(x).zip(gradient) {
            *of_scale += (x - row.mean) * row.inverse * gradient;
            *of_shift += gradient;
        }
    }
}

vectorized! {
    fn pass<'a, S>(_simd, row: Row, scale: &'a [f32], x: &'a [f32], gradient: &'a mut [f32]) {
        for ((gradient, scale), x) in gradient.iter_mut().zip(scale).zip(x) {
            *gradient = (*gradient * scale - row.level - (x - row.mean) * row.slope) * row.inverse;
        }
    }
}

/// The needs of a kernel that reads `tensors` of the shape of `x`, and overwrites the last of them. It widens
/// three blocks at a time.
fn needs(x: &Raw, tensors: usize) -> Needs {
    let (shape, len) = (x.shape(), x.shape().num_elements());
    Needs {
        scratch_before: (len / BLOCK * size_of::<Block>()) as u64,
        scratch: 3 * widening(x.dtype(), len, BLOCK),
        ..Needs::rewriting(tensors - 1, &shape, &vec![Access::RowMajor; tensors])
    }
}

fn width(x: &Raw) -> usize {
    *x.shape().last().expect("a tensor has an axis")
}

pub(super) struct Forward(pub Settings);

impl CpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        needs(&inputs[0], 1)
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let (weights, [x]) = (inputs.split_off(1), exactly(inputs));
        let (of, x) = (Long::new(self.0, weights, width(&x)), Flat::row_major(x));
        let rows = of.rows(&x, None);
        vec![of.rewrite(x, |row, columns, values| {
            let [scale, shift] = [0, 1].map(|which| of.weight(which, columns.clone()));
            scale.read(0..columns.len(), |scale| {
                shift.read(0..columns.len(), |shift| normalise(rows[row], scale, shift, values))
            })
        })]
    }
}

pub(super) struct Backward(pub Settings);

impl CpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let (mut needs, width) = (needs(&inputs[0], 2), width(&inputs[0]));
        let of_weight =
            |weight: &Raw| Output { dtype: Some(weight.dtype()), ..Output::floats(width) };
        needs.outputs.extend(inputs[2..].iter().map(of_weight));
        needs
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let (weights, [x, gradient]) = (inputs.split_off(2), exactly(inputs));
        let (of, x) = (Long::new(self.0, weights, width(&x)), Flat::row_major(x));
        let gradient = x.alike(gradient);
        let rows = of.rows(&x, Some(&gradient));
        let of_weights = of.weight_gradients(&rows, &x, &gradient);
        let of_x = of.rewrite(gradient, |row, columns, gradient| {
            x.read(row * of.width + columns.start, columns.len(), |x| {
                of.weight(0, columns).read(0..x.len(), |scale| pass(rows[row], scale, x, gradient))
            })
        });
        [of_x].into_iter().chain(of_weights).collect()
    }
}
