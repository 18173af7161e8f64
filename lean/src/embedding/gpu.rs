//! The GPU kernels of an embedding's gradient.
//!
//! The first links the tokens that looked up the same row into a list. In the second, each row of the table adds up its
//! list. So no float is added atomically, which not every GPU can do. A list's order can differ between runs, and with it
//! the sum's rounding.

#[cfg(feature = "cubecl")]
use crate::device::gpu::prelude::{CubeTensor, Views, allocate, element_type};
use crate::device::gpu::words;
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use burn::backend::TensorMetadata;

/// Takes a gradient for each token, and the tokens. It gives the gradient of `count` rows of the table. It reads each
/// token's gradient at most once, and writes each row once.
#[derive(Clone, Copy, Debug)]
pub(super) struct SumRows {
    pub first: usize,
    pub count: usize,
}

impl GpuKernel for SumRows {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let shape = inputs[0].shape();
        Needs {
            scratch: words(self.count + shape[0]),
            ..Output::new(&[self.count, shape[1]], Storage::RowMajor).into()
        }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        use burn::tensor::DType;
        let (gradient, tokens, shape) = (&inputs[0], &inputs[1], inputs[0].shape());
        let sums = allocate(gradient, &[self.count, shape[1]], gradient.dtype, Storage::RowMajor);
        let heads = burn_cubecl::ops::numeric::zeros(
            gradient.device.clone(),
            [self.count].into(),
            DType::U32,
        );
        let links = allocate(gradient, &[shape[0]], DType::U32, Storage::RowMajor);

        let views = Views::new(Storage::RowMajor, 1, [tokens]);
        let (blocks, threads) = views.grid(shape[0]);
        kernels::lean_link_tokens::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.of(tokens),
            heads.clone().into_tensor_arg(),
            views.of(&links),
            self.first,
            self.count,
            element_type(tokens),
        );
        let views = Views::new(Storage::RowMajor, shape[1], [gradient, &sums]);
        let (blocks, threads) = views.grid(self.count * shape[1]);
        kernels::lean_sum_rows::launch(
            &views.client,
            blocks,
            threads,
            views.address_type,
            views.vector_size,
            views.of(gradient),
            views.of(&heads),
            views.of(&links),
            views.of(&sums),
            shape[1] / views.vector_size,
            element_type(gradient),
        );
        vec![sums]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;

    /// A link is one more than a token's place, and 0 ends a list.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_link_tokens<I: Int>(
        tokens: LinearView<'_, I>,
        heads: &mut Tensor<Atomic<u32>>,
        mut links: LinearViewMut<'_, u32>,
        first: usize,
        count: usize,
        #[define(I)] _dtype: ElemType,
    ) {
        if links.is_in_bounds(ABSOLUTE_POS) {
            // A token before the block wraps around.
            let row = usize::cast_from(tokens.read(ABSOLUTE_POS)) - first;
            if row < count {
                links.write(ABSOLUTE_POS, heads[row].exchange(u32::cast_from(ABSOLUTE_POS) + 1));
            }
        }
    }

    #[cube(launch, address_type = "dynamic")]
    pub fn lean_sum_rows<F: Float, N: Size>(
        gradient: LinearView<'_, Vector<F, N>>,
        heads: LinearView<'_, u32>,
        links: LinearView<'_, u32>,
        mut sums: LinearViewMut<'_, Vector<F, N>>,
        vectors: usize,
        #[define(F)] _dtype: ElemType,
    ) {
        if sums.is_in_bounds(ABSOLUTE_POS) {
            let mut link = heads.read(ABSOLUTE_POS / vectors) as usize;
            let mut sum = Vector::<f32, N>::zeroed();
            while link > 0 {
                sum +=
                    Vector::cast_from(gradient.read((link - 1) * vectors + ABSOLUTE_POS % vectors));
                link = links.read(link - 1) as usize;
            }
            sums.write(ABSOLUTE_POS, Vector::cast_from(sum));
        }
    }
}
