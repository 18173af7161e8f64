//! Tensors whose rank is not part of their type.

use burn::backend::{Dispatch, DispatchTensor, TensorMetadata, ops::FloatTensorOps};
use burn::tensor::{DType, Slice, Tensor};
use std::ops::Range;

/// A tensor of any rank and kind, as kernels and Burn's backends take it.
pub(crate) type Raw = DispatchTensor;

/// A float tensor of any rank. Only those methods of `Tensor` apply that do not depend on the rank.
pub(crate) type DynTensor = Tensor<1>;

pub(crate) fn any_rank(raw: Raw) -> DynTensor {
    Tensor::from_dispatch(raw)
}

/// A kernel's inputs or outputs, where their number is fixed.
pub(crate) fn exactly<T, const N: usize>(tensors: Vec<T>) -> [T; N] {
    let count = tensors.len();
    tensors.try_into().unwrap_or_else(|_| panic!("expected {N} tensors, and got {count}"))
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

/// The tensor with one axis. That copies it unless it is stored row-major with no padding.
pub(crate) fn flat(x: DynTensor) -> Tensor<1> {
    let len = x.shape().num_elements();
    reshaped(x.into_dispatch(), &[len])
}

pub(crate) fn part(x: &Raw, ranges: impl Iterator<Item = Range<usize>>) -> Raw {
    Dispatch::float_slice(x.clone(), &Vec::from_iter(ranges.map(Slice::from)))
}

/// Casts half precision to `f32`, for a sum or an exponential.
pub(crate) fn widened<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if x.dtype().size() < size_of::<f32>() { x.cast(DType::F32) } else { x }
}

/// A tensor of this shape that takes no memory, for callers that read only the shape.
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
