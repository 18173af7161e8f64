//! The fused op and the 3D pools against Burn's layers and a naive reference.

use crate::common::*;
use burn::module::{Module, Param};
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::prelude::*;
use burn::tensor::{activation::relu, module::max_pool2d, ops::MaxPoolOptions};
use burn_lean::Fused;

#[test]
fn any_combination_matches_burns_layers() {
    for_each_case(240, |rng, device| {
        let (has_norm, has_relu, is_frozen) = (rng.usize(..4) > 0, rng.bool(), rng.usize(..4) == 0);
        let kernel = if rng.bool() { [1, 1] } else { [rng.usize(1..4), rng.usize(1..4)] };
        let stride = if rng.usize(..3) > 0 { kernel } else { [rng.usize(1..5), rng.usize(1..5)] };
        let padding = kernel.map(|kernel| if rng.usize(..6) == 0 { kernel / 2 } else { 0 });
        let dims = [rng.usize(1..5), rng.usize(1..40), rng.usize(3..24), rng.usize(3..24)];
        println!(
            "{dims:?} {kernel:?} {stride:?} {padding:?} norm {has_norm} relu {has_relu} frozen {is_frozen}"
        );
        let (x, gamma, beta) = (
            normal(dims, device) * 2.0 + 5.0 * f64::from(has_norm),
            normal([dims[1]], device),
            normal([dims[1]], device),
        );

        let run = |forward: &dyn Fn(&BatchNorm, Tensor<4>) -> Tensor<4>| {
            let mut norm = BatchNormConfig::new(dims[1]).init(device);
            (norm.gamma, norm.beta) = (
                Param::from_tensor(gamma.clone().detach()),
                Param::from_tensor(beta.clone().detach()),
            );
            norm.training = norm.training.with_value(!is_frozen);
            let x = x.clone().detach().require_grad();
            let y = forward(&norm, x.clone() * 1.0);
            let (output, gradients) = (values(y.clone()), weighted_sum(y).backward());
            let [of_gamma, of_beta] =
                [&norm.gamma, &norm.beta].map(|p| p.grad(&gradients).map_or(Vec::new(), values));
            let norm = norm.valid();
            let running =
                [norm.running_mean.value(), norm.running_var.value()].map(values).concat();
            [output, values(x.grad(&gradients).unwrap()), of_gamma, of_beta, running]
        };
        let found = run(&|norm, x| {
            let fused = Fused::new().max_pool_with(kernel, stride, padding);
            let fused = if has_norm { fused.norm(norm) } else { fused };
            if has_relu { fused.relu() } else { fused }.forward(x)
        });
        let expected = run(&|norm, x| {
            let x = if has_norm { norm.forward(x) } else { x };
            let x = max_pool2d(
                x,
                MaxPoolOptions::new(kernel).with_stride(stride).with_padding(padding),
            );
            if has_relu { relu(x) } else { x }
        });
        for (at, what) in
            ["output", "input gradient", "gamma", "beta", "running statistics"].iter().enumerate()
        {
            assert_close(&found[at], &expected[at], what);
        }
    });
}

#[test]
fn pools_in_3d_match_a_naive_reference() {
    for_each_case(80, |rng, device| {
        let kernel = [(); 3].map(|()| rng.usize(1..4));
        let stride = if rng.bool() { kernel } else { [(); 3].map(|()| rng.usize(1..4)) };
        let padding = kernel.map(|kernel| if rng.usize(..4) == 0 { kernel / 2 } else { 0 });
        let dims = [2, rng.usize(1..20), rng.usize(3..7), rng.usize(3..7), rng.usize(3..7)];
        for is_max in [true, false] {
            let x = normal(dims, device).require_grad();
            let pool = if is_max { burn_lean::max_pool3d } else { burn_lean::avg_pool3d };
            let y = pool(x.clone(), kernel, stride, padding);
            let (input, out) = (values(x.clone()), y.dims());
            let (mut expected, mut of_input) = (Vec::new(), vec![0.0; input.len()]);
            for index in 0..out.iter().product() {
                let at =
                    [index / (out[3] * out[4]) % out[2], index / out[4] % out[3], index % out[4]];
                let mut window = vec![index / (out[2] * out[3] * out[4])];
                for axis in 0..3 {
                    let along = (0..kernel[axis])
                        .filter_map(|k| (at[axis] * stride[axis] + k).checked_sub(padding[axis]));
                    let along: Vec<usize> = along.filter(|at| *at < dims[2 + axis]).collect();
                    window = window
                        .iter()
                        .flat_map(|outer| along.iter().map(move |at| outer * dims[2 + axis] + at))
                        .collect();
                }
                let mut share = 1.0 / kernel.iter().product::<usize>() as f32;
                if is_max {
                    (window, share) = (
                        window
                            .into_iter()
                            .max_by(|a, b| input[*a].total_cmp(&input[*b]))
                            .into_iter()
                            .collect(),
                        1.0,
                    );
                }
                expected.push(window.iter().map(|at| input[*at] * share).sum());
                window.iter().for_each(|at| of_input[*at] += share * (index as f32 * 0.37).cos());
            }
            assert_close(&values(y.clone()), &expected, "output");
            assert_close(
                &values(x.grad(&weighted_sum(y).backward()).unwrap()),
                &of_input,
                "gradient",
            );
        }
    });
}

#[test]
fn a_sum_of_equal_gradients_keeps_its_digits() {
    let (_guard, device) = (devices().0, cpu().autodiff());
    let norm = BatchNormConfig::new(32).init(&device);
    let x = Tensor::<4>::random([4, 32, 16, 16], burn::tensor::Distribution::Default, &device);
    let gradients = (Fused::new().norm(&norm).forward(x) * 0.1).sum().backward();
    let of_beta = norm.beta.grad(&gradients).unwrap().try_into_vec_as::<f32>().unwrap();
    let (dtype, rounding) = precision();
    let limit = if dtype == burn::tensor::FloatDType::F32 { 1e-6 } else { rounding as f32 };
    assert!(of_beta.iter().all(|sum| (sum / 102.4 - 1.0).abs() < limit), "{of_beta:?}");
}

#[test]
fn the_last_nan_of_overlapping_windows_gets_the_gradient_with_any_channels() {
    for_each_cpu_kernel_case(1, |_, device| {
        for channels in [1, 3, 4, 17] {
            let row = Tensor::<1>::from_floats([f32::NAN, f32::NAN, 1.0], device);
            let x = row.reshape([1, 1, 3]).repeat_dim(1, channels).detach().require_grad();
            let y = Fused::new().max_pool_with([2], [1], [0]).forward(x.clone());
            assert_eq!(flat(&x)(&y.sum().backward()), [0.0, 2.0, 0.0].repeat(channels));
        }
    });
}

#[test]
fn the_global_average_of_a_large_sample_keeps_its_digits() {
    for_each_cpu_kernel_case(1, |_, device| {
        let full = |dims| Tensor::<4>::full(dims, 0.1, device);
        for x in [full([1, 80, 400, 400]), full([1, 400, 400, 80]).permute([0, 3, 1, 2])] {
            let means = values(burn_lean::global_avg_pool(x));
            assert!(means.iter().all(|mean| (mean / 0.1 - 1.0).abs() < 1e-5));
        }
    });
}
