//! The CPU kernels of the cross entropy, alone and with its linear layer.

use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::flat::{Flat, PIECE, floats, rewriting};
use crate::cpu::indices::Indices;
use crate::cpu::math::exponentiate;
use crate::cpu::matmul::Onto;
use crate::cpu::matrix::Matrix;
use crate::cpu::vector::vectorized;
use crate::cpu::{blocks, tasks};
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use crate::shape::pieces;
use burn::backend::TensorMetadata;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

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

    fn new(labels: Raw, classes: usize) -> Self {
        let labels = Indices::of(labels);
        if let Some(label) = labels.all().find(|label| !(0..classes as i64).contains(label)) {
            panic!("the label {label} is not one of {classes} classes");
        }
        let losses = (0..labels.len()).map(|_| AtomicU32::new(0)).collect();
        Self(labels, losses)
    }

    /// Stores the losses of the rows from `first` on, and overwrites their logits with the gradient.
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

/// Takes the logits and the labels. It gives the logits' gradient and the loss.
pub(super) struct CrossEntropy;

impl CpuKernel for CrossEntropy {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let dims = inputs[0].shape();
        let mut needs = Needs::rewriting(0, &dims, &[Access::RowMajor]);
        needs.outputs.push(Output::new(&[1], Storage::RowMajor));
        Needs { scratch: dims[0] as u64 * Losses::BYTES_PER_ROW, ..needs }
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [logits, labels] = exactly(inputs);
        let classes = logits.shape()[1];
        let (logits, losses) = (Flat::row_major(logits), Losses::new(labels, classes));
        let gradient = logits.rewrite(PIECE.next_multiple_of(classes), |start, rows| {
            losses.note(start / classes, rows, classes)
        });
        vec![gradient, losses.mean()]
    }
}

/// Takes the input, the weight, perhaps a bias, and the labels. It gives the loss and the wanted gradients.
#[derive(Clone, Copy)]
pub(super) struct Head {
    /// Whether the weight has a row for each class.
    pub is_transposed: bool,
    pub classes: usize,
    pub rows_at_once: usize,
    /// Whether the input, the weight and the bias need their gradients.
    pub wanted: [bool; 3],
}

impl Head {
    fn gradient_shapes(&self, inputs: &[Raw]) -> [Vec<usize>; 3] {
        [inputs[0].shape().to_vec(), inputs[1].shape().to_vec(), vec![self.classes]]
    }
}

impl CpuKernel for Head {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let Self { classes, rows_at_once, wanted, .. } = *self;
        let [[count, width], stored] = [0, 1].map(|at| inputs[at].shape().dims());
        let shapes = self.gradient_shapes(inputs);
        let gradients = shapes
            .iter()
            .zip(wanted)
            .filter(|(_, is_wanted)| *is_wanted)
            .map(|(dims, _)| &dims[..]);
        let matmuls = [
            [rows_at_once, width, classes],
            [rows_at_once, classes, width],
            [stored[0], rows_at_once, stored[1]],
        ];
        Needs {
            access: vec![Access::RowMajor; 2],
            scratch: (rows_at_once * classes * size_of::<f32>()) as u64
                + count as u64 * Losses::BYTES_PER_ROW
                + matmuls.map(blocks::scratch).into_iter().max().unwrap_or(0),
            outputs: [&[1][..]]
                .into_iter()
                .chain(gradients)
                .map(|dims| Output::new(dims, Storage::RowMajor))
                .collect(),
            ..Default::default()
        }
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let Self { is_transposed, classes, rows_at_once, wanted } = self;
        let [[count, width], stored] = [0, 1].map(|at| inputs[at].shape().dims());
        let shapes = self.gradient_shapes(&inputs);
        let labels = inputs.pop().expect("the labels come last");
        let inputs = Vec::from_iter(inputs.into_iter().map(Flat::row_major));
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
            // SAFETY: a matmul onto zeros or a row writes all of its output.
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
        // SAFETY: the rows' matmuls cover both.
        let [of_x, of_weight] =
            [of_x, of_weight].map(|room| room.map(|room| unsafe { room.written() }));
        let gradients = [of_x, of_weight, of_bias].into_iter().zip(&shapes);
        let gradients =
            gradients.filter_map(|(values, dims)| Some(values?.into_raw(dims, Storage::RowMajor)));
        [losses.mean()].into_iter().chain(gradients).collect()
    }
}

/// Multiplies its first input by the one value of its second.
pub(super) struct Scale;

impl CpuKernel for Scale {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        rewriting(0, &inputs[0].shape(), &[Access::Packed], inputs[0].dtype())
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [values, factor] = exactly(inputs);
        vec![match floats(factor)[0] {
            1.0 => values,
            factor => Flat::packed(values)
                .rewrite(PIECE, |_, values| values.iter_mut().for_each(|value| *value *= factor)),
        }]
    }
}
