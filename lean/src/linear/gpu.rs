//! The backend's matmul into a result whose rows are not padded. CUDA would store a row of 130 floats as 256.

#[cfg(feature = "cubecl")]
use crate::device::gpu::prelude::{CubeTensor, Views, allocate, element_type};
use crate::device::gpu::{assert_one_type, padded_row};
use crate::device::{Access, GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use burn::backend::TensorMetadata;
use burn::tensor::Tensor;

/// Whether rows as long as this axis of `x` would get much padding. Other products are left to Burn's own op, into which
/// fusion can fold the ops that follow.
pub(super) fn would_be_padded<const D: usize>(x: &Tensor<D>, axis: usize) -> bool {
    let bytes = x.dims()[axis] * x.dtype().size();
    x.dims()[axis] > 1 && padded_row(bytes) > bytes + bytes / 16
}

pub(super) fn unpadded<const D: usize>(
    left: Tensor<D>,
    right: Tensor<D>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    let inputs =
        [left, right].map(Tensor::into_dispatch).into_iter().chain(bias.map(Tensor::into_dispatch));
    Tensor::from_dispatch(Matmul.launch_one(inputs))
}

/// `left.matmul(right)` for operands with the same batch axes.
pub(crate) fn product(left: Tensor<4>, right: Tensor<4>) -> Tensor<4> {
    if would_be_padded(&right, 3) { unpadded(left, right, None) } else { left.matmul(right) }
}

/// Takes both operands and perhaps a bias, which a second launch adds in place.
#[derive(Clone, Copy, Debug)]
struct Matmul;

fn output(left: &[usize], right: &[usize]) -> Vec<usize> {
    [&left[..left.len() - 1], &right[right.len() - 1..]].concat()
}

impl GpuKernel for Matmul {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        assert_one_type(inputs);
        let output =
            Output::new(&output(&inputs[0].shape(), &inputs[1].shape()), Storage::RowMajor);
        Needs { access: vec![Access::NotBroadcast; 2], ..output.into() }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};
        let (left, right) = (inputs[0].clone(), inputs[1].clone());
        let (dtype, y) = (
            left.dtype,
            allocate(&left, &output(&left.shape(), &right.shape()), left.dtype, Storage::RowMajor),
        );
        let y = matmul(left, right, Some(y), MatmulStrategy::default(), dtype)
            .expect("the backend has a matmul for every shape");
        if let Some(bias) = inputs.get(2) {
            let views = Views::new(Storage::RowMajor, bias.meta.num_elements(), [&y, bias]);
            let (blocks, threads) = views.grid(y.meta.num_elements());
            kernels::lean_add_bias::launch(
                &views.client,
                blocks,
                threads,
                views.address_type,
                views.vector_size,
                views.of(&y),
                views.of(bias),
                element_type(bias),
            );
        }
        vec![y]
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;

    /// It reads and writes `y` once.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_add_bias<F: Float, N: Size>(
        mut y: LinearViewMut<'_, Vector<F, N>>,
        bias: LinearView<'_, Vector<F, N>>,
        #[define(F)] _dtype: ElemType,
    ) {
        if y.is_in_bounds(ABSOLUTE_POS) {
            let sum = y.read(ABSOLUTE_POS) + bias.read(ABSOLUTE_POS % bias.shape());
            y.write(ABSOLUTE_POS, sum);
        }
    }
}
