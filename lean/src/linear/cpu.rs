//! The CPU kernels of linear layers and of the cross entropy.

use super::Operand;
use crate::activation::{Activation, apply};
use crate::cpu::blocks;
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::flat::{Flat, PIECE, floats, rewriting};
use crate::cpu::indices::Indices;
use crate::cpu::math::exponentiate;
use crate::cpu::matrix::Matrix;
use crate::cpu::product::Onto;
use crate::cpu::vector::vectorized;
use crate::cpu::{tasks, widening};
use crate::device::{self, Access, Needs, Output, Storage};
use crate::raw::Raw;
use crate::shape::pieces;
use burn::tensor::{DType, Int, Tensor};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub(super) fn product(
    left: Operand,
    right: Operand,
    bias: Option<Tensor<1>>,
    activation: Option<Activation>,
) -> Tensor<2> {
    let [of_left, of_right] =
        [&left, &right].map(|(matrix, is_transposed)| (matrix.dims(), *is_transposed));
    let size = |(dims, is_transposed): ([usize; 2], bool), axis: usize| {
        dims[axis ^ usize::from(is_transposed)]
    };
    let sizes @ [rows, _, columns] = [size(of_left, 0), size(of_left, 1), size(of_right, 1)];
    let dtype = left.0.dtype();
    assert!(
        right.0.dtype() == dtype && bias.iter().all(|bias| bias.dtype() == dtype),
        "tensors of one op must share a type"
    );
    let needs = || Needs {
        access: vec![Access::RowMajor; 2],
        scratch: match dtype {
            DType::F32 => blocks::scratch(sizes),
            _ => widening::scratch(sizes) + bias.as_ref().map_or(0, |_| 4 * columns as u64),
        },
        ..Output::new(&[rows, columns], Storage::RowMajor).into()
    };
    Tensor::from_dispatch(device::launch_one(
        [left.0, right.0].map(Tensor::into_dispatch),
        needs,
        |both| {
            let both = both.map(Flat::row_major);
            let both = [(&both[0], of_left), (&both[1], of_right)];
            let finish =
                activation.map(|activation| move |values: &mut [f32]| apply(activation, values));
            let (finish, dims) = (finish.as_ref().map(|own| own as _), [rows, columns]);
            if dtype != DType::F32 {
                let both = both.map(|(flat, (stored, is_transposed))| widening::Operand {
                    values: flat.all(),
                    stored,
                    is_transposed,
                });
                let y = widening::product(both, bias.clone().map(floats).as_deref(), finish, dtype);
                // SAFETY: the product writes all of it.
                return unsafe { y.into_raw(&dims, Storage::RowMajor) };
            }
            let [left, right] = both.map(|(flat, (dims, is_transposed))| {
                Matrix::dense(flat.values(), dims).transposed_if(is_transposed)
            });
            let bias = bias.clone().map(|bias| Flat::row_major(bias.into_dispatch()));
            blocks::product(left, right, bias.as_ref().map(Flat::values), finish)
                .into_raw(&dims, Storage::RowMajor)
        },
    ))
}

vectorized! {
    /// Gives the loss of a row of logits, and leaves `share` of its gradient in their place.
    fn row_loss<'a, S>(simd, row: &'a mut [f32], label: usize, share: f32) -> f32 {
        let own = row[label];
        let (highest, sum) = exponentiate(simd, row);
        let scale = share / sum;
        for value in row.iter_mut() {
            *value *= scale;
        }
        row[label] -= share;
        highest - own + sum.ln()
    }
}

/// The labels, and each row's loss as its bits.
struct Losses(Indices, Vec<AtomicU32>);

impl Losses {
    const BYTES_PER_ROW: u64 = 4;

    fn new(labels: Tensor<1, Int>, classes: usize) -> Self {
        let labels = Indices::of(labels);
        if let Some(label) = labels.all().find(|label| !(0..classes as i64).contains(label)) {
            panic!("the label {label} is not one of {classes} classes");
        }
        let losses = (0..labels.len()).map(|_| AtomicU32::new(0)).collect();
        Self(labels, losses)
    }

    /// Of the rows from `first` on.
    fn note(&self, first: usize, logits: &mut [f32], classes: usize) {
        for (at, row) in (first..).zip(logits.chunks_mut(classes)) {
            let loss = row_loss(row, self.0.get(at) as usize, (self.0.len() as f32).recip());
            self.1[at].store(loss.to_bits(), Relaxed);
        }
    }

    fn mean(&self) -> Raw {
        let sum: f64 =
            self.1.iter().map(|bits| f64::from(f32::from_bits(bits.load(Relaxed)))).sum();
        Buffer::vector([sum / self.0.len() as f64].into_iter()).into_dispatch()
    }
}

/// The logits' gradient, and the loss.
pub(super) fn cross_entropy(logits: Tensor<2>, labels: Tensor<1, Int>) -> Vec<Raw> {
    let dims @ [rows, classes] = logits.dims();
    let needs = || {
        let mut needs = Needs::rewriting(0, &dims, &[Access::RowMajor]);
        needs.outputs.push(Output::new(&[1], Storage::RowMajor));
        Needs { scratch: rows as u64 * Losses::BYTES_PER_ROW, ..needs }
    };
    device::launch_many(vec![logits.into_dispatch()], needs, |mut inputs| {
        let (logits, losses) = (Flat::row_major(inputs.remove(0)), Losses::new(labels, classes));
        let gradient = logits.rewrite(PIECE.next_multiple_of(classes), |start, rows| {
            losses.note(start / classes, rows, classes)
        });
        vec![gradient, losses.mean()]
    })
}

