//! Burn's fusion, which runs a chain of element-wise ops as one kernel and stores only what outlives it.
//!
//! Burn also reorders independent chains. This takes the ops in the order given.

use super::super::memory::Tensor;
use super::cube::element_wise;
use super::{New, base};
use burn_ir::{
    ActivationOperationIr as Activation, BaseOperationIr as Base, FloatOperationIr as Float,
    ModuleOperationIr as Module, NumericOperationIr as Numeric, OperationIr as Op, TensorIr,
};

fn is_element_wise(op: &Op) -> bool {
    use Numeric::*;
    match op {
        Op::NumericFloat(_, numeric) | Op::NumericInt(_, numeric) => matches!(
            numeric,
            Add(_)
                | AddScalar(_)
                | Sub(_)
                | SubScalar(_)
                | Mul(_)
                | MulScalar(_)
                | Div(_)
                | DivScalar(_)
                | Abs(_)
                | Neg(_)
                | Full(_)
                | Clamp(_)
                | ClampMin(_)
                | ClampMax(_)
                | PowiScalar(_)
                | Lower(_)
                | LowerElem(_)
                | LowerEqual(_)
                | LowerEqualElem(_)
                | Greater(_)
                | GreaterElem(_)
                | GreaterEqual(_)
                | GreaterEqualElem(_)
        ),
        Op::Float(_, float) => matches!(
            float,
            Float::Exp(_)
                | Float::Log(_)
                | Float::Log1p(_)
                | Float::Erf(_)
                | Float::Tanh(_)
                | Float::Sqrt(_)
                | Float::Recip(_)
                | Float::Powf(_)
                | Float::PowfScalar(_)
        ),
        Op::Activation(activation) => {
            !matches!(activation, Activation::Softmax(_) | Activation::LogSoftmax(_))
        }
        Op::Module(module) => matches!(module, Module::BatchNorm(_)),
        _ => matches!(
            base(op),
            Some(
                Base::Equal(_)
                    | Base::EqualElem(_)
                    | Base::Cast(_)
                    | Base::Ones(_)
                    | Base::Zeros(_)
                    | Base::MaskFill(_)
                    | Base::MaskWhere(_)
            )
        ),
    }
}

/// How many of the first ops make one kernel.
pub fn fused_len(ops: &mut dyn Iterator<Item = &Op>) -> usize {
    let (mut shape, mut len) = (None::<&[usize]>, 0);
    for op in ops {
        let Some(out) = op.outputs().next() else { break };
        if let Op::NumericFloat(_, Numeric::SumDim(reduce) | Numeric::MeanDim(reduce)) = op {
            return len + usize::from(shape == Some(&reduce.input.shape[..]));
        }
        let so_far = shape.unwrap_or(&out.shape);
        if !is_element_wise(op)
            || !(broadcasts(so_far, &out.shape) || broadcasts(&out.shape, so_far))
        {
            break;
        }
        shape = Some(if broadcasts(so_far, &out.shape) { &out.shape } else { so_far });
        len += 1;
    }
    len
}

fn broadcasts(from: &[usize], to: &[usize]) -> bool {
    from.len() == to.len() && from.iter().zip(to).all(|(from, to)| from == to || *from == 1)
}

/// Each output takes the place of an input that ends here, while there are any.
pub fn run(inputs: Vec<Tensor>, outputs: &[&TensorIr], new: New) -> Vec<Tensor> {
    outputs.iter().map(|out| element_wise(&inputs, out, new)).collect()
}
