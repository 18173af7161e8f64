//! Functions of each value alone. One is a row of the table.

use super::prelude::*;
use burn::tensor::activation::*;

macro_rules! table {
    ($($names:literal, $burn:expr, $pytorch:literal, $keeps:literal, $part:expr;)*) => {
        $(inventory::submit!(Kind {
            names: $names,
            parse: |_| {
                let burn = $burn;
                Arc::new(Function { burn, pytorch: $pytorch, keeps: $keeps, part: $part })
            },
        });)*

        #[test]
        fn each_keeps_the_shape() {
            for name in [$($names),*].iter().flat_map(|names| names.split(' ')) {
                crate::testing::assert_runs(&[2, 3, 4], &format!("{{ op = 'sigmoid' }}, {{ op = '{name}' }}"), &[2, 3, 4]);
            }
        }
    };
}

// Its names, Burn's function, PyTorch's, the tensors that lean keeps, and its part in a fused op.
table! {
    "relu", relu, "F.relu", 0, Some(Part::Relu);
    "sigmoid", sigmoid, "torch.sigmoid", 1, None;
    "silu swish", silu, "F.silu", 2, None;
    "gelu", gelu, "F.gelu", 1, None;
    "gelu_tanh gelu_new", gelu_approximate, "partial(F.gelu, approximate='tanh')", 4, None;
    "tanh", tanh, "torch.tanh", 1, None;
    "relu6", relu6, "F.relu6", 1, None;
    "hard_sigmoid", |x| hard_sigmoid(x, 1.0 / 6.0, 0.5), "F.hardsigmoid", 1, None;
    "hard_swish", hard_swish, "F.hardswish", 2, None;
    "mish", mish, "F.mish", 3, None;
    "selu", selu, "F.selu", 2, None;
    "softplus", |x| softplus(x, 1.0), "F.softplus", 2, None;
    "log_sigmoid", log_sigmoid, "F.logsigmoid", 1, None;
    "exp", Floats::exp, "torch.exp", 1, None;
    "log", Floats::log, "torch.log", 1, None;
    "sqrt", Floats::sqrt, "torch.sqrt", 1, None;
    "rsqrt", |x: Floats| x.sqrt().recip(), "torch.rsqrt", 2, None;
    "reciprocal", Floats::recip, "torch.reciprocal", 1, None;
    "square", Floats::square, "torch.square", 1, None;
    "abs", Floats::abs, "torch.abs", 1, None;
    "neg", Floats::neg, "torch.neg", 0, None;
    "sin", Floats::sin, "torch.sin", 1, None;
    "cos", Floats::cos, "torch.cos", 1, None;
    "erf", Floats::erf, "torch.erf", 1, None;
    "floor", Floats::floor, "torch.floor", 0, None;
    "identity", |x| x, "", 0, None;
}

#[derive(Debug)]
struct Function {
    burn: fn(Floats) -> Floats,
    pytorch: &'static str,
    keeps: usize,
    part: Option<Part<'static>>,
}

impl Op for Function {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, String> {
        floats(wide(inputs[0].dims))
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::keeping(self.keeps)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![(self.burn)(call.floats()).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        self.part.map_or(Lean::Stock, Lean::Fused)
    }

    fn pytorch(&self, call: &Source) -> String {
        format!("{}({})", self.pytorch, call.inputs[0])
    }
}
