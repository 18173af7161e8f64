//! The in-place optimizers, and stepping block by block, against Burn's optimizers.

use crate::common::*;
use burn::module::Module;
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::optim::{AdamConfig, AdamWConfig, GradientsParams, SgdConfig, momentum::MomentumConfig};
use burn::prelude::*;
use burn_lean::{Conv, Optimizer};

#[test]
fn three_steps_match_burns() {
    for_each_case(160, |rng, device| {
        let (mut stock, mut lean) = match rng.usize(..4) {
            0 => (SgdConfig::new().init(), Optimizer::sgd(0.0)),
            1 => (
                SgdConfig::new()
                    .with_momentum(Some(MomentumConfig::new().with_dampening(0.0)))
                    .init(),
                Optimizer::sgd(0.9),
            ),
            2 => (AdamConfig::new().with_epsilon(0.1).init(), Optimizer::adam().with_epsilon(0.1)),
            _ => (
                AdamWConfig::new()
                    .with_weight_decay(0.3)
                    .with_beta_1(0.8)
                    .with_beta_2(0.9)
                    .with_epsilon(0.1)
                    .init(),
                Optimizer::adamw(0.3).with_betas(0.8, 0.9).with_epsilon(0.1),
            ),
        };
        // Both shapes make the weight larger than its gradient's factors.
        let (inputs, outputs, taps) = if rng.bool() {
            (rng.usize(1..4), rng.usize(1..3), rng.usize(128..3000))
        } else {
            (rng.usize(20..40), rng.usize(20..90), 3)
        };
        let conv = Conv::new().workspace(1 << rng.usize(13..18));
        let x = normal([2, inputs, taps + rng.usize(..3)], device);
        let (is_shared, is_penalised) = (rng.bool(), rng.bool());
        let loss = |layer: &Conv1d, forward: &dyn Fn(Tensor<3>) -> Tensor<3>| {
            let mut loss = weighted_sum(forward(x.clone()));
            if is_shared {
                loss = loss + forward(x.clone().cos()).sum();
            }
            if is_penalised { loss + layer.weight.val().square().sum() } else { loss }
        };

        let start = Conv1dConfig::new(inputs, outputs, taps).init(device);
        let (mut expected, mut found) = (start.valid().train(), start.valid().train());
        for _ in 0..3 {
            let whole = GradientsParams::from_grads(
                loss(&expected, &|x| expected.forward(x)).backward(),
                &expected,
            );
            let factored = burn_lean::backward(loss(&found, &|x| conv.forward(&found, x)), &found);
            let of_weight = |all: &GradientsParams| values(all.get::<3>(start.weight.id).unwrap());
            assert_close(&of_weight(&factored.to_params(&found)), &of_weight(&whole), "gradient");
            (expected, found) = (stock.step(0.1, expected, whole), lean.step(0.1, found, factored));
        }
        let flat = |layer: Conv1d| {
            [values(layer.weight.val()), values(layer.bias.unwrap().val())].concat()
        };
        assert_close(&flat(found), &flat(expected), "weights");
    });
}

#[test]
fn steps_in_halves_follow_those_in_f32() {
    use burn::tensor::FloatDType;
    for_each_cpu_kernel_case(6, |rng, device| {
        let (len, rule) = (rng.usize(1..200_000), rng.usize(..3));
        // Their squares are 0 in `f16`.
        let size = if rule == 2 { 1e-4 } else { 1.0 };
        let (start, gradients) =
            (normal([len], device), [(); 3].map(|()| normal([len], device) * size));
        for (half, share) in [(FloatDType::F16, 4e-3), (FloatDType::BF16, 3e-2)] {
            let [found, expected] = [half, FloatDType::F32].map(|dtype| {
                let rounded = |x: &Tensor<1>| x.clone().cast(half).cast(dtype).detach();
                let mut optimizer = match rule {
                    0 => Optimizer::sgd(0.0),
                    1 => Optimizer::sgd(0.9),
                    _ => Optimizer::adamw(0.1).with_betas(0.5, 0.6),
                };
                let first = param(&rounded(&start).require_grad());
                let before = values(first.val());
                let last = gradients.iter().fold(first.clone(), |weight, gradient| {
                    let found =
                        burn_lean::backward((weight.val() * rounded(gradient)).sum(), &weight);
                    optimizer.step(0.5, weight, found)
                });
                assert_eq!((last.val().dtype(), values(first.val())), (dtype.into(), before));
                values(last.val())
            });
            assert_within(share, &found, &expected, &format!("rule {rule} in {half:?}"));
        }
    });
}

#[test]
fn a_zero_or_tiny_gradient_is_no_nan_in_half_precision() {
    use burn::module::Param;
    use burn::tensor::FloatDType;
    let device = cpu().autodiff();
    for (dtype, size) in [(FloatDType::F16, 1.0), (FloatDType::F16, 1e-4), (FloatDType::BF16, 1.0)]
    {
        let mut weight =
            Param::from_tensor(Tensor::<2>::ones([2, 2], &device).cast(dtype).detach());
        let loss =
            Tensor::<2>::from_floats([[size, 0.0]], &device).cast(dtype).matmul(weight.val()).sum();
        let gradients = burn_lean::backward(loss, &weight);
        weight = burn_lean::Optimizer::adamw(0.01).step(1e-2, weight, gradients);
        let found = values(weight.val().cast(FloatDType::F32));
        assert!(
            found.iter().zip([0.99, 0.99, 1.0, 1.0]).all(|(a, b)| (a - b).abs() < 2e-3),
            "{found:?}"
        );
    }
}

#[test]
#[cfg_attr(
    feature = "cuda",
    ignore = "Burn loads a state onto its default device, which needs a card"
)]
fn a_saved_state_resumes_exactly_in_either_form() {
    for_each_case(1, |_, device| {
        let (start, x) = (burn::nn::LinearConfig::new(4, 3).init(device), normal([5, 4], device));
        let gradients = |model: &burn::nn::Linear| {
            GradientsParams::from_grads(model.forward(x.clone()).square().sum().backward(), model)
        };
        let ours = |optimizer: &mut Optimizer, model| {
            let found = gradients(&model);
            optimizer.step(0.1, model, found)
        };
        // Its weights are drawn at first use, which every copy must share.
        drop(gradients(&start));
        let mut unbroken = Optimizer::adamw(0.1);
        let expected = (0..3).fold(start.clone(), |model, _| ours(&mut unbroken, model));

        let (folder, mut first) = (tempfile::tempdir().unwrap(), Optimizer::adamw(0.1));
        let (path, model) = (folder.path().join("state.bpk"), ours(&mut first, start));
        first.save(&path).unwrap();
        let mut burns = burn::optim::ModuleOptimizer::from(first.per_tensor()).load(&path).unwrap();
        let model = burns.step(0.1, model.clone(), gradients(&model));
        burns.save(&path).unwrap();
        let model = ours(&mut Optimizer::adamw(0.1).load(&path).unwrap(), model);
        assert_eq!(values(model.weight.val()), values(expected.weight.val()));
        assert!(Optimizer::sgd(0.9).load(&path).is_err());
    });
}
