//! A step in two halves: a gradient goes into the moments as soon as it is whole, and the weight
//! follows from the moments alone. So the gradients of a deep net never all exist at once.

use super::rule::{Rule, Update};
use crate::cpu::flat::{Flat, PIECE};
use crate::cpu::vector::vectorized;
use crate::device::{self, Access, Needs};
use crate::raw::{Raw, any_rank};
use burn::tensor::Tensor;

vectorized! {
    /// `factors` are those of the moment, of the gradient, and of its square.
    fn blend<'a, S>(_simd, moment: &'a mut [f32], gradient: &'a [f32], factors: [f32; 3]) {
        for (moment, gradient) in moment.iter_mut().zip(gradient) {
            *moment = factors[0] * *moment + (factors[1] + factors[2] * gradient) * gradient;
        }
    }
}

vectorized! {
    fn follow<'a, S>(_simd, update: Update, weight: &'a mut [f32], moments: [&'a [f32]; 2]) {
        let all = weight.iter_mut().zip(moments[0]).zip(moments[1]);
        match update {
            Update::Sgd { rate, .. } => {
                for ((weight, velocity), _) in all {
                    *weight -= rate as f32 * velocity;
                }
            }
            Update::Adam { rate, epsilon, shrink, .. } => {
                for ((weight, first), second) in all {
                    *weight = shrink as f32 * *weight - rate as f32 * (first / (second.sqrt() + epsilon as f32));
                }
            }
        }
    }
}

/// Rewrites the first of some flat tensors from the others.
fn rewritten(
    tensors: Vec<Tensor<1>>,
    change: impl Fn(&mut [f32], [&[f32]; 2]) + Sync,
) -> Tensor<1> {
    let (dims, count) = (tensors[0].dims(), tensors.len());
    let kernel = |inputs: Vec<Raw>| {
        let mut all = Vec::from_iter(inputs.into_iter().map(Flat::row_major));
        let own = all.remove(0);
        vec![own.rewrite(PIECE, |start, own| {
            change(own, [0, all.len() - 1].map(|at| &all[at].values()[start..]))
        })]
    };
    let needs = || Needs::rewriting(0, &dims, &vec![Access::RowMajor; count]);
    any_rank(
        device::launch_many(
            tensors.into_iter().map(Tensor::into_dispatch).collect(),
            needs,
            kernel,
        )
        .remove(0),
    )
}

pub(super) fn absorb(rule: Rule, moments: Vec<Tensor<1>>, gradient: Tensor<1>) -> Vec<Tensor<1>> {
    let factors = match rule {
        Rule::Sgd { momentum } => vec![[momentum, 1.0, 0.0]],
        Rule::Adam { betas: [b1, b2], .. } => vec![[b1, 1.0 - b1, 0.0], [b2, 0.0, 1.0 - b2]],
    };
    let handles = std::iter::repeat_n(gradient, factors.len());
    let blended = |((moment, factors @ [own, plain, squared]), gradient): (
        (Tensor<1>, [f64; 3]),
        Tensor<1>,
    )| {
        if device::takes_f32(&moment) {
            return rewritten(vec![moment, gradient], |moment, [gradient, _]| {
                blend(moment, gradient, factors.map(|factor| factor as f32))
            });
        }
        moment * own + if squared == 0.0 { gradient * plain } else { gradient.square() * squared }
    };
    moments.into_iter().zip(factors).zip(handles).map(blended).collect()
}

pub(super) fn finish(update: Update, weight: Tensor<1>, moments: &[Tensor<1>]) -> Tensor<1> {
    match update {
        _ if device::takes_f32(&weight) => rewritten(
            [weight].into_iter().chain(moments.iter().cloned()).collect(),
            |weight, moments| follow(update, weight, moments),
        ),
        Update::Sgd { rate, .. } => weight - moments[0].clone() * rate,
        Update::Adam { rate, epsilon, shrink, .. } => {
            weight * shrink
                - ((moments[1].clone().sqrt() + epsilon).recip() * rate) * moments[0].clone()
        }
    }
}
