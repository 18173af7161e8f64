//! Linear layers, losses, norms, activations, embeddings and dropout.

use crate::common::*;
use burn::module::Param;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::{activation, module};
use burn_lean::{Activation, Norm, Projection};

/// Mostly small, and sometimes beyond a block.
fn size(rng: &mut fastrand::Rng, large: usize) -> usize {
    if rng.u8(..4) == 0 { rng.usize(large / 2..large) } else { rng.usize(1..40) }
}

fn layer(weight: &Tensor<2>, bias: Option<&Tensor<1>>) -> Linear {
    Linear { weight: param(weight), bias: bias.map(param) }
}

#[test]
fn a_linear_layer_is_burns() {
    for_each_case(120, |rng, device| {
        let [rows, inputs, outputs] = [size(rng, 2000), size(rng, 500), size(rng, 900)];
        let weight = (normal([inputs, outputs], device) * (inputs as f64).powf(-0.5))
            .detach()
            .require_grad();
        let (bias, has_bias) = (leaf([outputs], device), rng.bool());
        let (layer, x) =
            (layer(&weight, has_bias.then_some(&bias)), leaf([rows, 2, inputs], device));
        let leaves = [flat(&x), flat(&weight), flat(&bias)];
        let input = || if rows % 2 == 0 { x.clone() } else { x.clone().swap_dims(0, 1) };
        assert_same(
            &leaves[..2 + usize::from(has_bias)],
            || burn_lean::linear(&layer, input()),
            || layer.forward(input()),
        );
    });
}

#[test]
fn a_linear_layer_with_a_narrow_side_is_burns() {
    for_each_cpu_kernel_case(160, |rng, device| {
        // Beyond a block of rows, and summed in parts.
        let [rows, wide] = match rng.u8(..4) {
            0 => [rng.usize(1500..9000), rng.usize(1..12)],
            1 => [rng.usize(1..12), rng.usize(1500..9000)],
            2 => [rng.usize(1..40), rng.usize(1..6)],
            _ => [size(rng, 400), size(rng, 400)],
        };
        let narrow = rng.usize(1..5);
        let [inputs, outputs] = if rng.u8(..3) == 0 { [narrow, wide] } else { [wide, narrow] };
        let (x, weight) = (leaf([rows, inputs], device), leaf([inputs, outputs], device));
        let (bias, has_bias) = (leaf([outputs], device), rng.bool());
        let layer = layer(&weight, has_bias.then_some(&bias));
        let input = || x.clone() * (inputs as f64).powf(-0.5);
        assert_same(
            &[flat(&x), flat(&weight), flat(&bias)][..2 + usize::from(has_bias)],
            || Projection::new(&layer).forward_activated(input(), Activation::Tanh),
            || layer.forward(input()).tanh(),
        );
    });
}

#[test]
fn an_activation_folds_into_a_linear_layer() {
    for_each_case(48, |rng, device| {
        // The last is summed in parts.
        let [rows, inputs, outputs] = match rng.u8(..8) {
            0 => [5, 4000, 20],
            _ => [size(rng, 300), size(rng, 500), size(rng, 900)],
        };
        let (x, weight) = (leaf([2, rows, inputs], device), leaf([inputs, outputs], device));
        let bias = leaf([outputs], device);
        let (layer, (own, stock)) = (layer(&weight, Some(&bias)), ACTIVATIONS[rng.usize(..8)]);
        let input = || x.clone() * (inputs as f64).powf(-0.5);
        // The same product on both sides, so that rounding moves no value across a kink.
        let expected = || stock(burn_lean::linear(&layer, input()));
        let folded = |layer: &Linear, x| Projection::new(layer).forward_activated(x, own);
        assert_same(&[flat(&x), flat(&weight), flat(&bias)], || folded(&layer, input()), expected);
        let untracked = folded(&layer.clone().no_grad(), input().detach());
        assert_close(&values(untracked), &values(expected()), "without a graph");
    });
}

#[test]
fn the_threads_share_a_large_samples_group_norm() {
    for_each_cpu_kernel_case(4, |rng, device| {
        let (groups, per_group) = (rng.usize(1..4), rng.usize(1..9));
        let channels = groups * per_group;
        let dims = [rng.usize(1..4), channels, (1 << 19) / channels + rng.usize(1..999)];
        let [scale, shift] = [(); 2].map(|()| leaf([channels], device));
        let (x, mut norm) =
            (leaf(dims, device), GroupNormConfig::new(groups, channels).init(device));
        (norm.gamma, norm.beta) = (Some(param(&scale)), Some(param(&shift)));
        let means = normal([dims[0], channels, 1], device) * 3.0;
        let input = || x.clone() + means.clone();
        assert_same(
            &[flat(&x), flat(&scale), flat(&shift)],
            || Norm::group(&norm).forward(input()),
            || norm.forward(input()),
        );
    });
}

