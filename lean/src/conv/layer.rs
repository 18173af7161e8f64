//! Reads Burn's convolution modules.

use super::Conv;
use crate::weight::dense;
use burn::nn::conv::{Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d};
use burn::nn::{PaddingConfig1d, PaddingConfig2d, PaddingConfig3d};
use burn::tensor::Tensor;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};

/// Burn's `Conv1d`, `Conv2d` or `Conv3d`, or the transposed form of one, whose input has rank `D`.
///
/// ```
/// use burn::{nn::conv::Conv2dConfig, prelude::*};
///
/// fn twice<const D: usize>(layer: &impl burn_lean::ConvLayer<D>, x: Tensor<D>) -> Tensor<D> {
///     burn_lean::conv(layer, burn_lean::conv(layer, x))
/// }
/// let layer = Conv2dConfig::new([2, 2], [3, 3]).init(&Device::flex());
/// assert_eq!(twice(&layer, Tensor::ones([1, 2, 9, 9], &Device::flex())).dims(), [1, 2, 5, 5]);
/// ```
pub trait ConvLayer<const D: usize>: Sealed<D> {}
impl<T: Sealed<D>, const D: usize> ConvLayer<D> for T {}

pub trait Sealed<const D: usize> {
    fn run(&self, conv: &Conv, x: Tensor<D>) -> Tensor<D>;
}

/// Burn's `Same` padding, which takes no account of dilation.
fn same<const N: usize>(
    input: &[usize],
    kernel: [usize; N],
    stride: [usize; N],
) -> [(usize, usize); N] {
    std::array::from_fn(|axis| {
        let len = input[2 + axis];
        let covered = len.div_ceil(stride[axis]).saturating_sub(1) * stride[axis] + kernel[axis];
        let total = covered.saturating_sub(len);
        (total / 2, total - total / 2)
    })
}

impl Sealed<3> for Conv1d {
    fn run(&self, conv: &Conv, x: Tensor<3>) -> Tensor<3> {
        let padding = match self.padding {
            PaddingConfig1d::Valid => [(0, 0)],
            PaddingConfig1d::Same => same(&x.dims(), [self.kernel_size], [self.stride]),
            PaddingConfig1d::Explicit(left, right) => [(left, right)],
        };
        let options =
            ConvOptions::new_with_padding([self.stride], padding, [self.dilation], self.groups);
        conv.apply(x, dense(&self.weight), self.bias.as_ref().map(dense), options)
    }
}

impl Sealed<4> for Conv2d {
    fn run(&self, conv: &Conv, x: Tensor<4>) -> Tensor<4> {
        let padding = match self.padding {
            PaddingConfig2d::Valid => [(0, 0); 2],
            PaddingConfig2d::Same => same(&x.dims(), self.kernel_size, self.stride),
            PaddingConfig2d::Explicit(top, left, bottom, right) => [(top, bottom), (left, right)],
        };
        let options =
            ConvOptions::new_with_padding(self.stride, padding, self.dilation, self.groups);
        conv.apply(x, dense(&self.weight), self.bias.as_ref().map(dense), options)
    }
}

impl Sealed<5> for Conv3d {
    fn run(&self, conv: &Conv, x: Tensor<5>) -> Tensor<5> {
        let padding = match self.padding {
            PaddingConfig3d::Valid => [(0, 0); 3],
            PaddingConfig3d::Same => same(&x.dims(), self.kernel_size, self.stride),
            PaddingConfig3d::Explicit(depth, height, width) => {
                [depth, height, width].map(|p| (p, p))
            }
        };
        let options =
            ConvOptions::new_with_padding(self.stride, padding, self.dilation, self.groups);
        conv.apply(x, dense(&self.weight), self.bias.as_ref().map(dense), options)
    }
}

impl Sealed<3> for ConvTranspose1d {
    fn run(&self, conv: &Conv, x: Tensor<3>) -> Tensor<3> {
        let Self { stride, padding, padding_out, dilation, groups, .. } = *self;
        let options =
            ConvTransposeOptions::new([stride], [padding], [padding_out], [dilation], groups);
        conv.apply_transposed(x, dense(&self.weight), self.bias.as_ref().map(dense), options)
    }
}

macro_rules! transposed {
    ($($layer:ty: $rank:literal),*) => {$(
        impl Sealed<$rank> for $layer {
            fn run(&self, conv: &Conv, x: Tensor<$rank>) -> Tensor<$rank> {
                let Self { stride, padding, padding_out, dilation, groups, .. } = *self;
                let options = ConvTransposeOptions::new(stride, padding, padding_out, dilation, groups);
                conv.apply_transposed(x, dense(&self.weight), self.bias.as_ref().map(dense), options)
            }
        }
    )*};
}
transposed!(ConvTranspose2d: 4, ConvTranspose3d: 5);
