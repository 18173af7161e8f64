//! The ops that keep their input's order of storage, in every such order.

use crate::common::*;
use burn::nn::loss::BinaryCrossEntropyLossConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::module::{adaptive_avg_pool2d, avg_pool2d, interpolate};
use burn::tensor::ops::{AvgPoolOptions, InterpolateMode, InterpolateOptions};
use burn_lean::branches::{concat, crop, reshape};
use burn_lean::resample::{Map, resample};

/// A leaf, and a view of it with its axes in some order, most often that of a convolution's output.
fn permuted(rng: &mut fastrand::Rng, device: &Device) -> (Leaf, impl Fn() -> Tensor<4> + use<>) {
    let mut dims = [3, 9, 40, 200].map(|most| rng.usize(1..most));
    let mut axes = [0, 3, 1, 2];
    rng.shuffle(&mut dims);
    if rng.bool() {
        rng.shuffle(&mut axes);
    }
    let x = leaf(dims, device);
    (flat(&x), move || x.clone().permute(axes))
}

#[test]
fn pools_and_resizing_are_burns() {
    for_each_cpu_kernel_case(80, |rng, device| {
        let (leaf, x) = permuted(rng, device);
        let [_, _, height, width] = x().dims();
        let size = [height, width].map(|len| rng.usize(1..=2 * len));
        let kernel = [height, width].map(|len| rng.usize(1..=len.min(4)));
        let (stride, padding) =
            (kernel.map(|_| rng.usize(1..4)), kernel.map(|len| rng.usize(..=len / 2)));
        let (kind, aligns_corners) = (rng.u8(..4), rng.bool());
        let maps = [0, 1].map(|axis| match kind {
            0 => {
                Map::Average { kernel: kernel[axis], stride: stride[axis], padding: padding[axis] }
            }
            1 => Map::Adaptive,
            2 => Map::Nearest,
            _ => Map::Linear { aligns_corners },
        });
        let resized = |mode| {
            InterpolateOptions::new(mode).with_align_corners(aligns_corners).with_output_size(size)
        };
        let stock = || match kind {
            0 => avg_pool2d(
                x(),
                AvgPoolOptions::new(kernel)
                    .with_stride(stride)
                    .with_padding(padding)
                    .with_count_include_pad(true),
            ),
            1 => adaptive_avg_pool2d(x(), size),
            2 => interpolate(x(), resized(InterpolateMode::Nearest)),
            _ => interpolate(x(), resized(InterpolateMode::Bilinear)),
        };
        let output = stock().dims();
        assert_same(&[leaf], || cast(resample(cast(x()), &maps, &output).unwrap()), stock);
    });
}

#[test]
fn joining_cropping_and_reshaping_are_burns() {
    for_each_cpu_kernel_case(60, |rng, device| {
        let ((of_x, x), axis) = (permuted(rng, device), rng.usize(..4));
        let mut dims = x().dims();
        let ranges = dims.map(|len| rng.usize(..len.div_ceil(2))..rng.usize(len.div_ceil(2)..=len));
        dims[axis] = rng.usize(1..4);
        let other = leaf(dims, device);
        let (parts, leaves) = (|| [x(), other.clone(), x()], [of_x, flat(&other)]);
        assert_same(
            &leaves,
            || cast(concat(parts().map(cast).into(), axis).unwrap()),
            || Tensor::cat(parts().into(), axis),
        );
        assert_same(
            &leaves[..1],
            || cast(crop(cast(x()), &ranges).unwrap()),
            || x().slice(ranges.clone()),
        );
        let [a, b, c, d] = x().dims();
        let turned = |y: Tensor<2>| y.transpose() * 1.0;
        assert_same(
            &leaves[..1],
            || turned(cast(reshape(cast(x()), &[a * b, c * d]))),
            || turned(x().reshape([a * b, c * d])),
        );
    });
}

#[test]
fn each_pointwise_loss_is_burns() {
    for_each_case(30, |rng, device| {
        let (leaf, x) = permuted(rng, device);
        let (leaves, len) = ([leaf], x().shape().num_elements());
        // It lifts the gradients above what counts as zero.
        let factor = (len as f64).min(1000.0);
        let target = normal(x().dims(), device);
        assert_same(
            &leaves,
            || burn_lean::mse(x(), target.clone()) * factor,
            || (x() - target.clone()).reshape([len]).square().mean() * factor,
        );
        assert_same(
            &leaves,
            || burn_lean::mean(x() + 1.0) * factor,
            || (x() + 1.0).reshape([len]).mean() * factor,
        );
        let labels = Tensor::<1, Int>::random([len], Distribution::Uniform(0.0, 2.0), device);
        let (logits, stock) = (
            || x().reshape([len]) * 8.0,
            BinaryCrossEntropyLossConfig::new().with_logits(true).init(device),
        );
        assert_same(
            &leaves,
            || burn_lean::binary_cross_entropy(logits(), labels.clone()) * factor,
            || stock.forward(logits(), labels.clone()) * factor,
        );
    });
}
