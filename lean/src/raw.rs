//! Tensors whose rank is not part of their type.

use burn::backend::{Dispatch, DispatchTensor, TensorMetadata, ops::FloatTensorOps};
use burn::tensor::{DType, Slice, Tensor};
use std::ops::Range;

/// A float tensor of any rank.
pub(crate) type Raw = DispatchTensor;

/// For the tensor methods that do not depend on the rank.
pub(crate) fn any_rank(raw: Raw) -> Tensor<1> {
    Tensor::from_dispatch(raw)
}

pub(crate) fn is_tracked(raw: &Raw) -> bool {
    any_rank(raw.clone()).is_tracked()
}

/// A gradient for each input or output; `None` where there is none.
pub(crate) type Flow = Vec<Option<Raw>>;

pub(crate) fn reshaped<const D: usize>(raw: Raw, dims: &[usize]) -> Tensor<D> {
    Tensor::from_dispatch(if raw.shape()[..] == *dims {
        raw
    } else {
        Dispatch::float_reshape(raw, dims.to_vec().into())
    })
}

pub(crate) fn part(x: &Raw, ranges: impl Iterator<Item = Range<usize>>) -> Raw {
    Dispatch::float_slice(x.clone(), &Vec::from_iter(ranges.map(Slice::from)))
}

/// In `f32` if it is in half precision, for a sum or an exponential.
pub(crate) fn widened<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if x.dtype().size() < size_of::<f32>() { x.cast(DType::F32) } else { x }
}

/// Stands in where only a tensor's shape is read.
pub(crate) fn placeholder<const D: usize>(dims: &[usize], like: &Tensor<D>) -> Raw {
    let one = Dispatch::float_empty(
        vec![1; dims.len()].into(),
        like.device().as_dispatch(),
        like.dtype().into(),
    );
    Dispatch::float_expand(one, dims.to_vec().into())
}

pub(crate) fn shaped<const D: usize>(dims: [usize; D], like: &Tensor<D>) -> Tensor<D> {
    Tensor::from_dispatch(placeholder(&dims, like))
}
