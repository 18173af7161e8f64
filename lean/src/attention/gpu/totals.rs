//! Adds up the blocks' gradients of the keys or the values, in `f32`.

#[cfg(feature = "cubecl")]
use crate::device::gpu::{prelude::CubeTensor, views};
use crate::device::{self, GpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, widened};
use burn::backend::TensorMetadata;
use burn::tensor::{DType, Tensor};
use std::ops::Range;

/// Adds `part` to these `rows` of a total that has `count` of them.
pub(super) fn add(
    total: Option<Tensor<4>>,
    count: usize,
    rows: &Range<usize>,
    part: Tensor<4>,
) -> Tensor<4> {
    let [batch, heads, _, width] = part.dims();
    let total = match total {
        None if rows.len() == count => return part,
        None => device::once_allocated(Tensor::zeros(
            [batch, heads, count, width],
            (&part.device(), DType::F32),
        )),
        Some(total) => widened(total),
    };
    Tensor::from_dispatch(
        AddRows { first: rows.start }.launch_one([total, part].map(Tensor::into_dispatch)),
    )
}

/// Takes the total and the part. It reads the part and its rows of the total once, and writes those rows.
#[derive(Clone, Copy, Debug)]
struct AddRows {
    first: usize,
}

impl GpuKernel for AddRows {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Output { overwrites: vec![0], ..Output::new(&inputs[0].shape(), Storage::RowMajor) }.into()
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [total, part] = crate::raw::exactly(inputs);
        let (total, dims) = (views::writable(total), part.shape());
        let views = views::Views::new(Storage::RowMajor, dims[3], [&total, &part]);
        let ((blocks, threads), vectors) =
            (views.grid(dims.num_elements()), dims[3] / views.vector_size);
        kernels::lean_add_rows::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(&total),
            views.of(&part),
            total.shape()[2] * vectors,
            dims[2] * vectors,
            self.first * vectors,
            views::element_type(&part),
        );
        vec![total]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;

    /// The lengths are those of one head, in vectors.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_add_rows<F: Float, N: Size>(
        mut total: LinearViewMut<'_, Vector<f32, N>>,
        part: LinearView<'_, Vector<F, N>>,
        total_len: usize,
        part_len: usize,
        offset: usize,
        #[define(F)] _dtype: ElemType,
    ) {
        if part.is_in_bounds(ABSOLUTE_POS) {
            let at = ABSOLUTE_POS / part_len * total_len + offset + ABSOLUTE_POS % part_len;
            let sum = total.read(at) + Vector::cast_from(part.read(ABSOLUTE_POS));
            total.write(at, sum);
        }
    }
}
