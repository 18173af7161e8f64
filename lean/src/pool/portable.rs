//! A 3D average pool as two of Burn's 2D pools.

use crate::fused::Window;
use crate::raw::shaped;
use burn::tensor::Tensor;
use burn::tensor::module::{avg_pool2d, avg_pool2d_backward};
use burn::tensor::ops::AvgPoolOptions;

pub(super) fn avg_pool3d(window: Window, x: Tensor<5>) -> Tensor<5> {
    let (input, mut y) = (x.dims(), x.flatten::<4>(1, 2));
    for (shape, [kernel, stride, padding]) in window.stages(input) {
        let options = AvgPoolOptions::new(kernel).with_stride(stride).with_padding(padding);
        y = avg_pool2d(y.reshape(shape), options.with_count_include_pad(true));
    }
    y.reshape(window.output(input))
}

pub(super) fn avg_pool3d_backward(
    window: Window,
    input: [usize; 5],
    gradient: Tensor<5>,
) -> Tensor<5> {
    let mut gradient = gradient.flatten::<4>(1, 2);
    for (shape, [kernel, stride, padding]) in window.stages(input).into_iter().rev() {
        let pooled =
            |axis: usize| (shape[2 + axis] + 2 * padding[axis] - kernel[axis]) / stride[axis] + 1;
        let (x, output) = (shaped(shape, &gradient), [shape[0], shape[1], pooled(0), pooled(1)]);
        gradient =
            avg_pool2d_backward(x, gradient.reshape(output), kernel, stride, padding, true, false);
    }
    gradient.reshape(input)
}
