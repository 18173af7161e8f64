//! RMS norm against the same formula in f64, over the layouts that its GPU kernels tell apart.

use crate::common::*;
use burn::nn::RmsNorm;
use burn::prelude::*;
use burn_lean::Norm;

const EPSILON: f64 = 1e-3;

/// The output, the input's gradient and the weight's gradient.
fn in_f64(x: &[f32], weight: &[f32], gradient: &[f32]) -> [Vec<f32>; 3] {
    let wide = |values: &[f32]| Vec::from_iter(values.iter().map(|value| f64::from(*value)));
    let (width, weight) = (weight.len(), wide(weight));
    let (mut y, mut of_x, mut of_weight) = (Vec::new(), Vec::new(), vec![0.0; width]);
    for (x, gradient) in wide(x).chunks(width).zip(wide(gradient).chunks(width)) {
        let rms = (x.iter().map(|x| x * x).sum::<f64>() / width as f64 + EPSILON).sqrt();
        let along: f64 = (0..width).map(|at| gradient[at] * weight[at] * x[at]).sum();
        for at in 0..width {
            y.push(x[at] / rms * weight[at]);
            of_x.push(gradient[at] * weight[at] / rms - x[at] * along / width as f64 / rms.powi(3));
            of_weight[at] += gradient[at] * x[at] / rms;
        }
    }
    [y, of_x, of_weight].map(|values| values.into_iter().map(|value| value as f32).collect())
}

#[derive(Clone, Copy, Debug)]
enum Layout {
    /// The test holds the input, so no kernel may overwrite it.
    Shared,
    Owned,
    /// A part of a wider tensor, as CUDA's padded rows are.
    Padded,
    Transposed,
    /// The loss is a plain sum, whose gradient may be one broadcast value.
    Summed,
    FrozenWeight,
}

#[test]
fn rms_norm_is_the_formula_in_f64_in_every_layout() {
    use Layout::*;
    // One rounding of each result, and nothing else.
    let tolerance = match precision().0 {
        burn::tensor::FloatDType::F32 => 1e-5,
        burn::tensor::FloatDType::F16 => 1e-3,
        _ => 8e-3,
    };
    let shapes =
        [[1, 1], [3, 7], [70, 24], [9, 130], [1, 2052], [19, 1027], [5000, 1030], [40_000, 2]];
    let (_guard, devices) = devices();
    for device in devices {
        device.seed(7);
        for ([rows, width], layout) in shapes.into_iter().flat_map(|shape| {
            let all: &[Layout] = match shape[0] * shape[1] {
                ..10_000 => &[Shared, Owned, Padded, Transposed, Summed, FrozenWeight],
                _ => &[Owned],
            };
            all.iter().map(move |layout| (shape, *layout))
        }) {
            let x = leaf([rows, width], device);
            let weight = normal([width], device).set_require_grad(!matches!(layout, FrozenWeight));
            let input = || match layout {
                Shared => x.clone(),
                Padded => {
                    Tensor::cat(vec![x.clone(), normal([rows, 8], device)], 1).narrow(1, 0, width)
                }
                Transposed => {
                    x.clone().transpose().reshape([-1]).reshape([width, rows]).transpose()
                }
                _ => x.clone() * 1.0,
            };
            let before = values(x.clone());
            let norm = Norm::rms(&RmsNorm { gamma: param(&weight), epsilon: EPSILON });
            let (y, untracked) = (norm.clone().forward(input()), norm.forward(input().detach()));
            let gradient =
                if let Summed = layout { y.ones_like() } else { normal([rows, width], device) };
            let expected = in_f64(&before, &values(weight.clone()), &values(gradient.clone()));
            let check = |found: Vec<f32>, at: usize| {
                let what = format!("tensor {at} of {rows} x {width}, {layout:?}, on {device:?}");
                assert_within(tolerance, &found, &expected[at], &what)
            };
            check(values(y.clone()), 0);
            check(values(untracked), 0);
            let gradients =
                if let Summed = layout { y.sum() } else { (y * gradient).sum() }.backward();
            check(flat(&x)(&gradients), 1);
            if !matches!(layout, FrozenWeight) {
                check(flat(&weight)(&gradients), 2);
            }
            assert_eq!(values(x), before, "the input was overwritten");
        }
    }
}
