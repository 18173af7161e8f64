//! Pooling over one to three axes, from Burn's 2D ops.

use crate::{Fused, cpu, graph};
use burn::tensor::Tensor;
use burn::tensor::module::{avg_pool2d, avg_pool2d_backward, max_pool2d};
use burn::tensor::ops::{AvgPoolOptions, MaxPoolOptions};

/// A pooling window over depth, height and width. Axes that a tensor lacks have size 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    pub kernel: [usize; 3],
    pub stride: [usize; 3],
    pub padding: [usize; 3],
}

/// The last three of `values`, with `fill` in front where there are fewer.
pub(crate) fn three<T: Copy>(values: &[T], fill: T) -> [T; 3] {
    std::array::from_fn(|axis| (values.len() + axis).checked_sub(3).map_or(fill, |at| values[at]))
}

/// `[batch, channels, depth, height, width]` of a tensor with up to three spatial axes.
pub(crate) fn volume(dims: &[usize]) -> [usize; 5] {
    assert!(
        (2..=5).contains(&dims.len()),
        "expected batch, channels and up to 3 more axes: {dims:?}"
    );
    let [depth, height, width] = three(&dims[2..], 1);
    [dims[0], dims[1], depth, height, width]
}

/// The inverse of [`volume`].
pub(crate) fn of_rank<T: Copy, const D: usize>(volume: [T; 5]) -> [T; D] {
    std::array::from_fn(|axis| volume[if axis < 2 { axis } else { axis + 5 - D }])
}

impl Window {
    pub const NONE: Self = Self { kernel: [1; 3], stride: [1; 3], padding: [0; 3] };

    pub fn new(kernel: &[usize], stride: &[usize], padding: &[usize]) -> Self {
        let window =
            Self { kernel: three(kernel, 1), stride: three(stride, 1), padding: three(padding, 0) };
        let is_valid =
            |a: usize| window.stride[a] > 0 && window.kernel[a] >= (2 * window.padding[a]).max(1);
        assert!(
            (0..3).all(is_valid),
            "sizes must be positive, and padding at most half the kernel: {window:?}"
        );
        window
    }

    pub fn output(&self, input: [usize; 5]) -> [usize; 5] {
        let mut output = input;
        for axis in 0..3 {
            let room = (input[2 + axis] + 2 * self.padding[axis]).checked_sub(self.kernel[axis]);
            let room =
                room.unwrap_or_else(|| panic!("{self:?} is larger than its input {input:?}"));
            output[2 + axis] = room / self.stride[axis] + 1;
        }
        output
    }

    /// Pooling is separable: first within each plane, then across the planes. Gives each stage's
    /// input shape and its kernel, stride and padding, and leaves out a stage that does nothing.
    fn stages(&self, input: [usize; 5]) -> Vec<([usize; 4], [[usize; 2]; 3])> {
        let ([batch, channels, depth, height, width], output) = (input, self.output(input));
        let Self { kernel: k, stride: s, padding: p } = *self;
        let within = [[k[1], k[2]], [s[1], s[2]], [p[1], p[2]]];
        let across = [[k[0], 1], [s[0], 1], [p[0], 0]];
        let stages = [
            ([batch, channels * depth, height, width], within),
            ([batch, channels, depth, output[3] * output[4]], across),
        ];
        stages.into_iter().filter(|(_, stage)| *stage != [[1, 1], [1, 1], [0, 0]]).collect()
    }

    /// Max-pools with Burn's own ops.
    pub fn max<const D: usize>(&self, mut x: Tensor<D>) -> Tensor<D> {
        let input = volume(&x.dims());
        for (shape, [kernel, stride, padding]) in self.stages(input) {
            let options = MaxPoolOptions::new(kernel).with_stride(stride).with_padding(padding);
            let pooled = max_pool2d(x.reshape(shape), options);
            let mut flat = [1; D];
            flat[0] = pooled.shape().num_elements();
            x = pooled.reshape(flat);
        }
        x.reshape(of_rank::<_, D>(self.output(input)))
    }
}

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
            let x = crate::conv::shaped(shape, &gradient);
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
/// It keeps and borrows nothing, and reads a channels-last tensor without rearranging it.
///
/// ```
/// use burn::prelude::*;
///
/// let x = Tensor::<1, Int>::arange(0..8, &Device::flex()).float().reshape([1, 2, 4]);
/// assert_eq!(burn_lean::global_avg_pool(x).try_into_vec_as::<f32>().unwrap(), [1.5, 5.5]);
/// ```
pub fn global_avg_pool<const D: usize>(x: Tensor<D>) -> Tensor<2> {
    let (dims, [batch, channels, depth, height, width]) = (x.dims(), volume(&x.dims()));
    let positions = depth * height * width;
    let (x, source) = graph::split(x);
    let mean = match cpu::takes(&x) {
        true => cpu::fused::sample_means(cpu::channels_last(x)),
        false => x.reshape([batch, channels, positions]).mean_dim(2).reshape([batch, channels]),
    };
    graph::attach(vec![source], mean, move |gradient| {
        let share =
            (gradient / positions as f64).reshape(of_rank::<_, D>([batch, channels, 1, 1, 1]));
        vec![Some(share.expand(dims).into_dispatch())]
    })
}
