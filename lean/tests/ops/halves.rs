//! The CPU's ops in half precision against Burn's in `f32`, since flex's own sums in halves lose their digits.

use crate::common::*;
use burn::module::RunningState;
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use burn::tensor::{Distribution, FloatDType, activation, module};
use burn_lean::{Activation, Conv, Fused, Norm};

/// `op` is given the inputs, and whether it is to use the library.
#[track_caller]
fn assert_near(inputs: &[Tensor<1>], op: impl Fn(&[Tensor<1>], bool) -> Tensor<4>) {
    for (half, share) in [(FloatDType::F16, 4e-3), (FloatDType::BF16, 3e-2)] {
        let [found, expected] = [half, FloatDType::F32].map(|dtype| {
            let leaf = |x: &Tensor<1>| x.clone().cast(half).cast(dtype).detach().require_grad();
            let leaves = Vec::from_iter(inputs.iter().map(leaf));
            let y = op(&leaves, dtype == half);
            assert_eq!(y.dtype(), dtype.into());
            y.device().seed(1);
            let factors = (normal(y.dims(), &y.device()) + 0.1).cast(half).cast(FloatDType::F32);
            let gradients = (y.clone().cast(FloatDType::F32) * factors).sum().backward();
            Vec::from_iter(
                [values(y)].into_iter().chain(leaves.iter().map(|x| flat(x)(&gradients))),
            )
        });
        for (at, (found, expected)) in found.iter().zip(&expected).enumerate() {
            assert_within(share, found, expected, &format!("tensor {at} in {half:?}"));
        }
    }
}

#[test]
fn a_convolution_goes_through_f32_in_slices() {
    for_each_tuned_case(16, |rng, device| {
        let ([from, to], groups) = ([(); 2].map(|()| rng.usize(1..5)), rng.usize(1..3));
        let x = normal([rng.usize(1..4), groups * from, rng.usize(60..120), 90], device);
        let ([stride, dilation], padding) =
            ([(); 2].map(|()| [rng.usize(1..3), 1]), [rng.usize(..3), 1]);
        let filter = normal([groups * to, from, 3, 3], device);
        let inputs = [cast(x.clone()), cast(filter), normal([groups * to], device)];
        assert_near(&inputs, |given, is_lean| {
            let (x, filter, bias) =
                (cast(given[0].clone()), cast(given[1].clone()), given[2].clone());
            let options = ConvOptions::new(stride, padding, dilation, groups);
            if is_lean {
                Conv::new().apply(x, filter, Some(bias), options)
            } else {
                module::conv2d(x, filter, Some(bias), options)
            }
        });
        assert_near(
            &[cast(x), cast(normal([groups * from, to, 3, 3], device))],
            |given, is_lean| {
                let [x, filter] = [0, 1].map(|at| cast(given[at].clone()));
                let options = ConvTransposeOptions::new(stride, padding, [0, 0], dilation, groups);
                if is_lean {
                    Conv::new().apply_transposed(x, filter, None, options)
                } else {
                    module::conv_transpose2d(x, filter, None, options)
                }
            },
        );
    });
}

#[test]
fn norms_and_activations_go_through_f32() {
    for_each_tuned_case(8, |rng, device| {
        let channels = 2 * rng.usize(1..20);
        let x = normal([rng.usize(2..5), channels, rng.usize(4..200), channels], device);
        let inputs = [cast(x), normal([channels], device), normal([channels], device)];
        let input = |given: &[Tensor<1>]| cast::<1, 4>(given[0].clone());
        assert_near(&inputs[..1], |given, is_lean| {
            let x = input(given).swap_dims(1, 2);
            if is_lean { Activation::Gelu.forward(x) } else { activation::gelu(x) }
        });
        assert_near(&inputs[..1], |given, is_lean| match is_lean {
            true => Fused::new().max_pool([2, 2]).forward(input(given)),
            false => module::max_pool2d(
                input(given),
                burn::tensor::ops::MaxPoolOptions::new([2, 2]).with_stride([2, 2]),
            ),
        });
        assert_near(&inputs, |given, is_lean| {
            let mut norm = BatchNormConfig::new(channels).init(device);
            (norm.gamma, norm.beta) = (param(&given[1]), param(&given[2]));
            [norm.running_mean, norm.running_var] =
                [(); 2].map(|()| RunningState::new(given[1].ones_like().detach()));
            match is_lean {
                true => Fused::new().norm(&norm).activation(Activation::Silu).forward(input(given)),
                false => activation::silu(norm.forward(input(given))),
            }
        });
        assert_near(&inputs, |given, is_lean| {
            let mut norm = LayerNormConfig::new(channels).with_epsilon(0.1).init(device);
            (norm.gamma, norm.beta) = (param(&given[1]), Some(param(&given[2])));
            if is_lean {
                Norm::layer(&norm, 0.1).forward(input(given))
            } else {
                norm.forward(input(given))
            }
        });
        assert_near(&inputs, |given, is_lean| {
            let mut norm = GroupNormConfig::new(2, channels).init(device);
            (norm.gamma, norm.beta) = (Some(param(&given[1])), Some(param(&given[2])));
            if is_lean {
                Norm::group(&norm).forward(input(given))
            } else {
                norm.forward(input(given))
            }
        });
    });
}

