//! The GPU backends, without autotune. Their convolutions and pools work channels-last.
//!
//! Fusion is not modelled: a chain of element-wise ops counts as running in place.

use super::super::memory::Tensor;
use super::conv::{self, Pass};
use super::{New, Rules, base, in_place_or_new};
use burn_ir::{
    BaseOperationIr as Base, FloatOperationIr as Float, ModuleOperationIr as Module,
    OperationIr as Op, TensorIr,
};

pub struct Cube;

fn channels_last(tensor: &Tensor) -> Tensor {
    if tensor.is_channels_last() {
        tensor.clone()
    } else {
        tensor.like_channels_last(&tensor.dims())
    }
}

impl Rules for Cube {
    fn slices_are_views(&self) -> bool {
        false
    }

    fn compute(&self, op: &Op, inputs: Vec<Tensor>, out: &TensorIr, new: New) -> Vec<Tensor> {
        let dims = &out.shape[..];
        let rearranging = |read: &[Tensor]| {
            let _copies: Vec<Tensor> = read
                .iter()
                .filter(|input| input.layout.num_dims() > 2)
                .map(channels_last)
                .collect();
            inputs[0].like_channels_last(dims)
        };
        let output = match (op, base(op)) {
            (Op::Module(module), _) => match (conv::classify(module), module) {
                (Some((Pass::Forward, _)), _) => rearranging(&inputs),
                (Some((Pass::OfWeight, _)), _) => {
                    rearranging(&[inputs[0].swapped(), inputs[2].swapped()])
                }
                (Some((Pass::OfInput | Pass::Transposed | Pass::OfBias, _)), _) => new(out),
                (_, Module::BatchNorm(_)) => {
                    in_place_or_new(&inputs[..1], out, new, Tensor::is_dense)
                }
                (
                    _,
                    Module::Linear(_)
                    | Module::LinearXBackward(_)
                    | Module::LinearWeightBackward(_)
                    | Module::LinearBiasBackward(_),
                ) => new(out),
                _ if dims.len() == 4 => rearranging(&inputs[usize::from(inputs.len() > 1)..]),
                _ => new(out),
            },
            (Op::Float(_, Float::Matmul(_)), _)
            | (_, Some(Base::Cat(_) | Base::Gather(_) | Base::Select(_))) => new(out),
            (_, Some(Base::SliceAssign(_) | Base::Scatter(_) | Base::SelectAssign(_))) => {
                in_place_or_new(&inputs[..1], out, new, Tensor::is_dense)
            }
            _ => in_place_or_new(&inputs, out, new, Tensor::is_dense),
        };
        [output].into_iter().chain(op.outputs().skip(1).map(new)).collect()
    }
}
