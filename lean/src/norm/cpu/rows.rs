//! The CPU kernels of the norms over the last axis, and of group norm on small samples.

use super::{Kind, Settings, scale_and_shift};
use crate::cpu::buffer::Buffer;
use crate::cpu::flat::{Flat, PIECE};
use crate::cpu::math::{SUMMED, dot, sum};
use crate::cpu::sums::{self, totals};
use crate::cpu::values::widening;
use crate::cpu::vector::{load, vectorized};
use crate::device::{Access, CpuKernel, Needs, Output};
use crate::raw::{Raw, exactly};
use burn::backend::TensorMetadata;
use pulp::Simd;

/// Each `row` of values is normalised on its own. The weights have a value for each place in a
/// `period`, which is whole rows; `positions` neighbours share one.
#[derive(Clone, Copy)]
struct Sizes {
    row: usize,
    period: usize,
    positions: usize,
}

impl Sizes {
    fn new(kind: Kind, dims: &[usize]) -> Self {
        let Kind::Groups(groups) = kind else {
            let row = dims[dims.len() - 1];
            return Self { row, period: row, positions: 1 };
        };
        let positions: usize = dims[2..].iter().product();
        Self { row: dims[1] / groups * positions, period: dims[1] * positions, positions }
    }

    fn piece(self) -> usize {
        PIECE.next_multiple_of(self.period)
    }

    fn weight_bytes(self) -> u64 {
        (2 * self.period * size_of::<f32>()) as u64
    }

    /// Where in the period the row after the one `at` starts.
    #[inline(always)]
    fn next(self, at: usize) -> usize {
        if at + self.row < self.period { at + self.row } else { 0 }
    }
}

struct Rows {
    sizes: Sizes,
    scale: Vec<f32>,
    shift: Vec<f32>,
    is_centred: bool,
    epsilon: f32,
}

impl Rows {
    fn new(norm: Settings, weights: &[Raw], sizes: Sizes) -> Self {
        let spread = |values: Vec<f32>| match sizes.positions {
            1 => values,
            count => {
                values.into_iter().flat_map(|value| std::iter::repeat_n(value, count)).collect()
            }
        };
        let [scale, shift] = scale_and_shift(weights, sizes.period / sizes.positions).map(spread);
        Self {
            sizes,
            scale,
            shift,
            is_centred: norm.kind != Kind::Rms,
            epsilon: norm.epsilon as f32,
        }
    }

    /// The mean, and one over the deviation.
    #[inline(always)]
    fn statistics<S: Simd>(&self, simd: S, row: &[f32]) -> (f32, f32) {
        let mean = if self.is_centred { sum(simd, row) / row.len() as f32 } else { 0.0 };
        let (centre, mut total) = (simd.splat_f32s(mean), 0.0);
        for piece in row.chunks(SUMMED) {
            let (vectors, mut squares) = (piece.chunks_exact(S::F32_LANES), simd.splat_f32s(0.0));
            for value in vectors.remainder() {
                total += (value - mean) * (value - mean);
            }
            for values in vectors {
                let centred = simd.sub_f32s(load(simd, values), centre);
                squares = simd.mul_add_e_f32s(centred, centred, squares);
            }
            total += simd.reduce_sum_f32s(squares);
        }
        (mean, (total / row.len() as f32 + self.epsilon).sqrt().recip())
    }
}

vectorized! {
    fn normalise<'a, S>(simd, of: &'a Rows, rows: &'a mut [f32]) {
        let mut at = 0;
        for row in rows.chunks_mut(of.sizes.row) {
            let (mean, inverse) = of.statistics(simd, row);
            for ((value, scale), shift) in row.iter_mut().zip(&of.scale[at..]).zip(&of.shift[at..]) {
                *value = (*value - mean) * inverse * scale + shift;
            }
            at = of.sizes.next(at);
        }
    }
}