#[test]
fn the_losses_go_through_f32_and_a_scaled_one_does_not_underflow() {
    for_each_tuned_case(4, |rng, device| {
        let dims @ [rows, classes] = [rng.usize(500..900), rng.usize(300..600)];
        let len = rows * classes;
        let inputs = [cast(normal([classes, rows], device))];
        let x = |given: &[Tensor<1>]| cast::<1, 2>(given[0].clone()).transpose();
        let scaled = |loss: Tensor<1>| (loss * 4096.0).reshape([1; 4]);
        let below = |count, end: usize| {
            Tensor::<1, Int>::random([count], Distribution::Uniform(0.0, end as f64), device)
        };
        let (target, flags, labels) = (normal(dims, device), below(len, 2), below(rows, classes));
        assert_near(&inputs, |given, is_lean| {
            let target = target.clone().cast(given[0].dtype());
            scaled(if is_lean {
                burn_lean::mse(x(given), target)
            } else {
                (x(given) - target).square().mean()
            })
        });
        assert_near(&inputs, |given, is_lean| {
            let (logits, stock) =
                (x(given).reshape([len]), loss::BinaryCrossEntropyLossConfig::new());
            scaled(match is_lean {
                true => burn_lean::binary_cross_entropy(logits, flags.clone()),
                false => stock.with_logits(true).init(device).forward(logits, flags.clone()),
            })
        });
        assert_near(&inputs, |given, is_lean| {
            scaled(match is_lean {
                true => burn_lean::cross_entropy(x(given), labels.clone()),
                false => loss::CrossEntropyLossConfig::new()
                    .init(device)
                    .forward(x(given), labels.clone()),
            })
        });

        let x =
            Tensor::<1>::full([len], 1e-3, device).cast(FloatDType::F16).detach().require_grad();
        let gradients = (burn_lean::mse(x.clone(), x.zeros_like().detach()) * 32768.0).backward();
        let expected = 2e-3 * 32768.0 / len as f32;
        assert!(flat(&x)(&gradients).iter().all(|own| (own / expected - 1.0).abs() < 0.01));
    });
}

#[test]
fn a_squared_error_near_the_end_of_f16_has_a_finite_gradient() {
    for_each_tuned_case(1, |_, device| {
        let len = 1 << 16;
        let x = Tensor::<1>::zeros([len], device).slice_fill(0..1, 40960.0);
        let x = x.cast(FloatDType::F16).detach().require_grad();
        let loss = burn_lean::mse(x.clone(), x.zeros_like().detach());
        assert_eq!(values(loss.clone()), [25600.0]);
        assert_eq!(flat(&x)(&loss.backward())[..2], [1.25, 0.0]);
    });
}

#[test]
fn a_scaled_cross_entropy_keeps_small_probabilities_in_f16() {
    // Unscaled, every class but the label's would get 1 / (rows × classes), which is 0 in f16.
    let ([rows, width, classes], scale) = ([4096, 2, 8448], 32768.0);
    let expected = scale / classes as f32;
    for_each_case(1, |_, device| {
        if !device.supports_dtype(FloatDType::F16) {
            return;
        }
        let full = |dims: [usize; 2], value: f32| {
            Tensor::<2>::full(dims, value, device).cast(FloatDType::F16).detach().require_grad()
        };
        let labels = Tensor::<1, Int>::zeros([rows], device);
        let is_near = |found: &f32, expected: f32| (found / expected - 1.0).abs() < 0.03;

        let (x, weight) = (full([rows, width], 1.0), full([width, classes], 0.0));
        let head = burn_lean::Projection::new(&Linear { weight: param(&weight), bias: None });
        let loss = head.cross_entropy(x, labels.clone());
        assert!(is_near(&values(loss.clone())[0], (classes as f32).ln()));
        let found = flat(&weight)(&(loss * scale).backward());
        assert!(found[1..classes].iter().all(|own| is_near(own, expected)), "{}", found[1]);

        // On a GPU a buffer has a limit, so the probability is made small by its logit.
        let logits = Tensor::cat(vec![full([rows, 1], 0.0), full([rows, 1], -10.0)], 1);
        let logits = logits.detach().require_grad();
        let gradients = (burn_lean::cross_entropy(logits.clone(), labels) * scale).backward();
        assert!(is_near(&flat(&logits)(&gradients)[1], (-10f32).exp() * scale / rows as f32));
    });
}

#[test]
fn dropout_drops_the_same_values_both_ways() {
    for_each_tuned_case(1, |_, device| {
        let x = Tensor::<2>::ones([300, 200], device).cast(FloatDType::F16).detach().require_grad();
        let y = burn_lean::dropout(&DropoutConfig::new(0.5).init(), x.clone().transpose());
        let gradient = x.grad(&y.clone().cast(FloatDType::F32).sum().backward()).unwrap();
        let kept = values(y);
        assert!((kept.iter().sum::<f32>() / 60_000.0 - 1.0).abs() < 0.02);
        assert_eq!(values(gradient.transpose()), kept);
    });
}
