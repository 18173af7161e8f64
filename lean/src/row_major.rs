//! Stores a GPU's tensor and its gradient row-major. Unlike a reshape, this leaves fusion no choice of layout.

#[cfg(feature = "cubecl")]
use crate::device::gpu::{prelude::CubeTensor, views};
use crate::device::{Access, GpuKernel, Needs, Output, Storage};
use crate::graph;
use crate::raw::Raw;
use burn::backend::TensorMetadata;
use burn::tensor::Tensor;

pub(crate) fn stored_row_major<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    let stored = |x: Tensor<D>| RowMajor.launch_one([x.into_dispatch()]);
    let (x, source) = graph::split(x);
    let y = Tensor::from_dispatch(stored(x));
    graph::attach(vec![source], y, move |gradient| vec![Some(stored(gradient))])
}

/// It copies only a tensor that is stored otherwise.
#[derive(Clone, Copy, Debug)]
struct RowMajor;

impl GpuKernel for RowMajor {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let output =
            Output { only_rearranges: true, ..Output::new(&inputs[0].shape(), Storage::AsFirst) };
        Needs { access: vec![Access::PaddedRows], ..output.into() }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, mut inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let strides = inputs[0].meta.strides();
        let is_in_order = strides.is_sorted_by(|a, b| a >= b) && strides.last() == Some(&1);
        // CUDA pads the rows of most tensors, which is no reason to copy them.
        if is_in_order && !inputs[0].is_contiguous() {
            return inputs;
        }
        let x = burn_cubecl::kernel::into_contiguous(inputs.remove(0));
        // An axis of size 1 keeps whatever stride it had, and Burn's reductions sort the axes by stride.
        let dims = x.shape().to_vec();
        let strides = burn_std::tensor::contiguous_strides(&dims).to_vec();
        vec![views::restrided(&x, dims, strides)]
    }
}
