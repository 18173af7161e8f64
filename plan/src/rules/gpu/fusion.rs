//! Burn's fusion, which runs a chain of element-wise ops as one kernel and stores only what
//! outlives it. Nothing that the chain reads is freed before its end.
//!
//! Burn also reorders independent chains, and leaves some unfused where a phase ends. This takes
//! the ops in the order given, but for reductions of a reshaped tensor. Only autotune fuses reductions.
//! A matmul is taken as a kernel of its own, which is what Burn falls back to.

use super::{Gpu, storage};
use crate::memory::{Memory, Tensor};
use crate::rules::{Rules, base};
use burn_ir::{
    BaseOperationIr as Base, FloatOperationIr as Float, IntOperationIr as Int,
    NumericOperationIr as Numeric, OperationIr as Op, TensorId, TensorIr,
};
use std::rc::Rc;

const MOST_OPS: usize = 64;
/// Burn orders only the ops that still wait in its queue, which has no fixed length. This bound is `plan`'s own.
const MOST_OVERTAKEN: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    ElementWise,
    /// It picks elements from inputs that are in memory.
    Indexing,
    /// Of an input that is in memory.
    View,
}

fn role(op: &Op) -> Option<Role> {
    use Numeric::*;
    Some(match (op, base(op)) {
        (Op::NumericFloat(_, numeric) | Op::NumericInt(_, numeric), _) => match numeric {
            Add(_) | AddScalar(_) | Sub(_) | SubScalar(_) | Mul(_) | MulScalar(_) | Div(_)
            | DivScalar(_) | Rem(_) | RemScalar(_) | Abs(_) | Neg(_) | Full(_) | Clamp(_)
            | Powi(_) | PowiScalar(_) | Lower(_) | LowerElem(_) | LowerEqual(_)
            | LowerEqualElem(_) | Greater(_) | GreaterElem(_) | GreaterEqual(_)
            | GreaterEqualElem(_) => Role::ElementWise,
            _ => return None,
        },
        (
            Op::Float(
                _,
                Float::Exp(_)
                | Float::Log(_)
                | Float::Log1p(_)
                | Float::Erf(_)
                | Float::Tanh(_)
                | Float::Sin(_)
                | Float::Cos(_)
                | Float::Sqrt(_)
                | Float::Recip(_)
                | Float::Powf(_)
                | Float::PowfScalar(_),
            ),
            _,
        ) => Role::ElementWise,
        (Op::Int(Int::IntoFloat(_)), _) => Role::ElementWise,
        (_, Some(base)) => match base {
            Base::Equal(_)
            | Base::EqualElem(_)
            | Base::Cast(_)
            | Base::Ones(_)
            | Base::Zeros(_)
            | Base::MaskFill(_)
            | Base::MaskWhere(_) => Role::ElementWise,
            Base::Gather(_) | Base::Select(_) | Base::Cat(_) => Role::Indexing,
            Base::SwapDims(_) => Role::View,
            Base::Reshape(op) if op.input.shape.len() <= op.out.shape.len() => Role::View,
            _ => return None,
        },
        _ => return None,
    })
}

pub fn is_element_wise(op: &Op) -> bool {
    role(op) == Some(Role::ElementWise)
}

/// The ops that one kernel has taken so far.
#[derive(Default)]
struct Chain<'a> {
    shape: Option<&'a [usize]>,
    written: Vec<TensorId>,
}

impl<'a> Chain<'a> {
    fn takes(&mut self, op: &'a Op) -> bool {
        let (Some(role), Some(out)) = (role(op), op.outputs().next()) else { return false };
        let (dims, shape) = (&out.shape[..], self.shape.unwrap_or(&out.shape));
        let reads_own = op.inputs().any(|input| self.written.contains(&input.id));
        let fits = match role {
            Role::View | Role::Indexing if reads_own => false,
            _ => broadcasts(dims, shape) || broadcasts(shape, dims),
        };
        if fits {
            self.shape = Some(if broadcasts(shape, dims) { dims } else { shape });
            self.written.push(out.id);
        }
        fits
    }
}

fn broadcasts(from: &[usize], to: &[usize]) -> bool {
    from.len() == to.len() && from.iter().zip(to).all(|(from, to)| from == to || *from == 1)
}

