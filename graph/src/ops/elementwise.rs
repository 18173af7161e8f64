//! Functions of each value alone. One is a row of the table.

use super::prelude::*;
use burn::tensor::activation::*;
use burn_lean::Activation;

macro_rules! table {
    ($($names:literal, $burn:expr, $rust:literal, $pytorch:literal, $keeps:literal, $part:expr;)*) => {
        $(inventory::submit!(Kind {
            names: $names,
            parse: |_| {
                let burn = $burn;
                Arc::new(Function { burn, rust: $rust, pytorch: $pytorch, keeps: $keeps, part: $part })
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

// Its names, Burn's function and its source, PyTorch's, the tensors that lean keeps, and the library's form.
table! {
    "relu", relu, "relu($0)", "F.relu", 1, Some(Activation::Relu);
    "sigmoid", sigmoid, "sigmoid($0)", "torch.sigmoid", 1, Some(Activation::Sigmoid);
    "silu swish", silu, "silu($0)", "F.silu", 1, Some(Activation::Silu);
    "gelu", gelu, "gelu($0)", "F.gelu", 1, Some(Activation::Gelu);
    "gelu_tanh gelu_new", gelu_approximate, "gelu_approximate($0)", "F.gelu($0, approximate='tanh')", 1, Some(Activation::GeluTanh);
    "tanh", tanh, "tanh($0)", "torch.tanh", 1, Some(Activation::Tanh);
    "relu6", relu6, "relu6($0)", "F.relu6", 1, Some(Activation::Relu6);
    "hard_sigmoid", |x| hard_sigmoid(x, 1.0 / 6.0, 0.5), "hard_sigmoid($0, 1.0 / 6.0, 0.5)", "F.hardsigmoid", 1, None;
    "hard_swish", hard_swish, "hard_swish($0)", "F.hardswish", 1, Some(Activation::HardSwish);
    "mish", mish, "mish($0)", "F.mish", 3, None;
    "selu", selu, "selu($0)", "F.selu", 2, None;
    "softplus", |x| softplus(x, 1.0), "softplus($0, 1.0)", "F.softplus", 2, None;
    "log_sigmoid", log_sigmoid, "log_sigmoid($0)", "F.logsigmoid", 1, None;
    "exp", Floats::exp, "$0.exp()", "torch.exp", 1, None;
    "log", Floats::log, "$0.log()", "torch.log", 1, None;
    "log1p", Floats::log1p, "$0.log1p()", "torch.log1p", 1, None;
    "sqrt", Floats::sqrt, "$0.sqrt()", "torch.sqrt", 1, None;
    "rsqrt", |x: Floats| x.sqrt().recip(), "$0.sqrt().recip()", "torch.rsqrt", 2, None;
    "reciprocal", Floats::recip, "$0.recip()", "torch.reciprocal", 1, None;
    "square", Floats::square, "$0.square()", "torch.square", 1, None;
    "abs", Floats::abs, "$0.abs()", "torch.abs", 1, None;
    "neg", Floats::neg, "$0.neg()", "torch.neg", 0, None;
    "sin", Floats::sin, "$0.sin()", "torch.sin", 1, None;
    "cos", Floats::cos, "$0.cos()", "torch.cos", 1, None;
    "erf", Floats::erf, "$0.erf()", "torch.erf", 1, None;
    "floor", Floats::floor, "$0.floor()", "torch.floor", 0, None;
    "round", Floats::round, "$0.round()", "torch.round", 0, None;
    "sign", Floats::sign, "$0.sign()", "torch.sign", 0, None;
    "identity", |x| x, "$0", "", 0, None;
}

#[derive(Debug)]
struct Function {
    burn: fn(Floats) -> Floats,
    rust: &'static str,
    pytorch: &'static str,
    keeps: usize,
    part: Option<Activation>,
}

impl Op for Function {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(inputs[0].sizes)
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits {
            has_known_fault: self.part == Some(Activation::Gelu),
            ..Traits::keeping(self.keeps).per_token(true)
        }
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![(self.burn)(call.floats()).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        self.part.map(Part::Activation).map_or(Lean::Stock, Lean::Fused)
    }

    fn pytorch(&self, call: &mut Python) -> String {
        match self.pytorch.contains("$0") {
            true => self.pytorch.replace("$0", &call.inputs[0]),
            false => format!("{}({})", self.pytorch, call.inputs[0]),
        }
    }

    fn rust(&self, _: &mut Rust) -> String {
        let module = if self.rust.starts_with('$') { "" } else { "burn::tensor::activation::" };
        format!("{module}{}", self.rust)
    }
}
