//! What each op allocates, borrows and reuses. Each rule follows the backend's own code for that op.

mod conv;
mod flex;
mod gemm;
mod gpu;
pub mod lean;

pub use flex::Flex;
pub use gpu::Gpu;

use super::memory::{Memory, Tensor};
use burn::backend::flex::Layout;
use burn::tensor::{DType, Shape, Slice};
use burn_ir::{BaseOperationIr as Base, OperationIr, TensorIr};
use std::borrow::Cow;
use std::rc::Rc;

/// Makes a new row-major tensor.
pub type New<'a> = &'a dyn Fn(&TensorIr) -> Tensor;

pub trait Rules {
    /// An op that is neither a view nor a kernel of `burn-lean`. It owns its inputs.
    fn compute(
        &self,
        op: &OperationIr,
        inputs: Vec<Tensor>,
        out: &TensorIr,
        new: New,
    ) -> Vec<Tensor>;

    /// Every allocation is a multiple of this many bytes.
    fn alignment(&self) -> u64 {
        1
    }

    /// The recorded ops, as the ops that the backend runs.
    fn spell_out<'a>(&self, ops: &'a [OperationIr]) -> Cow<'a, [OperationIr]> {
        Cow::Borrowed(ops)
    }

    fn allocate(&self, memory: &Rc<Memory>, tensor: &TensorIr) -> Tensor {
        Tensor::new(memory, &tensor.shape, self.element_size(tensor.dtype))
    }

    fn element_size(&self, dtype: DType) -> u64 {
        element_size(dtype)
    }

    fn reshape(&self, tensor: &Tensor, dims: &[usize]) -> Tensor {
        tensor.reshaped(dims)
    }

    fn slice(&self, tensor: Tensor, slices: &[Slice], _dims: &[usize]) -> Tensor {
        tensor.view(|layout| layout.slice(slices).0)
    }

    /// How many of the first `ops` are fused into one kernel.
    fn fused_len(&self, _ops: &mut dyn Iterator<Item = &OperationIr>) -> usize {
        0
    }

    /// Runs a fused kernel, of which only `outputs` are stored.
    fn fuse(
        &self,
        memory: &Rc<Memory>,
        _kernel: &[&OperationIr],
        _inputs: Vec<(&TensorIr, Tensor)>,
        outputs: &[&TensorIr],
    ) -> Vec<Tensor> {
        outputs.iter().map(|out| self.allocate(memory, out)).collect()
    }

    fn apply(&self, op: &OperationIr, mut inputs: Vec<Tensor>, new: New) -> Vec<Tensor> {
        let Some(out) = op.outputs().next() else { return Vec::new() };
        let dims = &out.shape[..];
        let view = match base(op) {
            Some(Base::Reshape(_)) => self.reshape(&inputs[0], dims),
            Some(Base::SwapDims(swap)) => {
                inputs.remove(0).view(|layout| layout.transpose(swap.dim1, swap.dim2))
            }
            Some(Base::Permute(permute)) => {
                inputs.remove(0).view(|layout| layout.permute(&permute.axes))
            }
            Some(Base::Slice(slice)) => self.slice(inputs.remove(0), &slice.ranges, dims),
            Some(Base::Expand(_)) => inputs.remove(0).view(|layout| expanded(layout, dims)),
            Some(Base::Unfold(unfold)) => inputs.remove(0).view(|layout| {
                let mut strides = [layout.strides(), &[layout.strides()[unfold.dim]]].concat();
                strides[unfold.dim] *= unfold.step as isize;
                Layout::new(out.shape.clone(), strides, layout.start_offset())
            }),
            _ => return self.compute(op, inputs, out, new),
        };
        vec![view]
    }
}

/// A capture gives pooling 64-bit indices, where the backends keep 32-bit ones.
fn element_size(dtype: DType) -> u64 {
    if dtype == DType::I64 { 4 } else { dtype.size() as u64 }
}

fn base(op: &OperationIr) -> Option<&Base> {
    match op {
        OperationIr::BaseFloat(base) | OperationIr::BaseInt(base) | OperationIr::BaseBool(base) => {
            Some(base)
        }
        _ => None,
    }
}

fn expanded(layout: &Layout, dims: &[usize]) -> Layout {
    let added = dims.len() - layout.num_dims();
    let stride = |axis: usize| {
        axis.checked_sub(added)
            .filter(|own| layout.shape()[*own] == dims[axis])
            .map_or(0, |own| layout.strides()[own])
    };
    Layout::new(
        Shape::from(dims.to_vec()),
        (0..dims.len()).map(stride).collect(),
        layout.start_offset(),
    )
}

/// The first input of the output's shape and type that `is_writable`, or else a new tensor.
fn in_place_or_new(
    inputs: &[Tensor],
    out: &TensorIr,
    new: New,
    is_writable: impl Fn(&Tensor) -> bool,
) -> Tensor {
    let fits = |input: &&Tensor| {
        input.dims() == out.shape[..]
            && input.element_size == out.dtype.size() as u64
            && !out.dtype.is_bool()
    };
    inputs
        .iter()
        .filter(fits)
        .find(|input| input.is_unique() && is_writable(input))
        .cloned()
        .unwrap_or_else(|| new(out))
}