#[test]
fn the_threads_share_a_long_rows_norm() {
    for_each_cpu_kernel_case(4, |rng, device| {
        let len = (1 << 16) + rng.usize(..5000);
        let x = leaf([rng.usize(1..5), len], device);
        let [scale, shift] = [(); 2].map(|()| leaf([len], device));
        let leaves = [flat(&x), flat(&scale), flat(&shift)];
        // Each block of a row has its own mean, and the gradient's mean and slope are not near 0.
        let ramp = Tensor::<1, Int>::arange(0..len as i64, device).float() * 1e-4;
        let input = || x.clone() + ramp.clone().unsqueeze();
        let loss = |y: Tensor<2>| (y + 1.0).square().mean_dim(1) * len as f32;
        let mut norm = LayerNormConfig::new(len).with_epsilon(0.01).init(device);
        let own = Norm::plain_layer(0.01);
        assert_same(&leaves[..1], || own.forward(input()), || norm.forward(input()));
        (norm.gamma, norm.beta) = (param(&scale), Some(param(&shift)));
        let own = || Norm::layer(&norm, 0.01).forward(input());
        assert_same(&leaves, own, || norm.forward(input()));
        assert_same(&leaves, || loss(own()), || loss(norm.forward(input())));
        let norm = RmsNorm { gamma: param(&scale), epsilon: 0.01 };
        let own = || Norm::rms(&norm).forward(input());
        assert_same(&leaves[..2], || loss(own()), || loss(norm.forward(input())));
    });
}

#[test]
fn a_group_norm_takes_six_axes() {
    for_each_cpu_kernel_case(4, |rng, device| {
        let x = leaf([2, 6, rng.usize(1..9), 5, rng.usize(1..9), 7], device);
        let norm = GroupNormConfig::new(3, 6).init(device);
        assert_same(
            &[flat(&x)],
            || Norm::group(&norm).forward(x.clone()),
            || norm.forward(x.clone()),
        );
    });
}

#[test]
fn a_head_with_its_loss_is_burns_two() {
    for_each_case(40, |rng, device| {
        // The last is cut into several rounds.
        let [rows, width, classes] = if rng.u8(..8) == 0 {
            [300, rng.usize(3..6), 30_000]
        } else {
            [size(rng, 200), size(rng, 100), size(rng, 900)]
        };
        let (x, labels) = (leaf([rows, width], device), labels([rows], classes, device));
        let stock = |logits| {
            CrossEntropyLossConfig::new().init(device).forward(logits, labels.clone()) * 3.0
        };
        let (weight, bias) = (leaf([width, classes], device), leaf([classes], device));
        let (layer, leaves) = (layer(&weight, Some(&bias)), [flat(&x), flat(&weight), flat(&bias)]);
        let expected = || stock(layer.forward(x.clone()));
        assert_same(
            &leaves,
            || Projection::new(&layer).cross_entropy(x.clone(), labels.clone()) * 3.0,
            expected,
        );
        assert_same(
            &leaves,
            || burn_lean::cross_entropy(layer.forward(x.clone()), labels.clone()) * 3.0,
            expected,
        );

        let table = leaf([classes, width], device);
        let (tied, leaves) =
            (Projection::tied(&Embedding { weight: param(&table) }), [flat(&x), flat(&table)]);
        let logits = || x.clone().matmul(table.clone().transpose());
        assert_same(
            &leaves,
            || tied.clone().cross_entropy(x.clone(), labels.clone()) * 3.0,
            || stock(logits()),
        );
        assert_same(&leaves, || tied.clone().forward(x.clone()), logits);
    });
}

#[test]
fn each_norm_is_burns() {
    for_each_case(60, |rng, device| {
        let [batch, groups, per_group, len] =
            [rng.usize(1..4), rng.usize(1..5), rng.usize(1..20), size(rng, 5000) + 3];
        let x = (normal([batch, groups * per_group, len], device) + 2.0).detach().require_grad();
        let [scale, shift] = [(); 2].map(|()| leaf([len], device));
        let leaves = [flat(&x), flat(&scale), flat(&shift)];
        let mut norm = LayerNormConfig::new(len).with_epsilon(0.01).init(device);
        (norm.gamma, norm.beta) = (param(&scale), Some(param(&shift)));
        assert_same(
            &leaves,
            || Norm::layer(&norm, 0.01).forward(x.clone()),
            || norm.forward(x.clone()),
        );
        let norm = RmsNorm { gamma: param(&scale), epsilon: 0.01 };
        assert_same(
            &leaves[..2],
            || Norm::rms(&norm).forward(x.clone()),
            || norm.forward(x.clone()),
        );

        let [scale, shift] = [(); 2].map(|()| leaf([groups * per_group], device));
        let mut norm = GroupNormConfig::new(groups, groups * per_group).init(device);
        (norm.gamma, norm.beta) = (Some(param(&scale)), Some(param(&shift)));
        assert_same(
            &[flat(&x), flat(&scale), flat(&shift)],
            || Norm::group(&norm).forward(x.clone()),
            || norm.forward(x.clone()),
        );
    });
}

