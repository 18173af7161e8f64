//! The GPU backends, without autotune.

mod fusion;
mod lower;
mod spatial;
mod storage;

use super::{New, Rules, base};
use crate::memory::{Memory, Tensor};
use burn::backend::flex::Layout;
use burn::tensor::{DType, Shape, Slice};
use burn_ir::{
    BaseOperationIr as Base, BoolOperationIr as Bool, FloatOperationIr as Float,
    NumericOperationIr as Numeric, OperationIr as Op, TensorIr,
};
use burn_std::tensor::{ReshapeAction, reshape_action};
use std::rc::Rc;

pub struct Gpu {
    is_fused: bool,
    /// The size of a boolean.
    mask_size: u64,
    /// Every buffer is a multiple of this many bytes, and so are the ends of a slice that shares one.
    alignment: u64,
    /// Whether a kernel that runs alone pads the last axis of its output.
    pads_rows: bool,
}

impl Gpu {
    pub fn wgpu(is_fused: bool) -> Self {
        Self { is_fused, mask_size: 4, alignment: 32, pads_rows: false }
    }

    pub fn cuda(is_fused: bool) -> Self {
        Self { is_fused, mask_size: 1, alignment: 512, pads_rows: true }
    }

    fn like(&self, like: &Tensor, dims: &[usize], order: &[usize]) -> Tensor {
        storage::allocate(like.memory(), dims, like.element_size, order, self.pads_rows)
    }

    fn row_major_like(&self, like: &Tensor, dims: &[usize]) -> Tensor {
        self.like(like, dims, &storage::row_major(dims.len()))
    }

    /// The first of `inputs` that can take the result.
    fn reusable(&self, inputs: &[Tensor], out: &TensorIr) -> Option<Tensor> {
        let size = self.element_size(out.dtype);
        let fits = |input: &&Tensor| input.dims() == out.shape[..] && input.element_size == size;
        inputs.iter().filter(fits).find(|input| storage::is_writable(input)).cloned()
    }

    fn in_their_order(&self, inputs: &[Tensor], out: &TensorIr) -> Tensor {
        let voters = inputs.iter().filter(|input| input.dims() == out.shape[..]);
        let order = storage::favourite_order(voters, out.shape.len());
        let size = self.element_size(out.dtype);
        storage::allocate(inputs[0].memory(), &out.shape, size, &order, self.pads_rows)
    }

    /// A matmul copies an operand whose batch axes are mixed with those of its matrices.
    fn as_matrices(&self, operand: Tensor) -> Tensor {
        let strides = storage::strides(&operand);
        let (batch, matrix) = strides.split_at(strides.len() - 2);
        let is_mixed =
            batch.iter().any(|outer| *outer > 0 && matrix.iter().any(|inner| inner > outer));
        if is_mixed || matrix.contains(&0) {
            self.row_major_like(&operand, &operand.dims())
        } else {
            operand
        }
    }

    /// Attention outside autodiff. Autotune may choose a kernel that stores no scores, or this one.
    fn attend(&self, inputs: Vec<Tensor>, is_causal: bool, dims: &[usize]) -> Tensor {
        let [queries, keys] = [0, 1].map(|at| inputs[at].dims()[2]);
        let scores = self.row_major_like(&inputs[0], &[dims[0], dims[1], queries, keys]);
        let mut inputs = inputs.into_iter();
        drop(Vec::from_iter(inputs.by_ref().take(2).map(|operand| self.as_matrices(operand))));
        drop(is_causal.then(|| Tensor::new(scores.memory(), &[queries, keys], self.mask_size)));
        let output = self.row_major_like(&scores, dims);
        drop(inputs.next().map(|values| self.as_matrices(values)));
        output
    }

    /// One axis at a time, the shortest first.
    fn reduce_all(&self, tensor: Tensor) -> Tensor {
        let mut axes = storage::row_major(tensor.rank());
        axes.sort_by_key(|axis| tensor.dims()[*axis]);
        let reduce = |tensor: Tensor, axis: usize| {
            let mut dims = tensor.dims();
            dims[axis] = 1;
            tensor.like(&dims)
        };
        axes.into_iter().fold(tensor, reduce).reshaped(&[1])
    }
}

impl Rules for Gpu {
    fn lacks(&self, op: &Op) -> bool {
        matches!(op, Op::Module(burn_ir::ModuleOperationIr::InterpolateBackward(resize))
            if resize.options.mode != burn_ir::InterpolateModeIr::Nearest)
    }

    fn alignment(&self) -> u64 {
        self.alignment
    }

    fn spell_out(&self, op: &Op, next_id: &mut u64) -> Option<Vec<Op>> {
        lower::lower(op, next_id)
    }

    fn allocate(&self, memory: &Rc<Memory>, tensor: &TensorIr) -> Tensor {
        let (order, size) =
            (storage::row_major(tensor.shape.len()), self.element_size(tensor.dtype));
        storage::allocate(memory, &tensor.shape, size, &order, self.pads_rows)
    }

    fn element_size(&self, dtype: DType) -> u64 {
        if dtype.is_bool() { self.mask_size } else { super::element_size(dtype) }
    }

    fn reshape(&self, tensor: &Tensor, dims: &[usize]) -> Tensor {
        let (layout, shape) = (&tensor.layout, Shape::from(dims.to_vec()));
        match reshape_action(layout.shape(), &storage::strides(tensor).into(), &shape) {
            ReshapeAction::NoChange => tensor.clone(),
            ReshapeAction::Recompute => self.row_major_like(tensor, dims),
            ReshapeAction::UpdateStrides { strides } => tensor.clone().view(|_| {
                let strides = strides.iter().map(|stride| *stride as isize).collect();
                Layout::new(shape, strides, layout.start_offset())
            }),
        }
    }

