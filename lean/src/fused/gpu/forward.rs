//! The forward pass of the fused op, once the norm's coefficients are known.

use super::form::Form;
use crate::device::gpu::assert_one_type;
#[cfg(feature = "cubecl")]
use crate::device::gpu::{prelude::CubeTensor, prelude::Target, views, windows::extent};
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::fused::window::Window;
use crate::raw::Raw;
use crate::shape::volume;
use burn::backend::TensorMetadata;

/// Takes the input, the coefficients if there is a norm, and perhaps a residual. It reads each once and writes once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forward(pub Form);

impl Forward {
    fn output(&self, input: &[usize]) -> Vec<usize> {
        let output = self.0.window.output(volume(input));
        [&output[..2], &output[7 - input.len()..]].concat()
    }

    fn first_residual(&self) -> usize {
        1 + usize::from(self.0.has_norm)
    }
}

impl GpuKernel for Forward {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(inputs[self.first_residual()..].iter().chain([&inputs[0]]));
        let overwrites = if self.0.window == Window::NONE { vec![0] } else { Vec::new() };
        Output {
            overwrites,
            ..Output::new(&self.output(&inputs[0].shape()), Storage::ChannelsLast)
        }
        .into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (x, dims) = (&inputs[0], self.output(&inputs[0].shape()));
        let y = match self.0.window == Window::NONE {
            true => Target::over(&[x], 0, Storage::ChannelsLast),
            false => views::allocate(x, &dims, x.dtype, Storage::ChannelsLast).into(),
        };
        let views =
            views::Views::new(Storage::ChannelsLast, dims[1], inputs.iter().chain([&y.tensor]));
        let (blocks, threads) = views.grid(dims.iter().product());
        kernels::lean_fused::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of_all(&inputs[1..self.first_residual()]),
            views.of_all(&inputs[self.first_residual()..]),
            views.of_target(&y),
            extent(volume(&x.shape())),
            extent(volume(&dims)),
            dims[1] / views.vector_size,
            self.0,
            views::element_type(x),
        );
        vec![y.tensor]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::activation::gpu::activated;
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::windows::Extent;
    use crate::fused::gpu::form::{Form, affine, choose};

    #[cube(launch, address_type = "dynamic")]
    pub fn lean_fused<F: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        coefficients: Sequence<LinearView<'_, Vector<f32, N>>>,
        residual: Sequence<LinearView<'_, Vector<F, N>>>,
        mut y: LinearViewMut<'_, Vector<F, N>>,
        input: Extent,
        output: Extent,
        vectors: usize,
        #[comptime] form: Form,
        #[define(F)] _dtype: ElemType,
    ) {
        if y.is_in_bounds(ABSOLUTE_POS) {
            let (at, column) = (output.position(ABSOLUTE_POS / vectors), ABSOLUTE_POS % vectors);
            let channel = if comptime!(form.grouping.is_per_sample) {
                at.sample * vectors + column
            } else {
                column
            };
            let mut result =
                choose(&x, &affine(&coefficients, channel), &input, &at, vectors, column, form)
                    .value;
            if comptime!(residual.len() > 0) {
                result += Vector::cast_from(residual[0].read(ABSOLUTE_POS));
            }
            if comptime!(form.activation.is_some()) {
                result = activated(result, comptime!(form.activation.expect("it is checked")));
            }
            y.write(ABSOLUTE_POS, Vector::cast_from(result));
        }
    }
}
