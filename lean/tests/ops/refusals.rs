//! Tensors that do not fit are refused at each kernel's entry, by name.

use crate::common::{assert_refused, cpu};
use burn::module::{Param, RunningState};
use burn::nn::{BatchNorm, BatchNormConfig, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use burn_lean::{Conv, Fused, Optimizer};

fn ones<const D: usize>(dims: [usize; D]) -> Tensor<D> {
    Tensor::ones(dims, (&cpu(), burn::tensor::DType::F32))
}

#[test]
fn each_vector_of_a_batch_norm_is_checked() {
    let norm = || BatchNormConfig::new(3).init(&cpu());
    for len in [2, 16] {
        let (param, state) =
            (|| Param::from_tensor(ones([len])), || RunningState::new(ones([len])));
        for (name, norm) in [
            ("gamma", BatchNorm { gamma: param(), ..norm() }),
            ("beta", BatchNorm { beta: param(), ..norm() }),
            ("running mean", BatchNorm { running_mean: state(), ..norm() }),
            ("running variance", BatchNorm { running_var: state(), ..norm() }),
        ] {
            let cause = format!("{name} has {len} values");
            assert_refused(&cause, || Fused::new().norm(&norm).forward(ones([2, 3, 4, 4])));
        }
    }
    assert_refused("larger than", || Fused::new().max_pool([5]).forward(ones([2, 3, 4])));
    assert_refused("half the kernel", || Fused::new().max_pool_with([2], [1], [1 << 63]));
}

#[test]
fn a_convolution_checks_its_bias_its_options_and_its_types() {
    let (x, weight, plain) =
        (|| ones([1, 2, 8]), || ones([2, 2, 3]), || ConvOptions::new([1], [0], [1], 1));
    let (conv, transposed) =
        (Conv::new(), |padding| ConvTransposeOptions::new([1], [padding], [0], [1], 1));
    assert_refused("bias has 1", || conv.apply(x(), weight(), Some(ones([1])), plain()));
    assert_refused("bias has 1", || {
        conv.apply_transposed(x(), weight(), Some(ones([1])), transposed(0))
    });
    assert_refused("does not fit", || {
        conv.apply_transposed(x(), weight(), None, transposed(1 << 63))
    });
    assert_refused("does not fit", || conv.apply(ones([1, 3, 8]), weight(), None, plain()));
    assert_refused("share a type", || {
        conv.apply(x(), weight().cast(FloatDType::F16), None, plain())
    });
    for options in [
        ConvOptions { dilation: [0], ..plain() },
        ConvOptions { padding: [(usize::MAX, 4)], ..plain() },
    ] {
        assert_refused("strides and dilations", || conv.apply(x(), weight(), None, options));
    }
}

#[test]
fn a_gradient_must_have_the_shape_of_its_weight() {
    for dims in [[2, 2], [4, 4]] {
        let (linear, mut gradients) =
            (LinearConfig::new(3, 3).init(&cpu()), GradientsParams::new());
        gradients.register(linear.weight.id, ones(dims));
        assert_refused("shape of its weight", || Optimizer::adam().step(0.1, linear, gradients));
    }
}

#[test]
fn a_loss_checks_its_targets() {
    let labels = |values| Tensor::<1, Int>::from_ints(values, &cpu());
    assert_refused("does not fit", || burn_lean::mse(ones([2, 3]), ones([3, 2])));
    assert_refused("2 labels for 3", || burn_lean::binary_cross_entropy(ones([3]), labels([0, 1])));
    for wrong in [-1, 2] {
        assert_refused("neither 0 nor 1", || {
            burn_lean::binary_cross_entropy(ones([2]), labels([0, wrong]))
        });
    }
}