    fn slice(&self, tensor: Tensor, slices: &[Slice], dims: &[usize]) -> Tensor {
        let (mut before, mut after) = (0, 0);
        let axes = tensor.dims().into_iter().zip(storage::strides(&tensor));
        for (slice, (size, stride)) in slices.iter().zip(axes) {
            let range = slice.to_range(size);
            before += range.start * stride;
            after += (size - range.end) * stride;
        }
        let is_aligned = |elements: usize| {
            (elements as u64 * tensor.element_size).is_multiple_of(self.alignment)
        };
        if slices.iter().all(|slice| slice.step == 1) && is_aligned(before) && is_aligned(after) {
            tensor.view(|layout| layout.slice(slices).0)
        } else {
            self.row_major_like(&tensor, dims)
        }
    }

    fn overtaken(&self, op: &Op, earlier: &mut dyn Iterator<Item = &Op>) -> usize {
        if self.is_fused { fusion::overtaken(op, earlier) } else { 0 }
    }

    fn fused_len(&self, ops: &mut dyn Iterator<Item = &Op>) -> usize {
        if self.is_fused { fusion::fused_len(ops) } else { 0 }
    }

    fn fuse(
        &self,
        memory: &Rc<Memory>,
        kernel: &[&Op],
        inputs: Vec<(&TensorIr, Tensor)>,
        outputs: &[&TensorIr],
    ) -> Vec<Tensor> {
        fusion::run(self, memory, kernel, inputs, outputs)
    }

    fn compute(
        &self,
        op: &Op,
        mut inputs: Vec<Tensor>,
        out: &TensorIr,
        new: New,
    ) -> Option<Vec<Tensor>> {
        use Numeric::{Max, MaxDim, Mean, MeanDim, Min, MinDim, Sum, SumDim, SumDims};
        let output = match (op, base(op)) {
            _ if inputs.is_empty() => new(out),
            (Op::Module(burn_ir::ModuleOperationIr::EmbeddingBackward(_)), _) => {
                let (ids, gradient) = (inputs.remove(2), inputs.remove(1));
                let count = ids.len();
                let _ids = self.reshape(&ids, &[count]);
                let _rows = self.reshape(&gradient, &[count, out.shape[1]]);
                drop((ids, gradient));
                new(out)
            }
            (Op::Module(burn_ir::ModuleOperationIr::Attention(attention)), _) => {
                self.attend(inputs, attention.options.is_causal, &out.shape)
            }
            (Op::Module(module), _) => {
                return self.module(module, inputs, &op.outputs().collect::<Vec<_>>());
            }
            (Op::NumericFloat(_, Sum(_) | Mean(_) | Max(_) | Min(_)), _) => {
                self.reduce_all(inputs.remove(0))
            }
            (Op::NumericFloat(_, SumDim(_) | MeanDim(_) | MaxDim(_) | MinDim(_)), _) => {
                inputs[0].like(&out.shape)
            }
            (Op::NumericFloat(_, SumDims(_) | Numeric::MaxDimWithIndices(_)), _) => {
                inputs[0].like(&out.shape)
            }
            (Op::Float(_, Float::Matmul(_)), _) => {
                let product = new(out);
                let _copies =
                    Vec::from_iter(inputs.into_iter().map(|operand| self.as_matrices(operand)));
                product
            }
            (Op::NumericFloat(_, Numeric::Pad(pad)), _)
                if matches!(pad.mode, burn_ir::PadModeIr::Constant(_)) =>
            {
                new(out)
            }
            // Fusion takes it even alone, and pads no rows.
            (_, Some(Base::Select(_))) if self.is_fused => {
                let order = storage::row_major(out.shape.len());
                storage::allocate(
                    inputs[0].memory(),
                    &out.shape,
                    inputs[0].element_size,
                    &order,
                    false,
                )
            }
            (_, Some(Base::Cat(_) | Base::Gather(_) | Base::Select(_) | Base::Flip(_))) => new(out),
            (_, Some(Base::RepeatDim(repeat))) if repeat.tensor.shape[repeat.dim] == 1 => {
                inputs.remove(0).view(|layout| super::expanded(layout, &out.shape))
            }
            (_, Some(Base::RepeatDim(_))) => new(out),
            (_, Some(Base::Cast(cast))) if cast.input.dtype == out.dtype => inputs.remove(0),
            (_, Some(Base::Cast(_))) | (Op::Float(_, Float::IntoInt(_)), _) => {
                self.in_their_order(&inputs, out)
            }
            (
                Op::NumericFloat(_, Numeric::CumSum(_)) | Op::NumericInt(_, Numeric::CumSum(_)),
                _,
            ) => new(out),
            (Op::Bool(Bool::IntoFloat(_) | Bool::IntoInt(_)), _) => new(out),
            (_, Some(Base::SliceAssign(_) | Base::Scatter(_) | Base::SelectAssign(_))) => self
                .reusable(&inputs[..1], out)
                .unwrap_or_else(|| self.in_their_order(&inputs[..1], out)),
            (_, Some(Base::MaskFill(_))) => {
                self.reusable(&inputs[..1], out).unwrap_or_else(|| new(out))
            }
            _ if out.dtype.is_bool() => new(out),
            _ if !fusion::is_element_wise(op)
                && !matches!(op, Op::NumericFloat(_, Numeric::Sign(_)))
                && !matches!(op, Op::Float(_, float) if super::is_function_of_one(float)) =>
            {
                return None;
            }
            _ => self.reusable(&inputs, out).unwrap_or_else(|| self.in_their_order(&inputs, out)),
        };
        Some([output].into_iter().chain(op.outputs().skip(1).map(new)).collect())
    }
}
