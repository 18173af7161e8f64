use super::{ACTIVATIONS, Case, for_each_gpu_case};
use crate::common::{param, values};
use burn::module::RunningState;
use burn::nn::{BatchNormConfig, GroupNormConfig};
use burn::prelude::*;
use burn::tensor::{DType, ops::ConvOptions};
use burn_lean::{Activation, Conv, Fused, Norm};

fn fused<const D: usize, const N: usize>(case: &mut Case) {
    let (has_norm, is_frozen) = (case.rng.u8(..4) > 0, case.rng.u8(..4) == 0);
    let pool = (N > 0 && (!has_norm || case.rng.bool())).then(|| {
        let kernel = [(); N].map(|()| case.rng.usize(1..4));
        match case.rng.bool() {
            true => [kernel, kernel, [0; N]],
            false => [
                kernel,
                kernel.map(|_| case.rng.usize(1..4)),
                kernel.map(|len| case.rng.usize(0..=len / 2)),
            ],
        }
    });
    let mut dims: [usize; D] = std::array::from_fn(|axis| {
        if axis < 2 {
            1
        } else {
            pool.map_or(0, |pool| pool[0][axis - 2] - 1) + case.size(60 / N.max(1).pow(2))
        }
    });
    (dims[0], dims[1]) = (
        if N == 0 { 5 + case.size(900) } else { 4 + case.size(3) },
        case.size(if N < 2 { 150 } else { 20 }),
    );
    // Between two passes the values are rounded, and in half precision that can carry one across a kink.
    let choices = if case.dtype == DType::F32 {
        &ACTIVATIONS[..]
    } else if pool.is_some() {
        &[Activation::Relu]
    } else {
        &ACTIVATIONS[2..7]
    };
    let activation = case.rng.bool().then(|| choices[case.rng.usize(..choices.len())]);
    let has_residual = has_norm && pool.is_none() && case.rng.bool();
    println!("  frozen {is_frozen}, pool {pool:?}, {activation:?}");
    let vectors = vec![dims[1]; if has_norm { 2 } else { 0 }];
    case.check(&vec![dims; 1 + usize::from(has_residual)], &vectors, |mut x, weights| {
        let mut norm = BatchNormConfig::new(dims[1]).init(&x[0].device());
        let mut fused = Fused::new();
        if let [gamma, beta] = &weights[..] {
            norm = if is_frozen { norm.freeze() } else { norm };
            (norm.gamma, norm.beta) = (param(gamma), param(beta));
            [norm.running_mean, norm.running_var] =
                [0.25, 2.0].map(|value| RunningState::new(gamma.clone().detach().full_like(value)));
            fused = fused.norm(&norm);
        }
        fused = pool.into_iter().fold(fused, |fused, [kernel, stride, padding]| {
            fused.max_pool_with(kernel, stride, padding)
        });
        fused = activation.into_iter().fold(fused, Fused::activation);
        match x.split_off(1).pop() {
            Some(residual) => fused.forward_adding(x.remove(0), residual),
            None => fused.forward(x.remove(0)),
        }
    });
}

#[test]
fn batch_norm_pool_residual_and_activation() {
    for_each_gpu_case(48, |case| {
        [fused::<2, 0>, fused::<3, 1>, fused::<4, 2>, fused::<4, 2>, fused::<5, 3>]
            [case.rng.usize(..5)](case)
    });
}

#[test]
fn a_large_mean_does_not_spoil_the_variance() {
    for_each_gpu_case(1, |case| {
        let [found, expected] = case.pair([4, 8, 5000], 1000.0).map(|x| {
            let norm = BatchNormConfig::new(8).with_momentum(1.0).init(&x.device());
            let typed = |own: Tensor<1>| own.cast(x.dtype()).detach();
            let norm = burn::nn::BatchNorm {
                gamma: param(&typed(norm.gamma.val())),
                beta: param(&typed(norm.beta.val())),
                running_mean: RunningState::new(typed(norm.running_mean.value())),
                running_var: RunningState::new(typed(norm.running_var.value())),
                ..norm
            };
            Fused::new().norm(&norm).forward(x);
            [norm.running_mean, norm.running_var].map(|state| values(state.value_sync()))
        });
        for (found, expected) in found.concat().into_iter().zip(expected.concat()) {
            assert!((found / expected - 1.0).abs() < 1e-3, "{found} is not {expected}");
        }
    });
}

#[test]
fn group_norms() {
    for_each_gpu_case(12, |case| {
        let groups = case.size(4);
        let dims @ [_, channels, ..] =
            [case.size(3), groups * case.size(9), 3 + case.size(12), case.size(6)];
        let count = if case.rng.u8(..4) == 0 { 0 } else { 2 };
        case.check(&[dims], &vec![channels; count], |mut x, weights| {
            let mut norm =
                GroupNormConfig::new(groups, channels).with_affine(count > 0).init(&x[0].device());
            (norm.gamma, norm.beta) = (weights.first().map(param), weights.last().map(param));
            Norm::group(&norm).forward(x.remove(0))
        });
    });
}

fn conv<const D: usize, const N: usize>(case: &mut Case) {
    let (groups, from, to) = match case.rng.u8(..4) {
        0 => (1 + case.size(40), 1, 1),
        1 => (case.rng.usize(2..4), case.size(5), case.size(5)),
        _ => (1, case.size(40), case.size(80)),
    };
    let [kernel, stride, dilation] = [5, 3, 3].map(|end| {
        [(); N].map(|()| if case.rng.bool() { case.rng.usize(1..end) } else { end / 2 })
    });
    let padding = [(); N]
        .map(|()| case.rng.usize(..3))
        .map(|before| (before, if case.rng.bool() { before } else { case.rng.usize(..3) }));
    let options = ConvOptions::new_with_padding(stride, padding, dilation, groups);
    let most = [900, 30, 6][N - 1];
    let mut input: [usize; D] = std::array::from_fn(|axis| {
        if axis < 2 {
            case.size(3)
        } else {
            (kernel[axis - 2] - 1) * dilation[axis - 2] + case.size(most)
        }
    });
    let mut weight: [usize; D] =
        std::array::from_fn(|axis| if axis < 2 { from } else { kernel[axis - 2] });
    (input[1], weight[0]) = (groups * from, groups * to);
    let bias = Vec::from_iter(case.rng.bool().then_some(weight[0]));
    println!("  {options:?}");
    case.check(&[input, weight], &bias, |mut x, mut bias| {
        Conv::new().apply(x.remove(0), x.remove(0), bias.pop(), options.clone())
    });
}

#[test]
fn convolutions() {
    for_each_gpu_case(40, |case| {
        [conv::<3, 1>, conv::<4, 2>, conv::<4, 2>, conv::<5, 3>][case.rng.usize(..4)](case)
    });
}

/// Burn's own kernel gives zeros here.
#[test]
fn a_3d_filter_that_is_shorter_than_its_stride_has_an_input_gradient() {
    for_each_gpu_case(1, |case| {
        let options = ConvOptions::new([2, 1, 3], [0; 3], [1; 3], 1);
        case.check(&[[2, 4, 7, 3, 8], [6, 4, 1, 2, 2]], &[], |mut x, _| {
            Conv::new().apply(x.remove(0), x.remove(0), None, options.clone())
        });
    });
}
