//! Pooling over three axes, and the global average.

mod cpu;
mod portable;

use crate::cpu::half;
use crate::device::{CpuKernel, Implementation, Kernels, select};
use crate::fused::{Fused, Window};
use crate::graph;
use crate::raw::widened;
use crate::shape::{of_rank, volume};
use burn::tensor::Tensor;

const GLOBAL_AVERAGE: Kernels = Kernels::cpu_only("a global average pool");

/// The maximum of each window. It saves only its input for the backward pass, and its footprint is
/// that of [`Fused`].
///
/// # Shapes
///
/// `[batch, channels, depth, height, width]`. Each spatial axis becomes `(size + 2 · padding − kernel) / stride + 1`.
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

/// The mean of each window, where padding counts as zeros. It saves nothing for the backward pass. Its
/// workspace is one tensor that is pooled over height and width only.
///
/// # Shapes
///
/// As for [`max_pool3d`].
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
    graph::attach(vec![source], portable::avg_pool3d(window, x), move |gradient| {
        vec![Some(portable::avg_pool3d_backward(window, input, gradient).into_dispatch())]
    })
}

/// The mean over all spatial axes. It saves nothing and needs no workspace, whether the input is
/// stored row-major or channels-last.
///
/// # Shapes
///
/// - x: `[batch, channels, ..]`
/// - output: `[batch, channels]`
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
    let dtype = x.dtype();
    let mean = match select(&GLOBAL_AVERAGE, &x) {
        Implementation::Cpu => half::cast(
            Tensor::from_dispatch(cpu::GlobalAverage.launch_one([x.into_dispatch()])),
            dtype,
        ),
        _ => x.reshape([batch, channels, positions]).mean_dim(2).reshape([batch, channels]),
    };
    graph::attach(vec![source], mean, move |gradient| {
        // The number of positions may overflow f16.
        let share = (widened(gradient) / positions as f64).cast(dtype);
        let share = share.reshape(of_rank::<_, D>([batch, channels, 1, 1, 1]));
        vec![Some(share.expand(dims).into_dispatch())]
    })
}
