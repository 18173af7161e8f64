//! An optimizer's CPU kernels, each of which makes one pass over a weight and its state.

use super::rules::{Rule, Step};
use crate::cpu::flat::{Flat, PIECE};
use crate::cpu::tasks;
use crate::cpu::values::widening;
use crate::cpu::vector::vectorized;
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use crate::shape::pieces;
use burn::backend::TensorMetadata;
use burn::tensor::DType;

/// Elements in one task, where nothing has to be widened.
const CHUNK: usize = 1 << 15;

/// Takes the weight, its moments and a block of the gradient, which starts at `offset`. It gives the weight
/// and the moments.
pub(super) struct Update {
    pub rule: Rule,
    pub step: Step,
    pub offset: usize,
}

impl CpuKernel for Update {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let (gradient, state) = inputs.split_last().expect("the gradient comes last");
        let in_place = |at| Output {
            overwrites: vec![at],
            ..Output::new(&state[0].shape(), Storage::RowMajor)
        };
        Needs {
            access: vec![Access::RowMajor; inputs.len()],
            scratch: inputs.len() as u64 * widening(gradient.dtype(), gradient.shape()[0], PIECE),
            outputs: (0..state.len()).map(in_place).collect(),
            ..Default::default()
        }
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let mut state = Vec::from_iter(inputs.into_iter().map(Flat::row_major));
        let gradient = state.pop().expect("the gradient comes last");
        let (dtype, formula) = (gradient.dtype(), self.rule.formula());
        assert!(
            state.iter().all(|own| own.dtype() == dtype),
            "tensors of one op must share a type"
        );
        let slots = Vec::from_iter(state.iter_mut().map(Flat::slots));
        let piece = if dtype == DType::F32 { CHUNK } else { PIECE };
        tasks::each(gradient.len(), pieces(gradient.len(), piece), |range| {
            let with = |at: usize, change: &mut dyn FnMut(&mut [f32])| match slots.get(at) {
                // SAFETY: each task has its own piece of tensors, which are initialised.
                Some(slots) => unsafe {
                    slots.change(self.offset + range.start, range.len(), change)
                },
                None => change(&mut []),
            };
            gradient.read(range.start, range.len(), |gradient| {
                with(0, &mut |weight| {
                    with(1, &mut |first| {
                        with(2, &mut |second| {
                            formula.on_cpu(self.step, dtype, gradient, [weight, first, second])
                        })
                    })
                })
            });
        });
        state.into_iter().map(Flat::into_raw).collect()
    }
}

fn rewriting_first(inputs: &[Raw]) -> Needs {
    Needs::rewriting(0, &inputs[0].shape(), &vec![Access::RowMajor; inputs.len()])
}

vectorized! {
    fn blend<'a, S>(_simd, moment: &'a mut [f32], gradient: &'a [f32], factors: [f32; 3]) {
        for (moment, gradient) in moment.iter_mut().zip(gradient) {
            *moment = factors[0] * *moment + (factors[1] + factors[2] * gradient) * gradient;
        }
    }
}

/// Takes a moment and the gradient in `f32`, and gives the new moment. It holds the factors of the old moment,
/// of the gradient, and of the gradient's square.
pub(super) struct Absorb(pub [f64; 3]);

impl CpuKernel for Absorb {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        rewriting_first(inputs)
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let ([moment, gradient], factors) =
            (exactly(inputs).map(Flat::row_major), self.0.map(|factor| factor as f32));
        vec![
            moment.rewrite(PIECE, |start, moment| {
                blend(moment, &gradient.values()[start..], factors)
            }),
        ]
    }
}

/// Takes the weight and the moments in `f32`, which have absorbed the gradient, and gives the new weight.
pub(super) struct Finish {
    pub rule: Rule,
    pub step: Step,
}

impl CpuKernel for Finish {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        rewriting_first(inputs)
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let mut moments = Vec::from_iter(inputs.into_iter().map(Flat::row_major));
        let (weight, formula) = (moments.remove(0), self.rule.split_formula());
        vec![weight.rewrite(PIECE, |start, weight| {
            let moments = [0, moments.len() - 1].map(|at| &moments[at].values()[start..]);
            formula.finish_on_cpu(self.step, weight, moments)
        })]
    }
}
