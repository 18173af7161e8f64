//! The filters with which a convolution of the output's gradient gives the input's.

#[cfg(feature = "cubecl")]
use crate::device::gpu::prelude::{CubeTensor, Views, allocate, element_type};
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use burn::backend::TensorMetadata;

/// Reverses the taps, and swaps input and output channels within each group. It reads the weight once and writes it
/// channels-last, in place of the copy that the backend would make.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flip {
    pub groups: usize,
}

impl Flip {
    fn output(&self, weight: &[usize]) -> Vec<usize> {
        [&[weight[1] * self.groups, weight[0] / self.groups], &weight[2..]].concat()
    }
}

impl GpuKernel for Flip {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Output::new(&self.output(&inputs[0].shape()), Storage::ChannelsLast).into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (weight, dims) = (&inputs[0], inputs[0].shape());
        let flipped = allocate(weight, &self.output(&dims), weight.dtype, Storage::ChannelsLast);
        let views = Views::new(Storage::RowMajor, 1, [weight]);
        let (blocks, threads) = views.grid(dims.num_elements());
        kernels::lean_flip_filters::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.of(weight),
            Views::new(Storage::ChannelsLast, 1, [&flipped]).of(&flipped),
            dims[0] / self.groups,
            dims[1],
            dims[2..].iter().product(),
            element_type(weight),
        );
        vec![flipped]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;

    /// `outputs` and `inputs` are the channels of one group of `weight`.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_flip_filters<F: Float>(
        weight: LinearView<'_, F>,
        mut flipped: LinearViewMut<'_, F>,
        outputs: usize,
        inputs: usize,
        taps: usize,
        #[define(F)] _dtype: ElemType,
    ) {
        if flipped.is_in_bounds(ABSOLUTE_POS) {
            let (output, tap, channel) = (
                ABSOLUTE_POS % outputs,
                ABSOLUTE_POS / outputs % taps,
                ABSOLUTE_POS / outputs / taps,
            );
            let filter = (channel / inputs * outputs + output) * inputs + channel % inputs;
            flipped.write(ABSOLUTE_POS, weight.read(filter * taps + taps - 1 - tap));
        }
    }
}
