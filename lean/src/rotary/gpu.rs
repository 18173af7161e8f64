//! The GPU kernel of rotary positions.

#[cfg(feature = "cubecl")]
use crate::device::gpu::prelude::{CubeTensor, Target, Views, element_type};
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use burn::backend::TensorMetadata;

/// Takes the tensor, and perhaps the rates. It reads once and writes once, and computes the angles where it needs them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    /// Half of a head's width.
    pub half: usize,
    pub decay: f32,
    /// 1, or −1 to turn a gradient back.
    pub direction: f32,
}

impl GpuKernel for Turn {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Output { overwrites: vec![0], ..Output::new(&inputs[0].shape(), Storage::RowMajor) }.into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (x, dims) = (&inputs[0], inputs[0].shape());
        let (y, views) = (
            Target::over(&[x], 0, Storage::RowMajor),
            Views::new(Storage::RowMajor, self.half, [x]),
        );
        let (blocks, threads) = views.grid(dims.num_elements() / 2);
        kernels::lean_rotary::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(x),
            views.of_target(&y),
            views.of_all(inputs.get(1)),
            dims[1],
            dims[2] / views.vector_size,
            self.half / views.vector_size,
            self.decay,
            self.direction,
            element_type(x),
        );
        vec![y.tensor]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;

    /// A thread has one vector of each half of a head. `width` and `half` count vectors.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_rotary<F: Float, N: Size>(
        x: LinearView<'_, Vector<F, N>>,
        mut y: LinearViewMut<'_, Vector<F, N>>,
        rates: Sequence<LinearView<'_, f32>>,
        tokens: usize,
        width: usize,
        half: usize,
        decay: f32,
        direction: f32,
        #[define(F)] _dtype: ElemType,
    ) {
        let column = ABSOLUTE_POS % half;
        let at = 2 * ABSOLUTE_POS - column;
        if y.is_in_bounds(at) {
            let position = f32::cast_from(at / width % tokens) * direction;
            let mut angles = Vector::<f32, N>::zeroed();
            #[unroll]
            for lane in 0..N::value() {
                let pair = column * N::value() + lane;
                let rate = if comptime!(rates.len() > 0) {
                    rates[0].read(pair)
                } else {
                    (f32::cast_from(pair) * decay).exp()
                };
                angles.insert(lane, position * rate);
            }
            let (cos, sin) = (angles.cos(), angles.sin());
            let (a, b) = (
                Vector::<f32, N>::cast_from(x.read(at)),
                Vector::<f32, N>::cast_from(x.read(at + half)),
            );
            y.write(at, Vector::cast_from(a * cos - b * sin));
            y.write(at + half, Vector::cast_from(b * cos + a * sin));
        }
    }
}
