//! Dropout whose mask is computed again from a key.

use super::ApplyMask;
#[cfg(feature = "cubecl")]
use crate::device::gpu::{prelude::CubeTensor, random, views};
use crate::device::{GpuKernel, Needs};
use crate::raw::{DynTensor, Raw, any_rank};
use crate::recompute::draw_key;
use burn::backend::TensorMetadata;
use burn::tensor::Tensor;

pub(super) fn draw_mask(rate: f64, x: &DynTensor) -> ApplyMask {
    let key = draw_key(&x.device());
    Box::new(move |values| {
        any_rank(Masking { rate }.launch_one([values, key.clone()].map(Tensor::into_dispatch)))
    })
}

/// Takes the values and the key. It reads once and writes once.
#[derive(Clone, Copy, Debug)]
struct Masking {
    rate: f64,
}

impl GpuKernel for Masking {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Needs::rewriting(0, &inputs[0].shape(), &[])
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (x, key, dims) = (&inputs[0], &inputs[1], inputs[0].shape());
        let (order, len) = (views::order_of(x), dims.num_elements());
        let is_by_channel = order == crate::device::Storage::ChannelsLast;
        let (channels, positions) =
            if is_by_channel { (dims[1], len / dims[0] / dims[1]) } else { (len, 1) };
        let (y, views) =
            (views::Target::over(&[x], 0, order), views::Views::new(order, channels, [x]));
        let (blocks, threads) = views.grid(len);
        kernels::lean_dropout::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of(key),
            views.of_target(&y),
            random::rate(self.rate),
            channels,
            positions,
            is_by_channel,
            views::element_type(x),
        );
        vec![y.tensor]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::random::{Rate, mask};

    /// The mask goes by an element's place in row-major order, since the gradient may be stored otherwise than the input.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_dropout<F: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        key: LinearView<'_, f32>,
        mut y: LinearViewMut<'_, Vector<F, N>>,
        rate: Rate,
        channels: usize,
        positions: usize,
        #[comptime] is_by_channel: bool,
        #[define(F)] _dtype: ElemType,
    ) {
        if y.is_in_bounds(ABSOLUTE_POS) {
            let mut place = ABSOLUTE_POS * N::value();
            if is_by_channel {
                let (row, channel) = (place / channels, place % channels);
                place = (row / positions * channels + channel) * positions + row % positions;
            }
            let values = Vector::<f32, N>::cast_from(x.read(ABSOLUTE_POS));
            y.write(
                ABSOLUTE_POS,
                Vector::cast_from(mask(&key, &rate, 0u32).apply(values, place, positions)),
            );
        }
    }
}