type Function = fn(Tensor<3>) -> Tensor<3>;

const ACTIVATIONS: [(Activation, Function); 8] = [
    (Activation::Relu, activation::relu),
    (Activation::Relu6, activation::relu6),
    // On a GPU, Burn's own has an approximate gradient.
    (Activation::Gelu, |x| x.clone() * ((x / 2f64.sqrt()).erf() + 1.0) / 2.0),
    (Activation::GeluTanh, activation::gelu_approximate),
    (Activation::Silu, activation::silu),
    (Activation::Sigmoid, activation::sigmoid),
    (Activation::Tanh, activation::tanh),
    (Activation::HardSwish, activation::hard_swish),
];

#[test]
fn each_activation_is_burns_in_any_layout() {
    for_each_case(12, |rng, device| {
        let x = leaf([rng.usize(1..5), size(rng, 100), size(rng, 300)], device);
        let axes = [[0, 1, 2], [0, 2, 1], [2, 0, 1]][rng.usize(..3)];
        for (own, stock) in ACTIVATIONS {
            let input = || x.clone().permute(axes) * 3.0;
            assert_same(&[flat(&x)], || own.forward(input()), || stock(input()));
        }
    });
}

#[test]
fn an_activation_keeps_its_digits_near_zero_and_far_from_it_and_passes_a_nan_on() {
    let given = [1e-6, -1e-4, 0.01, -0.29, 0.31, 20.0, -200.0, 1e4];
    let x = Tensor::<3>::from_data([[given]], (&cpu(), burn::tensor::DType::F32));
    for (own, stock) in ACTIVATIONS {
        assert!(
            own.forward(x.clone()).all_close(stock(x.clone()), Some(3e-6), Some(1e-12)),
            "{own:?}"
        );
        assert!(values(own.forward(x.full_like(f32::NAN)))[0].is_nan(), "{own:?}");
    }
}

#[test]
fn a_batch_norm_fuses_with_a_residual_and_any_activation() {
    for_each_case(48, |rng, device| {
        let dims @ [_, channels, _] = [rng.usize(2..5), size(rng, 700), rng.usize(3..40)];
        let ([x, residual], [gamma, beta]) =
            ([(); 2].map(|()| leaf(dims, device)), [(); 2].map(|()| leaf([channels], device)));
        let norm = BatchNorm {
            gamma: param(&gamma),
            beta: param(&beta),
            ..BatchNormConfig::new(channels).init(device)
        };
        let (own, stock) = ACTIVATIONS[rng.usize(..ACTIVATIONS.len())];
        let (fused, leaves) = (
            burn_lean::Fused::new().norm(&norm).activation(own),
            [flat(&x), flat(&gamma), flat(&beta), flat(&residual)],
        );
        assert_same(&leaves[..3], || fused.forward(x.clone()), || stock(norm.forward(x.clone())));
        assert_same(
            &leaves,
            || fused.forward_adding(x.clone(), residual.clone()),
            || stock(norm.forward(x.clone()) + residual.clone()),
        );
    });
}

#[test]
fn an_embedding_has_burns_gradient_whole_or_in_blocks() {
    for_each_case(20, |rng, device| {
        let [count, width] = [size(rng, 20_000), rng.usize(1..70)];
        let (weight, tokens) =
            (leaf([count, width], device), labels([2, size(rng, 4000)], count, device));
        let table = Embedding { weight: param(&weight) };
        assert_same(
            &[flat(&weight)],
            || burn_lean::embedding(&table, tokens.clone()),
            || module::embedding(weight.clone(), tokens.clone()),
        );

        let expected =
            weight.grad(&weighted_sum(table.forward(tokens.clone())).backward()).unwrap();
        let gradients =
            burn_lean::backward(weighted_sum(burn_lean::embedding(&table, tokens)), &table);
        let stepped = burn_lean::Optimizer::sgd(0.0).step(1.0, table, gradients);
        assert_close(
            &values(stepped.weight.val()),
            &values(weight.inner() - expected),
            "the table",
        );
    });
}

