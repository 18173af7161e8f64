//! A step in two parts: a gradient goes into the moments as soon as it is complete, and the weight follows
//! from the moments alone. So the gradients of a deep net never all exist at once.

use super::rules::{Rule, Step};
use super::{cpu, gpu};
use crate::device::{CpuKernel, Implementation, Kernels, select};
use crate::raw::flat;
use burn::tensor::{DType, Tensor};

const KERNELS: Kernels =
    Kernels { op: "an optimizer's step in two parts", cpu: &[DType::F32], gpu: &[DType::F32] };

pub(super) fn absorb(rule: Rule, moments: Vec<Tensor<1>>, gradient: Tensor<1>) -> Vec<Tensor<1>> {
    // How a gradient goes into the moments does not depend on the step.
    let any_step = Step { number: 1, learning_rate: 0.0 };
    if let Some(factors) =
        gpu::factors(&KERNELS, rule, any_step, &gradient.device(), gradient.dtype())
    {
        return gpu::update(
            factors,
            0,
            vec![gpu::Part { weight: None, moments, gradient: Some(gradient) }],
        );
    }
    let (gradient, factors) = (flat(gradient), rule.split_formula().moment_factors());
    let gradients = std::iter::repeat_n(gradient, factors.len());
    let all = moments.into_iter().zip(factors).zip(gradients);
    all.map(|((moment, factors), gradient)| absorb_into(moment, factors, gradient)).collect()
}

fn absorb_into(moment: Tensor<1>, factors: [f64; 3], gradient: Tensor<1>) -> Tensor<1> {
    let [old, plain, squared] = factors;
    match select(&KERNELS, &moment) {
        Implementation::Cpu => Tensor::from_dispatch(
            cpu::Absorb(factors).launch_one([moment, gradient].map(Tensor::into_dispatch)),
        ),
        _ => {
            moment * old
                + if squared == 0.0 { gradient * plain } else { gradient.square() * squared }
        }
    }
}

pub(super) fn finish(
    rule: Rule,
    step: Step,
    weight: Tensor<1>,
    moments: &[Tensor<1>],
) -> Tensor<1> {
    if let Some(factors) = gpu::factors(&KERNELS, rule, step, &weight.device(), weight.dtype()) {
        let part = gpu::Part { weight: Some(weight), moments: moments.to_vec(), gradient: None };
        return gpu::update(factors, 0, vec![part]).remove(0);
    }
    match select(&KERNELS, &weight) {
        Implementation::Cpu => {
            let inputs =
                [weight].into_iter().chain(moments.iter().cloned()).map(Tensor::into_dispatch);
            Tensor::from_dispatch(cpu::Finish { rule, step }.launch_one(inputs))
        }
        _ => rule.split_formula().finish_portable(step, weight, moments),
    }
}
