//! The same filter as a matmul.

use crate::stock::{GiantFilter, STRIDE};
use burn::prelude::*;
use burn_meter::layer;

impl GiantFilter {
    pub fn forward_matmul(&self, signal: Tensor<3>) -> Tensor<3> {
        layer("conv", signal, |x| {
            let [_, channels, kernel] = self.conv.weight.dims();
            let positions = (x.dims()[2] - kernel) / STRIDE + 1;
            let windows: Tensor<2> = match x.dims()[2] == kernel {
                true => x.reshape([1, channels * kernel]),
                false => x
                    .unfold::<4, _>(2, kernel, STRIDE)
                    .swap_dims(1, 2)
                    .reshape([positions, channels * kernel]),
            };
            let product = windows.matmul(self.conv.weight.val().reshape([channels * kernel, 1]));
            let bias = self.conv.bias.iter().map(|bias| bias.val().unsqueeze());
            bias.fold(product.reshape([1, 1, positions]), Tensor::add)
        })
    }
}
