//! The CPU kernels of the norms over the last axis.

use super::{Kind, Norm};
use crate::cpu::buffer::Buffer;
use crate::cpu::flat::{Flat, PIECE};
use crate::cpu::math::dot;
use crate::cpu::sums::{self, totals};
use crate::cpu::vector::{load, vectorized};
use crate::device::{self, Access, Needs, Output, Storage};
use crate::raw::Raw;
use burn::tensor::Tensor;
use pulp::Simd;

struct Rows {
    scale: Vec<f32>,
    shift: Vec<f32>,
    is_centred: bool,
    epsilon: f32,
}

/// Of values in pieces that are short enough for `f32` sums.
const SUMMED: usize = 1 << 12;

#[inline(always)]
fn sum<S: Simd>(simd: S, row: &[f32]) -> f32 {
    let mut total = 0.0;
    for piece in row.chunks(SUMMED) {
        let mut sum = simd.splat_f32s(0.0);
        for values in piece.chunks(S::F32_LANES) {
            sum = simd.add_f32s(sum, load(simd, values));
        }
        total += simd.reduce_sum_f32s(sum);
    }
    total
}

impl Rows {
    fn new(norm: &Norm, width: usize) -> Self {
        let [scale, shift] = norm.values(width);
        Self { scale, shift, is_centred: norm.kind == Kind::Layer, epsilon: norm.epsilon as f32 }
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
        for row in rows.chunks_mut(of.scale.len()) {
            let (mean, inverse) = of.statistics(simd, row);
            for ((value, scale), shift) in row.iter_mut().zip(&of.scale).zip(&of.shift) {
                *value = (*value - mean) * inverse * scale + shift;
            }
        }
    }
}

vectorized! {
    fn add_weight_gradients<'a, S>(simd, of: &'a Rows, x: &'a [f32], gradient: &'a [f32], sums: &'a mut [f32]) {
        let (of_scale, of_shift) = sums.split_at_mut(of.scale.len());
        for (x, gradient) in x.chunks(of.scale.len()).zip(gradient.chunks(of.scale.len())) {
            let (mean, inverse) = of.statistics(simd, x);
            for (((of_scale, of_shift), x), gradient) in of_scale.iter_mut().zip(of_shift.iter_mut()).zip(x).zip(gradient) {
                *of_scale += (x - mean) * inverse * gradient;
                *of_shift += gradient;
            }
        }
    }
}

vectorized! {
    fn pass<'a, S>(simd, of: &'a Rows, x: &'a [f32], gradient: &'a mut [f32]) {
        let width = of.scale.len();
        let mut normalised = [0.0; 256];
        for (gradient, x) in gradient.chunks_mut(width).zip(x.chunks(width)) {
            let (mean, inverse) = of.statistics(simd, x);
            for (gradient, scale) in gradient.iter_mut().zip(&of.scale) {
                *gradient *= scale;
            }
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

fn weight_bytes(width: usize) -> u64 {
    (2 * width * size_of::<f32>()) as u64
}

pub(super) fn forward(norm: &Norm, x: Tensor<1>) -> Raw {
    let shape = x.shape();
    let width = shape[shape.len() - 1];
    let needs = || Needs {
        scratch: weight_bytes(width),
        ..Needs::rewriting(0, &shape, &[Access::RowMajor])
    };
    device::launch_one([x.into_dispatch()], needs, |[x]| {
        let of = Rows::new(norm, width);
        Flat::row_major(x).rewrite(PIECE.next_multiple_of(width), |_, rows| normalise(&of, rows))
    })
}

/// The gradients of the input and of each weight.
pub(super) fn backward(norm: &Norm, x: Tensor<1>, gradient: Tensor<1>) -> Vec<Raw> {
    let shape = x.shape();
    let width = shape[shape.len() - 1];
    let count = shape.num_elements() / width;
    let needs = || {
        let mut needs = Needs::rewriting(1, &shape, &[Access::RowMajor; 2]);
        needs.outputs.extend(norm.weights.iter().map(|_| Output::new(&[width], Storage::RowMajor)));
        Needs {
            scratch_before: weight_bytes(width) + sums::scratch(count, width, width),
            scratch: weight_bytes(width),
            ..needs
        }
    };
    device::launch_many(vec![x.into_dispatch(), gradient.into_dispatch()], needs, |mut inputs| {
        let (of, x) = (Rows::new(norm, width), Flat::row_major(inputs.remove(0)));
        let (gradient, x) = (x.alike(inputs.remove(0)), x.values());
        let sums = totals(count, width, width, |rows, sums| {
            let values = rows.start * width..rows.end * width;
            add_weight_gradients(&of, &x[values.clone()], &gradient.values()[values], sums);
        });
        let vector = |sums: Vec<f64>| Buffer::vector(sums.into_iter()).into_dispatch();
        let of_weights = Vec::from_iter(sums.into_iter().take(norm.weights.len()).map(vector));
        let of_x = gradient
            .rewrite(PIECE.next_multiple_of(width), |start, rows| pass(&of, &x[start..], rows));
        [of_x].into_iter().chain(of_weights).collect()
    })
}
