//! The input's gradient of a 3D convolution with a stride or uneven padding. Burn's kernel for it is a direct one too, but
//! gives zeros where a filter is shorter than its stride.

use crate::conv::geometry::Geometry;
use crate::device::gpu::assert_one_type;
#[cfg(feature = "cubecl")]
use crate::device::gpu::{prelude::CubeTensor, views, windows::extent};
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;

/// Takes the output's gradient and the weight. It reads both once from memory and many times from cache, and writes once.
#[derive(Clone, Copy, Debug)]
pub(super) struct InputGradient(pub Geometry);

impl GpuKernel for InputGradient {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(inputs);
        Output::new(&self.0.dims(self.0.input()), Storage::ChannelsLast).into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (geometry, gradient, weight) = (self.0, &inputs[0], &inputs[1]);
        let of_x = views::allocate(
            gradient,
            &geometry.dims(geometry.input()),
            gradient.dtype,
            Storage::ChannelsLast,
        );
        let [outputs, group_inputs, ..] = geometry.weight();
        let views = views::Views::new(Storage::ChannelsLast, group_inputs, [&of_x]);
        let (blocks, threads) = views.grid(of_x.meta.num_elements());
        kernels::lean_input_gradient::launch(
            &views.client,
            blocks,
            threads,
            views::Views::new(Storage::ChannelsLast, 1, [gradient, weight, &of_x]).address_type,
            views.vector_size,
            views.of(gradient),
            views.of(weight),
            views.of(&of_x),
            extent(geometry.input()),
            extent(geometry.output()),
            geometry.groups,
            group_inputs,
            outputs / geometry.groups,
            geometry.window(),
            views::element_type(gradient),
        );
        vec![of_x]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::windows::{Extent, Taps, over_tap};

    /// `inputs` and `outputs` are the channels of one group. A thread has a vector of input channels at one position.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_input_gradient<F: Float, N: Size>(
        gradient: LinearView<'_, F>,
        weight: LinearView<'_, F>,
        mut of_x: LinearViewMut<'_, Vector<F, N>>,
        input: Extent,
        output: Extent,
        groups: usize,
        inputs: usize,
        outputs: usize,
        #[comptime] taps: Taps,
        #[define(F)] _dtype: ElemType,
    ) {
        if of_x.is_in_bounds(ABSOLUTE_POS) {
            let (first, count) = (ABSOLUTE_POS * N::value(), comptime!(taps.count()));
            let (at, group) = (input.position(first / inputs / groups), first / inputs % groups);
            let mut sum = Vector::<f32, N>::zeroed();
            for tap in 0..count {
                let (is_inside, row) = over_tap(&output, &at, tap, taps);
                if is_inside {
                    for channel in group * outputs..(group + 1) * outputs {
                        let start = (channel * count + tap) * inputs + first % inputs;
                        let mut filter = Vector::<f32, N>::zeroed();
                        #[unroll]
                        for lane in 0..N::value() {
                            filter.insert(lane, f32::cast_from(weight.read(start + lane)));
                        }
                        sum += filter
                            * Vector::new(f32::cast_from(
                                gradient.read(row * groups * outputs + channel),
                            ));
                    }
                }
            }
            of_x.write(ABSOLUTE_POS, Vector::cast_from(sum));
        }
    }
}
