//! The CPU's ops in half precision against Burn's in `f32`, since flex's own sums in half precision lose their digits.

use crate::common::*;
use burn::module::RunningState;
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::ops::{AvgPoolOptions, ConvOptions, ConvTransposeOptions, MaxPoolOptions};
use burn::tensor::{Distribution, FloatDType, activation, module};
use burn_lean::resample::{Map, resample};
use burn_lean::{Activation, Attention, Conv, Fused, Norm, Projection, branches};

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

/// Large enough to be taken in several parts.
fn image(rng: &mut fastrand::Rng, channels: usize, device: &Device) -> Tensor<1> {
    let (batch, height) = (if rng.bool() { 1 } else { rng.usize(2..20) }, rng.usize(9..300));
    let width = (rng.usize(20_000..200_000) / (batch * channels * height)).max(9);
    cast(normal([batch, channels, height, width], device))
}

/// The first of them, stored by rows or channels-last.
fn input(given: &[Tensor<1>], is_by_channel: bool) -> Tensor<4> {
    let x: Tensor<4> = cast(given[0].clone());
    if !is_by_channel {
        return x;
    }
    let turned = x.permute([0, 2, 3, 1]);
    turned.clone().reshape([-1]).reshape(turned.dims()).permute([0, 3, 1, 2])
}

#[test]
fn a_convolution_goes_through_f32_in_slices() {
    for_each_cpu_kernel_case(60, |rng, device| {
        let ([from, to], groups) = ([(); 2].map(|()| rng.usize(1..5)), rng.usize(1..3));
        let [kernel, stride, dilation] = [5, 5, 3].map(|end| [(); 2].map(|()| rng.usize(1..end)));
        // Some slices then hold nothing but padding.
        let padding = [if rng.u8(..4) == 0 { rng.usize(100..300) } else { rng.usize(..3) }, 1];
        let (x, is_by_channel) = (image(rng, groups * from, device), rng.bool());
        let filter = normal([groups * to, from, kernel[0], kernel[1]], device);
        let inputs = [x.clone(), cast(filter), normal([groups * to], device)];
        assert_near(&inputs, |given, is_lean| {
            let (x, filter, bias) =
                (input(given, is_by_channel), cast(given[1].clone()), given[2].clone());
            let options = ConvOptions::new(stride, padding, dilation, groups);
            0.125
                * if is_lean {
                    Conv::new().apply(x, filter, Some(bias), options)
                } else {
                    module::conv2d(x, filter, Some(bias), options)
                }
        });
        let filter = normal([groups * from, to, kernel[0], kernel[1]], device);
        assert_near(&[x, cast(filter), normal([groups * to], device)], |given, is_lean| {
            let (x, filter, bias) =
                (input(given, is_by_channel), cast(given[1].clone()), given[2].clone());
            let options =
                ConvTransposeOptions::new(stride, [padding[0] % 3, 1], [0, 0], dilation, groups);
            // Or the bias's gradient would be beyond f16.
            0.125
                * if is_lean {
                    Conv::new().apply_transposed(x, filter, Some(bias), options)
                } else {
                    module::conv_transpose2d(x, filter, Some(bias), options)
                }
        });
    });
}

#[test]
fn a_linear_layer_sums_in_f32() {
    for_each_cpu_kernel_case(40, |rng, device| {
        let mut sizes = [40, 900, 9000].map(|most| rng.usize(1..most) >> rng.usize(..3) | 1);
        rng.shuffle(&mut sizes);
        let ([rows, from, to], is_gated) = (sizes, rng.bool());
        let weight = normal([from, to], device) / (from as f64).sqrt();
        let inputs = [cast(normal([1, 1, rows, from], device)), cast(weight), normal([to], device)];
        assert_near(&inputs, |given, is_lean| {
            let layer =
                Linear { weight: param(&cast(given[1].clone())), bias: Some(param(&given[2])) };
            let (x, own) = (input(given, false), Projection::new(&layer));
            match (is_lean, is_gated) {
                (true, true) => own.forward_activated(x, Activation::Sigmoid),
                (true, false) => own.forward(x),
                (false, true) => activation::sigmoid(layer.forward(x)),
                (false, false) => layer.forward(x),
            }
        });
    });
}

