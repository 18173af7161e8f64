//! Dropout whose mask is generated again from a seed.

use super::ApplyMask;
use crate::cpu::flat::{Flat, PIECE, rewriting};
use crate::cpu::math::Mask;
use crate::cpu::vector::vectorized;
use crate::cpu::view::channels_last;
use crate::device::{self, Access, CpuKernel, Needs};
use crate::raw::{DynTensor, Raw, any_rank, exactly};
use burn::backend::TensorMetadata;

pub(super) fn draw_mask(rate: f64, x: &DynTensor) -> ApplyMask {
    let mask = Mask { seed: device::draw_seed(&x.device()), rate };
    // The mask follows the order of storage, so both passes must use the same order. For images that
    // is the order of a convolution's output.
    let is_image = matches!(x.shape().len(), 4 | 5);
    Box::new(move |values| {
        let values = if is_image { channels_last(values) } else { values };
        any_rank(Masking { mask, is_image }.launch_one([values.into_dispatch()]))
    })
}

struct Masking {
    mask: Mask,
    is_image: bool,
}

impl CpuKernel for Masking {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let access = if self.is_image { Access::Packed } else { Access::RowMajor };
        rewriting(0, &inputs[0].shape(), &[access], inputs[0].dtype())
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [values] = exactly(inputs);
        let values = if self.is_image { Flat::packed(values) } else { Flat::row_major(values) };
        vec![values.rewrite(PIECE, |start, values| apply_mask(self.mask, start / PIECE, values))]
    }
}

vectorized! {
    fn apply_mask<'a, S>(_simd, mask: Mask, piece: usize, values: &'a mut [f32]) {
        mask.apply(piece, values);
    }
}
