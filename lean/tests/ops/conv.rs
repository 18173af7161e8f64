//! Convolution against Burn's, over random shapes and workspace limits.

use crate::common::*;
use burn::nn::{
    PaddingConfig1d, PaddingConfig2d,
    conv::{Conv1dConfig, Conv2dConfig},
};
use burn::prelude::*;
use burn::tensor::module::{conv1d, conv2d, conv3d};
use burn::tensor::ops::{ConvOptions, PadMode};
use burn_lean::Conv;
use fastrand::Rng;

type Stock<const D: usize, const N: usize> =
    fn(Tensor<D>, Tensor<D>, Option<Tensor<1>>, ConvOptions<N>) -> Tensor<D>;

struct Case<const D: usize, const N: usize> {
    input: [usize; D],
    weight: [usize; D],
    options: ConvOptions<N>,
}

fn case<const D: usize, const N: usize>(
    rng: &mut Rng,
    [inputs, outputs, groups]: [usize; 3],
    kernel: [usize; N],
    most_step: usize,
    most_room: usize,
) -> Case<D, N> {
    let [stride, dilation] = [(); 2].map(|()| [(); N].map(|()| rng.usize(1..=most_step)));
    let padding =
        [(); N].map(|()| if rng.bool() { (1, 1) } else { (rng.usize(..4), rng.usize(..4)) });
    let (mut input, mut weight) = ([rng.usize(1..4); D], [outputs * groups; D]);
    (input[1], weight[1]) = (inputs * groups, inputs);
    for axis in 0..N {
        let span = (kernel[axis] - 1) * dilation[axis] + 1;
        input[2 + axis] =
            span.saturating_sub(padding[axis].0 + padding[axis].1).max(1) + rng.usize(..most_room);
        weight[2 + axis] = kernel[axis];
    }
    Case {
        input,
        weight,
        options: ConvOptions::new_with_padding(stride, padding, dilation, groups),
    }
}

fn any_case<const D: usize, const N: usize>(rng: &mut Rng) -> Case<D, N> {
    let most = if rng.bool() { 5 } else { 80 / N };
    let channels = [rng.usize(1..most), rng.usize(1..2 * most), rng.usize(..5).max(2) - 1];
    let kernel = [(); N].map(|()| rng.usize(1..5));
    case(rng, channels, kernel, 3, 36 / (N * N))
}

fn check<const D: usize, const N: usize>(
    rng: &mut Rng,
    device: &Device,
    case: Case<D, N>,
    stock: Stock<D, N>,
) {
    let Case { input, weight, options } = case;
    let mut lean = match rng.usize(..3) {
        0 => Conv::new(),
        _ => Conv::new()
            .workspace(1 << rng.usize(if *device == cpu().autodiff() { 8..24 } else { 16..24 })),
    };
    if rng.usize(..4) == 0 {
        lean = lean.timed();
    }
    println!("{input:?} * {weight:?}, {options:?}, {lean:?}");
    let (x, w, b) = (normal(input, device), normal(weight, device), normal([weight[0]], device));
    let has_bias = rng.bool();
    let run = |device: &Device,
               conv: &dyn Fn(Tensor<D>, Tensor<D>, Option<Tensor<1>>) -> Tensor<D>| {
        let [x, w] = [&x, &w].map(|own| Tensor::from_data(own.to_data(), device).require_grad());
        let b = Tensor::from_data(b.to_data(), device).require_grad();
        let y = conv(x.clone(), w.clone(), has_bias.then(|| b.clone()));
        let gradients = weighted_sum(y.clone()).backward();
        let of_bias = b.grad(&gradients).map_or(Vec::new(), values);
        (
            y.dims(),
            [
                values(y),
                values(x.grad(&gradients).unwrap()),
                values(w.grad(&gradients).unwrap()),
                of_bias,
            ],
        )
    };
    let (dims, found) = run(device, &|x, w, b| lean.apply(x, w, b, options.clone()));
    // On the CPU, since on a GPU Burn's gradient is wrong for a 3D filter that is shorter than its stride.
    let (expected_dims, expected) = run(&cpu().autodiff(), &|x, w, b| {
        let padding: [_; D] = std::array::from_fn(|axis| {
            axis.checked_sub(2).map_or((0, 0), |axis| options.padding[axis])
        });
        let unpadded = ConvOptions::new(options.stride, [0; N], options.dilation, options.groups);
        stock(x.pad(padding, PadMode::Constant(0.0)), w, b, unpadded)
    });
    assert_eq!(dims, expected_dims);
    for (at, what) in
        ["output", "input gradient", "weight gradient", "bias gradient"].iter().enumerate()
    {
        assert_close(&found[at], &expected[at], what);
    }
}

/// Burn's own grouped conv1d has a wrong weight gradient when the stride leaves input unread.
fn conv1d_as_2d(
    x: Tensor<3>,
    w: Tensor<3>,
    b: Option<Tensor<1>>,
    options: ConvOptions<1>,
) -> Tensor<3> {
    let options =
        ConvOptions::new([1, options.stride[0]], [0, 0], [1, options.dilation[0]], options.groups);
    conv2d(x.unsqueeze_dim(2), w.unsqueeze_dim(2), b, options).squeeze_dim(2)
}

#[test]
fn any_shape_in_one_two_and_three_dimensions() {
    for_each_case(120, |rng, device| {
        let cases = (any_case(rng), any_case(rng), any_case(rng));
        check(rng, device, cases.0, conv1d_as_2d);
        check(rng, device, cases.1, conv2d);
        check(rng, device, cases.2, conv3d);
    });
}