#[test]
fn pools_take_a_few_planes_at_a_time() {
    for_each_cpu_kernel_case(24, |rng, device| {
        let (count, is_by_channel) = (rng.usize(3..20), rng.bool());
        let inputs = [image(rng, count, device), normal([count], device), normal([count], device)];
        let kernel = [(); 2].map(|()| rng.usize(2..4));
        let [stride, padding] = if rng.bool() { [kernel, [0; 2]] } else { [[2, 1], [1, 0]] };
        let options = || MaxPoolOptions::new(kernel).with_stride(stride).with_padding(padding);
        let pool = Fused::new().max_pool_with(kernel, stride, padding);
        assert_near(&inputs[..1], |given, is_lean| match is_lean {
            true => pool.forward(input(given, is_by_channel)),
            false => module::max_pool2d(input(given, false), options()),
        });
        assert_near(&inputs, |given, is_lean| {
            let (x, norm) = (input(given, is_by_channel), batch_norm(given));
            match is_lean {
                true => pool.norm(&norm).relu().forward(x),
                false => activation::relu(module::max_pool2d(norm.forward(x), options())),
            }
        });
        assert_near(&inputs[..1], |given, is_lean| {
            let (x, options) = (input(given, is_by_channel), AvgPoolOptions::new(kernel));
            let options =
                options.with_stride(stride).with_padding(padding).with_count_include_pad(true);
            let stock = module::avg_pool2d(x.clone(), options);
            let maps = [0, 1].map(|at| Map::Average {
                kernel: kernel[at],
                stride: stride[at],
                padding: padding[at],
            });
            if is_lean { cast(resample(cast(x), &maps, &stock.dims()).unwrap()) } else { stock }
        });
        assert_near(&inputs[..1], |given, is_lean| {
            let x = input(given, is_by_channel) + 1.0;
            let y = if is_lean {
                burn_lean::global_avg_pool(x)
            } else {
                x.mean_dims(&[2, 3]).flatten(1, 3)
            };
            y.unsqueeze() * 1000.0
        });
    });
}

#[test]
fn branches_keep_their_order_of_storage() {
    for_each_cpu_kernel_case(12, |rng, device| {
        let (count, orders, axis) = (rng.usize(1..20), [rng.bool(), rng.bool()], rng.usize(..4));
        assert_near(&[image(rng, count, device)], |given, is_lean| {
            let [a, b] = orders.map(|is_by_channel| input(given, is_by_channel));
            let ranges = a.dims().map(|len| len / 3..len);
            if !is_lean {
                return Tensor::cat(vec![a.clone() + b * 2.0, a], axis).slice(ranges);
            }
            let [a, again] = branches::fork(cast(a));
            let both = branches::concat(vec![branches::join(a, cast(b * 2.0)), again], axis);
            cast(branches::crop(both.unwrap(), &ranges).unwrap())
        });
    });
}

fn batch_norm(given: &[Tensor<1>]) -> BatchNorm {
    let mut norm = BatchNormConfig::new(given[1].dims()[0]).init(&given[0].device());
    (norm.gamma, norm.beta) = (param(&given[1]), param(&given[2]));
    [norm.running_mean, norm.running_var] =
        [(); 2].map(|()| RunningState::new(given[1].ones_like().detach()));
    norm
}

#[test]
fn attention_goes_through_f32_a_head_at_a_time() {
    for_each_cpu_kernel_case(24, |rng, device| {
        let [batch, shared, group, width, of_values, tokens] =
            [1..3, 1..4, 1..3, 1..40, 1..40, 2..300].map(|range| rng.usize(range));
        let (heads, is_joined) = (shared * group, rng.bool());
        let inputs = [[heads, width], [shared, width], [shared, of_values]]
            .map(|[heads, width]| cast(normal([batch, heads, tokens, width], device)));
        let dims = [batch, heads, tokens, tokens].map(|size| if rng.bool() { size } else { 1 });
        let bias = normal(dims, device).cast(FloatDType::BF16).cast(FloatDType::F32);
        let (is_causal, is_bias_wide) = (rng.bool(), rng.bool());
        // In `f32`, the library's is tested against Burn's.
        assert_near(&inputs, |given, _| {
            let [q, k, v]: [Tensor<4>; 3] = [0, 1, 2].map(|at| cast(given[at].clone()));
            let bias = if is_bias_wide { bias.clone() } else { bias.clone().cast(q.dtype()) };
            let own = Attention::new().bias(bias);
            let own = if is_causal { own.causal() } else { own };
            if !is_joined {
                return own.forward(q, k, v);
            }
            let [q, k, v] = [q, k, v].map(|x| x.swap_dims(1, 2).flatten(2, 3));
            own.forward_joined(heads, q, k, v).unsqueeze()
        });
    });
}

