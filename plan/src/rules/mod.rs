//! What each op allocates, uses as workspace and reuses. Each rule follows the backend's own code for that op.

mod conv;
mod flex;
mod gpu;
pub mod lean;

pub use flex::Flex;
pub use gpu::Gpu;

use super::memory::{Memory, Tensor};
use burn::backend::flex::Layout;
use burn::tensor::{DType, Shape, Slice};
use burn_ir::{BaseOperationIr as Base, FloatOperationIr as Float, OperationIr, TensorIr};
use burn_std::tensor::{MatmulTransformAction, MatmulTransformAnalysis, MatmulTransformPolicy};
use std::rc::Rc;

/// Makes a new row-major tensor.
pub type New<'a> = &'a dyn Fn(&TensorIr) -> Tensor;

pub trait Rules {
    /// An op that is neither a view nor a kernel of `burn-lean`. It owns its inputs.
    /// `None` if there is no rule for it.
    fn compute(
        &self,
        op: &OperationIr,
        inputs: Vec<Tensor>,
        out: &TensorIr,
        new: New,
    ) -> Option<Vec<Tensor>>;

    /// Whether the backend panics at this op.
    fn lacks(&self, _op: &OperationIr) -> bool {
        false
    }

    /// Every allocation is a multiple of this many bytes.
    fn alignment(&self) -> u64 {
        1
    }

    /// The simpler ops that the backend runs in place of this one, with new ids from `next_id`.
    fn spell_out(&self, _op: &OperationIr, _next_id: &mut u64) -> Option<Vec<OperationIr>> {
        None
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

    /// How many of the `earlier` ops, the latest first, run only after `op`.
    fn overtaken(
        &self,
        _op: &OperationIr,
        _earlier: &mut dyn Iterator<Item = &OperationIr>,
    ) -> usize {
        0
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

    fn apply(&self, op: &OperationIr, mut inputs: Vec<Tensor>, new: New) -> Option<Vec<Tensor>> {
        let Some(out) = op.outputs().next() else { return Some(Vec::new()) };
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
        Some(vec![view])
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

fn is_function_of_one(op: &Float) -> bool {
    use Float::*;
    matches!(
        op,
        Exp(_)
            | Log(_)
            | Log1p(_)
            | Erf(_)
            | Sqrt(_)
            | Recip(_)
            | Sin(_)
            | Cos(_)
            | Tanh(_)
            | Round(_)
            | Floor(_)
            | Ceil(_)
    )
}

/// Whether a linear layer runs as one matmul over all rows of its input.
fn merges_batches(x: &[usize], weight: &[usize]) -> bool {
    let [x, weight] = [x, weight].map(|dims| Shape::from(dims.to_vec()));
    let action =
        MatmulTransformPolicy::default().action(&MatmulTransformAnalysis::from_shapes(&x, &weight));
    matches!(action, MatmulTransformAction::MergeBatches { .. })
}
