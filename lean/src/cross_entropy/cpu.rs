//! The CPU kernels of the cross entropy, alone and with its linear layer.

use super::settings::{Form, IGNORED};
use crate::cpu::buffer::{Buffer, Unwritten};
use crate::cpu::flat::{Flat, PIECE, floats, rewriting};
use crate::cpu::indices::Indices;
use crate::cpu::math::{dot, exponentiate, sum};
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
    /// Gives the loss of a row of logits, and leaves its share of the batch's gradient in their place.
    fn row_loss<'a, S>(simd, row: &'a mut [f32], label: usize, losses: &'a Losses) -> f32 {
        let Losses { share, smoothing, weight_sum, .. } = *losses;
        let class_weights = losses.class_weights.as_deref();
        // The target is `on_label` at the label, plus `spread` times each class's weight.
        let on_label = (1.0 - smoothing) * class_weights.map_or(1.0, |weights| weights[label]);
        let spread = smoothing / row.len() as f32;
        let own = row[label];
        let weighted_logits = match class_weights {
            _ if smoothing == 0.0 => 0.0,
            Some(weights) => dot(simd, row, weights),
            None => sum(simd, row),
        };
        let (highest, total) = exponentiate(simd, row);
        let scale = share * (on_label + spread * weight_sum) / total;
        match class_weights {
            Some(weights) => {
                for (value, weight) in row.iter_mut().zip(weights) {
                    *value = *value * scale - share * spread * weight;
                }
            }
            None => {
                for value in row.iter_mut() {
                    *value = *value * scale - share * spread;
                }
            }
        }
        row[label] -= share * on_label;
        let of_all = weight_sum * (highest + total.ln()) - weighted_logits;
        on_label * (highest - own + total.ln()) + spread * of_all
    }
}

/// The targets, and each row's loss as its bits.
struct Losses {
    labels: Indices,
    class_weights: Option<Vec<f32>>,
    weight_sum: f32,
    smoothing: f32,
    /// One over what the rows' sum is divided by.
    share: f32,
    of_rows: Vec<AtomicU32>,
}

impl Losses {
    const BYTES_PER_ROW: u64 = 4;

    /// `targets` are the kernel's last inputs.
    fn new(targets: Vec<Raw>, form: Form, classes: usize) -> Self {
        let mut targets = targets.into_iter();
        let labels = Indices::of(targets.next().expect("the labels come first"));
        let is_valid = |label: &i64| {
            (0..classes as i64).contains(label) || form.has_total && *label == IGNORED
        };
        if let Some(label) = labels.all().find(|label| !is_valid(label)) {
            panic!("the label {label} is not one of {classes} classes");
        }
        let total = targets.next().map_or(form.rows as f32, |total| floats(total)[0]);
        let class_weights = targets.next().map(floats);
        Self {
            weight_sum: class_weights.as_ref().map_or(classes as f32, |all| all.iter().sum()),
            class_weights,
            smoothing: form.smoothing,
            share: total.recip(),
            of_rows: (0..labels.len()).map(|_| AtomicU32::new(0)).collect(),
            labels,
        }
    }

    /// Stores the losses of the rows from `first` on, and overwrites their logits with the gradient.
    fn note(&self, first: usize, logits: &mut [f32], classes: usize) {
        for (at, row) in (first..).zip(logits.chunks_mut(classes)) {
            match self.labels.get(at) {
                IGNORED => row.fill(0.0),
                label => {
                    self.of_rows[at].store(row_loss(row, label as usize, self).to_bits(), Relaxed)
                }
            }
        }
    }

    fn mean(&self) -> Raw {
        let sum: f64 =
            self.of_rows.iter().map(|bits| f64::from(f32::from_bits(bits.load(Relaxed)))).sum();
        Buffer::vector([sum * f64::from(self.share)].into_iter()).into_dispatch()
    }
}

/// Takes the logits and the targets. It gives the logits' gradient and the loss.
pub(super) struct CrossEntropy(pub Form);

impl CpuKernel for CrossEntropy {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let dims = inputs[0].shape();
        let mut needs = Needs::rewriting(0, &dims, &[Access::RowMajor]);
        needs.outputs.push(Output::new(&[1], Storage::RowMajor));
        Needs { scratch: dims[0] as u64 * Losses::BYTES_PER_ROW, ..needs }
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let logits = inputs.remove(0);
        let classes = logits.shape()[1];
        let (logits, losses) = (Flat::row_major(logits), Losses::new(inputs, self.0, classes));
        let gradient = logits.rewrite(PIECE.next_multiple_of(classes), |start, rows| {
            losses.note(start / classes, rows, classes)
        });
        vec![gradient, losses.mean()]
    }
}

/// Takes the input, the weight, perhaps a bias, and the targets. It gives the loss and the wanted gradients.
#[derive(Clone, Copy)]
pub(super) struct Head {
    /// Whether the weight has a row for each class.
    pub is_transposed: bool,
    pub has_bias: bool,
    pub form: Form,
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
        let Self { is_transposed, has_bias, form, classes, rows_at_once, wanted } = self;
        let [[count, width], stored] = [0, 1].map(|at| inputs[at].shape().dims());
        let shapes = self.gradient_shapes(&inputs);
        let targets = inputs.split_off(2 + usize::from(has_bias));
        let inputs = Vec::from_iter(inputs.into_iter().map(Flat::row_major));
        let x = Matrix::dense(inputs[0].values(), [count, width]);
        let weight = Matrix::dense(inputs[1].values(), stored).transposed_if(is_transposed);
        let (bias, losses) = (
            inputs.get(2).map_or(Onto::Zero, |bias| Onto::Row(bias.values())),
            Losses::new(targets, form, classes),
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