#[test]
fn dropout_drops_its_share_anew_each_time_and_the_same_values_both_ways() {
    for_each_case(6, |rng, device| {
        let (layer, x) = (
            DropoutConfig::new(0.3).init(),
            Tensor::<4>::ones([4, 5, 40, 50], device).require_grad(),
        );
        let input = if rng.bool() { x.clone() } else { x.clone().swap_dims(1, 3) };
        let [y, other] = [(); 2].map(|()| burn_lean::dropout(&layer, input.clone()));
        let share = |y: Tensor<4>| {
            values(y).iter().filter(|value| **value == 0.0).count() as f64 / 40_000.0
        };
        assert!(
            (share(y.clone()) - 0.3).abs() < 0.012
                && (share(y.clone() + other) - 0.09).abs() < 0.008
        );
        let gradient = x.grad(&y.clone().sum().backward()).unwrap();
        let gradient = if y.dims() == x.dims() { gradient } else { gradient.swap_dims(1, 3) };
        assert_close(&values(gradient), &values(y), "the mask");
        assert_eq!(share(burn_lean::dropout(&layer, x.inner())), 0.0);
    });
}

#[derive(Module, Debug)]
struct Deep {
    words: Embedding,
    own: Linear,
    twice: Linear,
    penalised: Linear,
}

#[test]
fn gradients_that_go_into_the_moments_early_give_the_same_weights() {
    for_each_case(2, |rng, device| {
        let dense = || LinearConfig::new(130, 130).init(device);
        let start = Deep {
            words: EmbeddingConfig::new(300, 130).init(device),
            own: dense(),
            twice: dense(),
            penalised: dense(),
        };
        let (tokens, has_momentum) = (labels([2, 9], 300, device), rng.bool());
        let loss = |model: &Deep| {
            let layers = [&model.own, &model.twice, &model.twice, &model.penalised];
            let x = layers
                .into_iter()
                .fold(burn_lean::embedding(&model.words, tokens.clone()), |x, layer| {
                    burn_lean::linear(layer, x)
                });
            Projection::tied(&model.words).cross_entropy(x, tokens.clone().reshape([18]))
                + model.penalised.weight.val().square().mean()
        };
        let [early, late] = [true, false].map(|is_early| {
            let mut optimizer = if has_momentum {
                burn_lean::Optimizer::sgd(0.9)
            } else {
                burn_lean::Optimizer::adamw(0.1).with_epsilon(1e-3)
            };
            let mut model = start.clone();
            for step in 0..3 {
                let gradients = if is_early {
                    optimizer.backward(loss(&model), &model)
                } else {
                    burn_lean::backward(loss(&model), &model)
                };
                let is_taken = is_early && step > 0 && model.own.weight.val().dtype().size() == 4;
                assert_eq!(!format!("{gradients:?}").contains("absorbed: {}"), is_taken);
                model = optimizer.step(0.02, model, gradients);
            }
            let weights: [&Param<Tensor<2>>; 4] = [
                &model.words.weight,
                &model.own.weight,
                &model.twice.weight,
                &model.penalised.weight,
            ];
            weights.map(|weight| values(weight.val()))
        });
        early.iter().zip(&late).for_each(|(early, late)| assert_close(early, late, "a weight"));
    });
}

#[test]
#[should_panic(expected = "several gradients for the first time")]
fn a_weight_that_becomes_shared_is_not_stepped_wrongly() {
    let device = cpu().autodiff();
    let (mut layer, mut optimizer) =
        (LinearConfig::new(130, 130).init(&device), burn_lean::Optimizer::adam());
    for step in 0..2 {
        let mut loss = burn_lean::linear(&layer, Tensor::<2>::ones([2, 130], &device)).mean();
        if step == 1 {
            loss = loss + layer.weight.val().mean();
        }
        let gradients = optimizer.backward(loss, &layer);
        layer = optimizer.step(0.1, layer, gradients);
    }
}

#[test]
fn rotary_with_the_usual_rates_is_rotary() {
    for_each_case(12, |rng, device| {
        let (heads, half) = (rng.usize(1..4), rng.usize(1..9));
        let x = leaf([rng.usize(1..3), rng.usize(1..40), 2 * heads * half], device);
        let rates = Vec::from_iter((0..half).map(|pair| 50f64.powf(pair as f64 / -(half as f64))));
        assert_same(
            &[flat(&x)],
            || burn_lean::rotary(x.clone(), heads, 50.0),
            || burn_lean::rotary_with_rates(x.clone(), &rates),
        );
    });
}
