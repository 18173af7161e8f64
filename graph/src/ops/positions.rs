//! Adds a learned vector for each position of `[batch, tokens, width]`.

use super::prelude::*;
use burn::nn::Embedding;

inventory::submit!(Kind {
    names: "positions",
    parse: |layer| Arc::new(Positions { count: layer.keys.size(&["count"]) })
});

#[derive(Debug)]
struct Positions {
    /// By default, as many as there are tokens.
    count: Option<Size>,
}

impl Op for Positions {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(x.len() == 3, || format!("its input {} must be batch, tokens and width", show(x)))?;
        require(self.count.is_none_or(|count| x[1] <= count.get()), || {
            format!("{} has more tokens than its `count`", show(x))
        })?;
        floats(inputs[0].sizes)
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (count, width) = (self.count.unwrap_or(inputs[0].sizes[1]), inputs[0].sizes[2]);
        Some(super::embedding::table(count, width))
    }

    fn traits(&self) -> Traits {
        Traits::keeping(0)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let positions = Tensor::arange(0..call.input[1] as i64, call.device).unsqueeze();
        vec![(cast::<1, 3>(call.floats()) + call.module::<Embedding>().forward(positions)).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Stock
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("{0} + $m.weight[: {0}.shape[1]]", call.inputs[0])
    }

    fn rust(&self, call: &mut Rust) -> String {
        let x = call.input(0);
        call.layer("Embedding", format!("{}, {}", self.count.unwrap_or(x[1]), x[2]), &[]);
        format!(
            "$0 + $m.forward(Tensor::arange(0..{}, device).unsqueeze())",
            call.of_shapes(|dims| dims[0][1].as_i64())
        )
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'positions', count = 9 }", &[2, 3, 4]);
    assert_refused(&[2, 3, 4], "{ op = 'positions', count = 2 }", "more tokens");
}