/// A head's operands, off the graph.
#[derive(Clone)]
pub(super) struct Head {
    pub x: Tensor<2>,
    pub weight: Operand,
    pub bias: Option<Tensor<1>>,
    pub labels: Tensor<1, Int>,
    pub classes: usize,
    pub rows_at_once: usize,
    /// Whether the input, the weight and the bias need their gradients.
    pub wanted: [bool; 3],
}

/// The loss, and the gradients that are wanted.
pub(super) fn head(
    Head { x, weight: (weight, is_transposed), bias, labels, classes, rows_at_once, wanted }: Head,
) -> Vec<Raw> {
    let ([count, width], stored) = (x.dims(), weight.dims());
    let shapes = [vec![count, width], stored.to_vec(), vec![classes]];
    let needs = || {
        let gradients = shapes
            .iter()
            .zip(wanted)
            .filter(|(_, is_wanted)| *is_wanted)
            .map(|(dims, _)| &dims[..]);
        let products = [
            [rows_at_once, width, classes],
            [rows_at_once, classes, width],
            [stored[0], rows_at_once, stored[1]],
        ];
        Needs {
            access: vec![Access::RowMajor; 2],
            scratch: (rows_at_once * classes * size_of::<f32>()) as u64
                + count as u64 * Losses::BYTES_PER_ROW
                + products.map(blocks::scratch).into_iter().max().unwrap_or(0),
            outputs: [&[1][..]]
                .into_iter()
                .chain(gradients)
                .map(|dims| Output::new(dims, Storage::RowMajor))
                .collect(),
            ..Default::default()
        }
    };
    device::launch_many(vec![x.into_dispatch(), weight.into_dispatch()], needs, |inputs| {
        let inputs = Vec::from_iter(
            inputs.into_iter().chain(bias.map(Tensor::into_dispatch)).map(Flat::row_major),
        );
        let x = Matrix::dense(inputs[0].values(), [count, width]);
        let weight = Matrix::dense(inputs[1].values(), stored).transposed_if(is_transposed);
        let (bias, losses) = (
            inputs.get(2).map_or(Onto::Zero, |bias| Onto::Row(bias.values())),
            Losses::new(labels, classes),
        );
        let mut of_x = wanted[0].then(|| Unwritten::new(count * width));
        let mut of_weight = wanted[1].then(|| Unwritten::new(width * classes));
        let mut of_bias = wanted[2].then(|| Buffer::zeroed(classes));
        let mut room = Unwritten::new(rows_at_once * classes);
        for rows in pieces(count, rows_at_once) {
            let (x, slots) = (x.of_rows(&rows), &mut room.slots()[..rows.len() * classes]);
            // SAFETY: a product onto zeros or a row writes all of its output.
            let logits = unsafe {
                blocks::multiply(x, weight, bias, None, slots);
                slots.assume_init_mut()
            };
            let piece = PIECE.next_multiple_of(classes);
            tasks::each(4 * logits.len(), logits.chunks_mut(piece).enumerate(), |(at, logits)| {
                losses.note(rows.start + at * piece / classes, logits, classes)
            });
            let gradient = Matrix::dense(logits, [rows.len(), classes]);
            if let Some(of_x) = &mut of_x {
                let own = &mut of_x.slots()[rows.start * width..rows.end * width];
                // SAFETY: nothing is added to the output.
                unsafe { blocks::multiply(gradient, weight.transposed(), Onto::Zero, None, own) };
            }
            if let Some(of_weight) = &mut of_weight {
                let (left, right) = if is_transposed { (gradient, x) } else { (x, gradient) };
                let onto = if rows.start == 0 { Onto::Zero } else { Onto::Output };
                // SAFETY: the first rows have written it.
                unsafe {
                    blocks::multiply(left.transposed(), right, onto, None, of_weight.slots())
                };
            }
            if let Some(sums) = &mut of_bias {
                for row in logits.chunks(classes) {
                    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                }
            }
        }
        // SAFETY: the rows' products cover both.
        let [of_x, of_weight] =
            [of_x, of_weight].map(|room| room.map(|room| unsafe { room.written() }));
        let gradients = [of_x, of_weight, of_bias].into_iter().zip(&shapes);
        let gradients =
            gradients.filter_map(|(values, dims)| Some(values?.into_raw(dims, Storage::RowMajor)));
        [losses.mean()].into_iter().chain(gradients).collect()
    })
}

/// Times the one value of `factor`.
pub(super) fn scaled(values: Tensor<1>, factor: Tensor<1>) -> Raw {
    let shape = values.shape();
    let dtype = values.dtype();
    let needs = || rewriting(0, &shape, &[Access::Packed], dtype);
    device::launch_one([values, factor].map(Tensor::into_dispatch), needs, |[values, factor]| {
        match floats(Tensor::<1>::from_dispatch(factor))[0] {
            1.0 => values,
            factor => Flat::packed(values)
                .rewrite(PIECE, |_, values| values.iter_mut().for_each(|value| *value *= factor)),
        }
    })
}