vectorized! {
    fn add_weight_gradients<'a, S>(simd, of: &'a Rows, x: &'a [f32], gradient: &'a [f32], sums: &'a mut [f32]) {
        let ((of_scale, of_shift), mut at) = (sums.split_at_mut(of.sizes.period), 0);
        for (x, gradient) in x.chunks(of.sizes.row).zip(gradient.chunks(of.sizes.row)) {
            let (mean, inverse) = of.statistics(simd, x);
            for (((of_scale, of_shift), x), gradient) in of_scale[at..].iter_mut().zip(&mut of_shift[at..]).zip(x).zip(gradient) {
                *of_scale += (x - mean) * inverse * gradient;
                *of_shift += gradient;
            }
            at = of.sizes.next(at);
        }
    }
}

vectorized! {
    fn pass<'a, S>(simd, of: &'a Rows, x: &'a [f32], gradient: &'a mut [f32]) {
        let (width, mut at) = (of.sizes.row, 0);
        let mut normalised = [0.0; 256];
        for (gradient, x) in gradient.chunks_mut(width).zip(x.chunks(width)) {
            let (mean, inverse) = of.statistics(simd, x);
            for (gradient, scale) in gradient.iter_mut().zip(&of.scale[at..]) {
                *gradient *= scale;
            }
            at = of.sizes.next(at);
            let level = if of.is_centred { sum(simd, gradient) / width as f32 } else { 0.0 };
            let mut along = 0.0;
            for (x, gradient) in x.chunks(normalised.len()).zip(gradient.chunks(normalised.len())) {
                for (value, x) in normalised.iter_mut().zip(x) {
                    *value = (x - mean) * inverse;
                }
                along += dot(simd, gradient, &normalised);
            }
            let slope = along / width as f32 * inverse;
            for (gradient, x) in gradient.iter_mut().zip(x) {
                *gradient = (*gradient - level - (x - mean) * slope) * inverse;
            }
        }
    }
}

pub(super) struct Forward(pub Settings);

impl CpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype());
        let sizes = Sizes::new(self.0.kind, &shape);
        Needs {
            scratch: sizes.weight_bytes() + widening(dtype, shape.num_elements(), sizes.piece()),
            ..Needs::rewriting(0, &shape, &[Access::RowMajor])
        }
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let (weights, [x]) = (inputs.split_off(1), exactly(inputs));
        let of = Rows::new(self.0, &weights, Sizes::new(self.0.kind, &x.shape()));
        vec![Flat::row_major(x).rewrite(of.sizes.piece(), |_, rows| normalise(&of, rows))]
    }
}

pub(super) struct Backward(pub Settings);

impl CpuKernel for Backward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype());
        let (len, sizes @ Sizes { period, positions, .. }) =
            (shape.num_elements(), Sizes::new(self.0.kind, &shape));
        let mut needs = Needs::rewriting(1, &shape, &[Access::RowMajor; 2]);
        needs.outputs.extend(inputs[2..].iter().map(|_| Output::floats(period / positions)));
        let summing =
            sums::scratch(len / period, period, period) + 2 * sums::reading(dtype, len, period);
        Needs {
            scratch_before: sizes.weight_bytes() + summing,
            scratch: sizes.weight_bytes() + 2 * widening(dtype, len, sizes.piece()),
            ..needs
        }
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let (weights, [x, gradient]) = (inputs.split_off(2), exactly(inputs));
        let sizes @ Sizes { period, positions, .. } = Sizes::new(self.0.kind, &x.shape());
        let (of, x) = (Rows::new(self.0, &weights, sizes), Flat::row_major(x));
        let (len, gradient) = (x.len(), x.alike(gradient));
        let sums = totals(len / period, period, period, |own, sums| {
            let (start, len) = (own.start * period, own.len() * period);
            x.read(start, len, |x| {
                gradient.read(start, len, |gradient| add_weight_gradients(&of, x, gradient, sums))
            });
        });
        let vector = |sums: Vec<f64>| {
            Buffer::vector(sums.chunks(positions).map(|own| own.iter().sum())).into_dispatch()
        };
        let of_weights = Vec::from_iter(sums.into_iter().take(weights.len()).map(vector));
        let of_x = gradient.rewrite(sizes.piece(), |start, rows| {
            x.read(start, rows.len(), |x| pass(&of, x, rows))
        });
        [of_x].into_iter().chain(of_weights).collect()
    }
}