#[test]
fn an_embeddings_gradient_is_summed_in_f32() {
    for_each_cpu_kernel_case(6, |rng, device| {
        // Many tokens meet in a small table's rows, and a large one has several blocks.
        let count = if rng.bool() { rng.usize(1..4) } else { rng.usize(20_000..30_000) };
        let table = cast(normal([count, rng.usize(20..40)], device));
        let tokens =
            Tensor::<2, Int>::random([2, 4000], Distribution::Uniform(0.0, count as f64), device);
        assert_near(&[table], |given, is_lean| {
            let table = Embedding { weight: param(&cast(given[0].clone())) };
            match is_lean {
                true => burn_lean::embedding(&table, tokens.clone()).unsqueeze(),
                false => table.forward(tokens.clone()).unsqueeze(),
            }
        });
    });
}

#[test]
fn a_long_rows_norm_goes_through_f32() {
    for_each_cpu_kernel_case(3, |rng, device| {
        let len = (1 << 16) + rng.usize(..5000);
        let x = normal([rng.usize(1..4), 1, 1, len], device) + 2.0;
        assert_near(&[cast(x), normal([len], device), normal([len], device)], |given, is_lean| {
            let (x, mut norm) = (input(given, false), LayerNormConfig::new(len).init(device));
            (norm.gamma, norm.beta) = (param(&given[1]), Some(param(&given[2])));
            if is_lean { Norm::layer(&norm, 1e-5).forward(x) } else { norm.forward(x) }
        });
    });
}

#[test]
fn norms_and_activations_go_through_f32() {
    for_each_cpu_kernel_case(12, |rng, device| {
        let (channels, is_by_channel) = (2 * rng.usize(1..20), rng.bool());
        let x = normal([rng.usize(2..5), channels, 4 << rng.usize(..9), channels], device);
        let inputs = [cast(x), normal([channels], device), normal([channels], device)];
        let input = |given: &[Tensor<1>]| input(given, is_by_channel);
        assert_near(&inputs[..1], |given, is_lean| {
            let x = input(given).swap_dims(1, 2);
            if is_lean { Activation::Gelu.forward(x) } else { activation::gelu(x) }
        });
        assert_near(&inputs, |given, is_lean| {
            let (x, norm) = (input(given), batch_norm(given));
            match is_lean {
                true => Fused::new().norm(&norm).activation(Activation::Silu).forward(x),
                false => activation::silu(norm.forward(x)),
            }
        });
        assert_near(&inputs, |given, is_lean| {
            let (x, norm) = (input(given), batch_norm(given));
            match is_lean {
                true => Fused::new().norm(&norm).forward_adding(x.clone(), x),
                false => norm.forward(x.clone()) + x,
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
    for_each_cpu_kernel_case(4, |rng, device| {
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
    for_each_cpu_kernel_case(1, |_, device| {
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
        let head = Projection::new(&Linear { weight: param(&weight), bias: None });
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
    for_each_cpu_kernel_case(1, |_, device| {
        let x = Tensor::<2>::ones([300, 200], device).cast(FloatDType::F16).detach().require_grad();
        let y = burn_lean::dropout(&DropoutConfig::new(0.5).init(), x.clone().transpose());
        let gradient = x.grad(&y.clone().cast(FloatDType::F32).sum().backward()).unwrap();
        let kept = values(y);
        assert!((kept.iter().sum::<f32>() / 60_000.0 - 1.0).abs() < 0.02);
        assert_eq!(values(gradient.transpose()), kept);
    });
}