#[test]
fn a_filter_for_each_channel() {
    for_each_case(60, |rng, device| {
        let most = if rng.bool() { 20 } else { 450 };
        let channels = [1, 1, rng.usize(2..most)];
        let [one, two, three] = [(); 3].map(|()| rng.usize(1..6));
        let cases = (
            case(rng, channels, [2 * one], 3, 600),
            case(rng, channels, [one, two], 2, 24),
            case(rng, channels, [one, 2, three], 2, 4),
        );
        check(rng, device, cases.0, conv1d_as_2d);
        check(rng, device, cases.1, conv2d);
        check(rng, device, cases.2, conv3d);
    });
}

#[test]
fn few_channels_at_many_positions() {
    for_each_case(60, |rng, device| {
        let most = if rng.usize(..4) == 0 { 90 } else { 6 };
        let channels = [rng.usize(1..most), rng.usize(1..7), rng.usize(..1 + 60 / most).max(1)];
        let [one, two, three] = [(); 3].map(|()| rng.usize(1..5));
        let room = if *device == cpu().autodiff() && most < 10 { 6 } else { 1 };
        let cases = (
            case(rng, channels, [2 * one], 3, 500 * room),
            case(rng, channels, [one, two], 3, 25 * room),
            case(rng, channels, [one, 2, three], 2, 4 * room),
        );
        check(rng, device, cases.0, conv1d_as_2d);
        check(rng, device, cases.1, conv2d);
        check(rng, device, cases.2, conv3d);
    });
}

#[test]
fn a_long_filter_at_many_positions() {
    for_each_case(20, |rng, device| {
        let (channels, taps) = ([rng.usize(1..5), rng.usize(1..5), 1], rng.usize(128..400));
        let long = case(rng, channels, [taps], 2, 600);
        check(rng, device, long, conv1d);
    });
}

#[test]
fn wide_three_by_three() {
    for_each_case(30, |rng, device| {
        let channels = [rng.usize(24..150), rng.usize(24..150), 1];
        let flat = case(rng, channels, [3, 3], 1, 30);
        check(rng, device, flat, conv2d);
        let depth = rng.usize(1..4);
        let deep = case(rng, [channels[0] / 2, channels[1], 1], [depth, 3, 3], 1, 12);
        check(rng, device, deep, conv3d);
    });
}

#[test]
fn many_weights_at_few_positions() {
    for_each_cpu_kernel_case(8, |rng, device| {
        let channels = [rng.usize(260..330), rng.usize(260..330), 1];
        let flat = case(rng, channels, [3, 3], 1, 24);
        check(rng, device, flat, conv2d);
        let deep = case(
            rng,
            channels.map(|count| count.div_ceil(2) + 20 * usize::from(count > 1)),
            [3; 3],
            1,
            8,
        );
        check(rng, device, deep, conv3d);
    });
}

#[test]
fn filters_about_as_long_as_their_input() {
    for_each_case(60, |rng, device| {
        let most = if rng.usize(..4) == 0 { 40_000 } else { 3000 };
        let (channels, taps) = ([rng.usize(1..4), rng.usize(1..4), 1], rng.usize(128..most));
        let long = case(rng, channels, [taps], 2, 12);
        check(rng, device, long, conv1d);
    });
}

#[test]
fn transposed_matches_burns() {
    use burn::tensor::{module::conv_transpose2d, ops::ConvTransposeOptions};
    for_each_case(120, |rng, device| {
        let [kernel, stride, dilation] = [5, 4, 3].map(|end| [(); 2].map(|()| rng.usize(1..end)));
        let (padding, extra) =
            ([(); 2].map(|()| rng.usize(..2)), stride.map(|stride| rng.usize(..stride)));
        let (groups, inputs, outputs) = (rng.usize(1..3), rng.usize(1..40), rng.usize(1..40));
        let options = ConvTransposeOptions::new(stride, padding, extra, dilation, groups);
        let shapes = [
            [2, inputs * groups, rng.usize(3..12), rng.usize(3..12)],
            [inputs * groups, outputs, kernel[0], kernel[1]],
        ];
        let (tensors, bias) =
            (shapes.map(|dims| normal(dims, device)), normal([outputs * groups], device));
        let [found, expected] = [true, false].map(|is_lean| {
            let ([x, w], b) = (
                tensors.clone().map(|t| t.detach().require_grad()),
                bias.clone().detach().require_grad(),
            );
            let y = match is_lean {
                true => Conv::new().apply_transposed(
                    x.clone(),
                    w.clone(),
                    Some(b.clone()),
                    options.clone(),
                ),
                false => conv_transpose2d(x.clone(), w.clone(), Some(b.clone()), options.clone()),
            };
            let gradients = weighted_sum(y.clone()).backward();
            let [x, w] = [x, w].map(|t| values(t.grad(&gradients).unwrap()));
            [values(y), x, w, values(b.grad(&gradients).unwrap())]
        });
        (0..4).for_each(|at| {
            assert_close(&found[at], &expected[at], ["output", "input", "weight", "bias"][at])
        });
    });
}

#[test]
fn burns_layers_pad_the_same() {
    for_each_case(20, |rng, device| {
        let (kernel, stride) = (rng.usize(1..6), rng.usize(1..3));
        let line = Conv1dConfig::new(2, 3, kernel)
            .with_stride(stride)
            .with_padding(PaddingConfig1d::Same)
            .init(device);
        let x = normal([2, 2, 11], device);
        assert_close(&values(burn_lean::conv(&line, x.clone())), &values(line.forward(x)), "1D");
        let plane = Conv2dConfig::new([2, 3], [kernel, 2])
            .with_padding(PaddingConfig2d::Explicit(0, 1, 2, 3))
            .init(device);
        let x = normal([2, 2, 7, 6], device).flip([2]);
        assert_close(&values(burn_lean::conv(&plane, x.clone())), &values(plane.forward(x)), "2D");
    });
}
