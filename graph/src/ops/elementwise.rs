//! Functions of each value alone. One is a row of the table.

use super::prelude::*;
use burn::tensor::activation;

macro_rules! table {
    ($($names:literal, $burn:ident, $pytorch:literal, $keeps:literal, $part:expr;)*) => {
        $(inventory::submit!(Kind {
            names: $names,
            parse: |_| {
                let burn = |x, rank| ranked!(rank, D => activation::$burn::<D>(cast(x)));
                Arc::new(Function { burn, pytorch: $pytorch, keeps: $keeps, part: $part })
            },
        });)*

        #[test]
        fn each_keeps_the_shape() {
            for name in [$($names),*].iter().flat_map(|names| names.split(' ')) {
                crate::testing::assert_runs(&[2, 3, 4], &format!("{{ op = '{name}' }}"), &[2, 3, 4]);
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
    "tanh", tanh, "torch.tanh", 1, None;
}

#[derive(Debug)]
struct Function {
    burn: fn(Floats, usize) -> Floats,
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
        vec![(self.burn)(call.floats(), call.input.len()).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        self.part.map_or(Lean::Stock, Lean::Fused)
    }

    fn pytorch(&self, call: &Source) -> String {
        format!("{}({})", self.pytorch, call.inputs[0])
    }
}
