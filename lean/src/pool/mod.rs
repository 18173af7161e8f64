//! Pooling over one to three axes, from Burn's 2D ops.

mod cpu;

use crate::fused::{Fused, Window};
use crate::raw::{shaped, widened};
use crate::shape::{of_rank, volume};
use crate::{device, graph};
use burn::tensor::Tensor;
use burn::tensor::module::{avg_pool2d, avg_pool2d_backward};
use burn::tensor::ops::AvgPoolOptions;

/// Max-pools `[batch, channels, depth, height, width]`, keeping only its input for the backward pass.
///
/// Its footprint is that of [`Fused`].
///
/// ```
/// use burn::prelude::*;
///
/// let x = Tensor::<1, Int>::arange(0..8, &Device::flex()).float().reshape([1, 1, 2, 2, 2]);
/// assert_eq!(burn_lean::max_pool3d(x, [2; 3], [2; 3], [0; 3]).into_scalar::<f32>(), 7.0);
/// ```
///
/// # Panics
///
/// If a kernel or stride is 0, a padding is over half its kernel, or the window is larger than `x`.
pub fn max_pool3d(
    x: Tensor<5>,
    kernel: [usize; 3],
    stride: [usize; 3],
    padding: [usize; 3],
) -> Tensor<5> {
    Fused::new().max_pool_with(kernel, stride, padding).forward(x)
}

/// Average-pools `[batch, channels, depth, height, width]`; padding counts as zeros.
///
/// It keeps nothing for the backward pass, and borrows one tensor pooled within its planes.
///
/// ```
/// use burn::prelude::*;
///
/// let x = Tensor::<1, Int>::arange(0..8, &Device::flex()).float().reshape([1, 1, 2, 2, 2]);
/// assert_eq!(burn_lean::avg_pool3d(x, [2; 3], [2; 3], [0; 3]).into_scalar::<f32>(), 3.5);
/// ```
///
/// # Panics
///
/// If a kernel or stride is 0, a padding is over half its kernel, or the window is larger than `x`.
pub fn avg_pool3d(
    x: Tensor<5>,
    kernel: [usize; 3],
    stride: [usize; 3],
    padding: [usize; 3],
) -> Tensor<5> {
    let (window, input) = (Window::new(&kernel, &stride, &padding), x.dims());
    let (x, source) = graph::split(x);
    let stages = window.stages(input);
    let (mut y, mut outputs) = (x.flatten::<4>(1, 2), Vec::new());
    for &(shape, [kernel, stride, padding]) in &stages {
        let options = AvgPoolOptions::new(kernel).with_stride(stride).with_padding(padding);
        y = avg_pool2d(y.reshape(shape), options.with_count_include_pad(true));
        outputs.push(y.dims());
    }
    graph::attach(vec![source], y.reshape(window.output(input)), move |gradient| {
        let mut gradient = gradient.flatten::<4>(1, 2);
        for ((shape, [kernel, stride, padding]), output) in stages.into_iter().zip(outputs).rev() {
            let x = shaped(shape, &gradient);
            gradient = avg_pool2d_backward(
                x,
                gradient.reshape(output),
                kernel,
                stride,
                padding,
                true,
                false,
            );
        }
        vec![Some(gradient.reshape(input).into_dispatch())]
    })
}

/// The mean over all spatial axes: `[batch, channels, ..]` to `[batch, channels]`.
///
/// It keeps and borrows nothing, and reads a row-major or channels-last tensor without rearranging it.
///
/// ```
/// use burn::prelude::*;
///
/// let x = Tensor::<1, Int>::arange(0..8, &Device::flex()).float().reshape([1, 2, 4]);
/// assert_eq!(burn_lean::global_avg_pool(x).try_into_vec_as::<f32>().unwrap(), [1.5, 5.5]);
/// ```
///
/// # Panics
///
/// Unless `x` has two to five axes.
pub fn global_avg_pool<const D: usize>(x: Tensor<D>) -> Tensor<2> {
    let (dims, [batch, channels, depth, height, width]) = (x.dims(), volume(&x.dims()));
    let positions = depth * height * width;
    let (x, source) = graph::split(x);
    let mean = match device::takes(&x) {
        true => cpu::sample_means(x),
        false => x.reshape([batch, channels, positions]).mean_dim(2).reshape([batch, channels]),
    };
    graph::attach(vec![source], mean, move |gradient| {
        // The count may be beyond f16.
        let dtype = gradient.dtype();
        let share = (widened(gradient) / positions as f64).cast(dtype);
        let share = share.reshape(of_rank::<_, D>([batch, channels, 1, 1, 1]));
        vec![Some(share.expand(dims).into_dispatch())]
    })
}
