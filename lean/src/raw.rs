//! Tensors whose rank is not part of their type.

use burn::backend::DispatchTensor;
use burn::tensor::Tensor;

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

/// Stands in where a backward kernel reads only a tensor's shape.
pub(crate) fn shaped<const D: usize>(shape: [usize; D], like: &Tensor<D>) -> Tensor<D> {
    Tensor::<D>::empty([1; D], (&like.device(), like.dtype())).expand(shape)
}
