//! Launches the CPU kernel that a plan has chosen for a pass.

use super::{Algorithm, Plan};
use crate::activation::channelwise::{Channelwise, piece};
use crate::conv::cpu::{depthwise, direct, long, planar, winograd};
use crate::conv::geometry::Pass;
use crate::cpu::flat::{Flat, floats, rewriting};
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use crate::shape::of_rank;
use burn::backend::TensorMetadata;
use burn::tensor::Tensor;

/// The forward pass takes the input, the weight and perhaps a bias. The input's gradient takes the weight and the
/// output's gradient. The weight's gradient takes the input and the output's gradient.
pub(super) struct Kernel<const D: usize> {
    pub plan: Plan,
    pub pass: Pass,
}

impl<const D: usize> Kernel<D> {
    pub fn apply(self, operands: [&Tensor<D>; 2], bias: Option<&Tensor<1>>) -> Tensor<D> {
        let operands = operands.into_iter().cloned().map(Tensor::into_dispatch);
        Tensor::from_dispatch(
            self.launch_one(operands.chain(bias.cloned().map(Tensor::into_dispatch))),
        )
    }

    fn algorithm(&self) -> Algorithm {
        self.plan.algorithms[self.pass as usize]
    }
}

impl<const D: usize> CpuKernel for Kernel<D> {
    fn needs(&self, _: &[Raw]) -> Needs {
        use Access::{AnyLayout, Lines, RowMajor};
        let (geometry, is_long) = (&self.plan.geometry, self.algorithm() == Algorithm::Long);
        let (access, dims, storage) = match self.pass {
            Pass::Forward if is_long => ([Lines, Lines], geometry.output(), Storage::RowMajor),
            Pass::Forward => ([AnyLayout, RowMajor], geometry.output(), Storage::ChannelsLast),
            Pass::InputGradient => ([RowMajor, AnyLayout], geometry.input(), Storage::ChannelsLast),
            Pass::WeightGradient if is_long => {
                ([Lines, AnyLayout], geometry.weight(), Storage::RowMajor)
            }
            Pass::WeightGradient => ([AnyLayout; 2], geometry.weight(), Storage::RowMajor),
        };
        Needs {
            access: access.to_vec(),
            scratch: self.plan.scratch(self.pass) as u64,
            ..Output::new(&of_rank::<_, D>(dims), storage).into()
        }
    }

    fn run(self, mut inputs: Vec<Raw>) -> Vec<Raw> {
        let bias = inputs.split_off(2).pop().map(Tensor::<1>::from_dispatch);
        let [first, second] = &exactly(inputs).map(Tensor::<D>::from_dispatch);
        let (geometry, workspace, bias) = (&self.plan.geometry, self.plan.workspace, bias.as_ref());
        macro_rules! pass_of {
            ($algorithm:ident) => {
                match self.pass {
                    Pass::Forward => $algorithm::forward(geometry, workspace, first, second, bias),
                    Pass::InputGradient => {
                        $algorithm::input_gradient(geometry, workspace, first, second)
                    }
                    Pass::WeightGradient => {
                        $algorithm::weight_gradient(geometry, workspace, first, second)
                    }
                }
            };
        }
        let output = match (self.algorithm(), self.pass) {
            (Algorithm::Direct, _) => pass_of!(direct),
            (Algorithm::Planar, _) => pass_of!(planar),
            (Algorithm::Depthwise, _) => pass_of!(depthwise),
            (Algorithm::Winograd, _) => pass_of!(winograd),
            (Algorithm::Long, Pass::Forward) => long::forward(geometry, first, second, bias),
            (Algorithm::Long, Pass::WeightGradient) => {
                long::weight_gradient(geometry, first, second)
            }
            other => unreachable!("{other:?} has no CPU kernel"),
        };
        vec![output.into_dispatch()]
    }
}

/// Takes a tensor and a value for each of its channels.
pub(super) struct AddBias;

impl CpuKernel for AddBias {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        rewriting(0, &inputs[0].shape(), &[Access::Packed], inputs[0].dtype())
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [y, bias] = exactly(inputs);
        let channels = y.shape()[1];
        let shift =
            Channelwise::new([vec![0.0; channels], vec![1.0; channels], floats(bias)], None);
        vec![
            Flat::stored(y, Storage::ChannelsLast)
                .rewrite(piece(channels), |_, y| shift.forward(y, &[])),
        ]
    }
}