/// A reshape and the reductions of its result form one block, which runs before the independent
/// ops between them. So a batch norm's backward pass holds one flattened copy at a time.
pub fn overtaken(op: &Op, earlier: &mut dyn Iterator<Item = &Op>) -> usize {
    let Op::NumericFloat(_, Numeric::SumDim(reduction) | Numeric::MeanDim(reduction)) = op else {
        return 0;
    };
    let is_input = |tensor: &TensorIr| tensor.id == reduction.input.id;
    let mut in_block = None;
    for (at, other) in earlier.take(MOST_OVERTAKEN).enumerate() {
        if other.outputs().any(is_input) {
            let is_reshape = matches!(base(other), Some(Base::Reshape(_)));
            return if is_reshape { in_block.unwrap_or(at) } else { 0 };
        }
        in_block = in_block.or(other.inputs().any(is_input).then_some(at));
    }
    0
}

/// How many of the first ops make one kernel.
pub fn fused_len(ops: &mut dyn Iterator<Item = &Op>) -> usize {
    let mut chain = Chain::default();
    ops.take(MOST_OPS).take_while(|op| chain.takes(op)).count()
}

/// An output takes the place of an input that ends here, or else is new and has no padding.
pub fn run(
    gpu: &Gpu,
    memory: &Rc<Memory>,
    kernel: &[&Op],
    inputs: Vec<(&TensorIr, Tensor)>,
    outputs: &[&TensorIr],
) -> Vec<Tensor> {
    let with_role = |wanted: Role| kernel.iter().filter(move |op| role(op) == Some(wanted));
    let is_read_by = |wanted: Role, id: TensorId| {
        with_role(wanted).flat_map(|op| op.inputs()).any(|input| input.id == id)
    };
    let shapes = kernel.iter().flat_map(|op| op.outputs()).map(|out| &out.shape[..]);
    let shape = shapes.max_by_key(|dims| dims.iter().product::<usize>()).unwrap_or_default();
    let is_plain =
        |id: TensorId| [Role::Indexing, Role::View].iter().all(|role| !is_read_by(*role, id));
    let voters = inputs.iter().filter(|(ir, _)| {
        ir.shape.len() == shape.len()
            && (is_plain(ir.id) && ir.shape[..] == *shape || is_read_by(Role::Indexing, ir.id))
    });
    let favourite = storage::favourite_order(voters.map(|(_, tensor)| tensor), shape.len());
    let mut order: Option<storage::Order> = None;
    let new = |out: &TensorIr, order: &[usize]| {
        let size = gpu.element_size(out.dtype);
        let tensor = storage::allocate(memory, &out.shape, size, order, false);
        let width = order.last().map_or(1, |axis| out.shape[*axis]);
        let padded = storage::padded_width(width, size, gpu.pads_rows);
        memory.with_trace(|trace| trace.may_be_padded(padded as f64 / width as f64));
        tensor
    };

    let mut store = |out: &TensorIr| {
        let maker = kernel.iter().find(|op| op.outputs().any(|own| own.id == out.id));
        if let Some(view) = maker.filter(|op| role(op) == Some(Role::View)) {
            let source = inputs.iter().filter(|(ir, _)| view.inputs().any(|own| own.id == ir.id));
            let source = source.map(|(_, tensor)| tensor.clone()).collect();
            return gpu
                .apply(view, source, &|out| new(out, &favourite))
                .expect("a view has a rule")
                .remove(0);
        }
        let reusable = inputs.iter().find(|(ir, tensor)| {
            (&ir.shape, ir.dtype) == (&out.shape, out.dtype)
                && is_plain(ir.id)
                && tensor.is_unique()
                && storage::is_gapless(tensor)
                && order
                    .as_ref()
                    .is_none_or(|order| storage::order_of(tensor).as_ref() == Some(order))
        });
        let stored = match reusable {
            Some((_, tensor)) => tensor.clone(),
            None => new(out, order.as_ref().unwrap_or(&favourite)),
        };
        if order.is_none() && out.shape[..] == *shape {
            order = storage::order_of(&stored);
        }
        stored
    };
    outputs.iter().map(|out| store(out)).collect()
}
