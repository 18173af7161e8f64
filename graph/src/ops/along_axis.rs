//! Functions of all the values along one axis, which keep the shape.

use super::prelude::*;
use super::row_major;
use burn::tensor::activation::{log_softmax, softmax};

inventory::submit!(Kind {
    names: "softmax",
    parse: |layer| Arc::new(Along(Function::Softmax, layer.axis_or_last()))
});
inventory::submit!(Kind {
    names: "log_softmax",
    parse: |layer| Arc::new(Along(Function::LogSoftmax, layer.axis_or_last()))
});
inventory::submit!(Kind {
    names: "cumsum",
    parse: |layer| Arc::new(Along(Function::Cumsum, layer.axis_or_last()))
});

#[derive(Debug)]
enum Function {
    Softmax,
    LogSoftmax,
    Cumsum,
}

#[derive(Debug)]
struct Along(Function, usize);

impl Op for Along {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(inputs[0].sizes)
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits { has_known_fault: self.1 == 0, ..Traits::keeping(2).in_full() }
    }

    /// The orders of storage that `lean` leaves as they are spoil only a reduction over the batch.
    fn lean(&self, rank: usize) -> Lean<'_> {
        if self.1 == 0 { row_major::lean(self, rank) } else { Lean::Stock }
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![
            ranked!(call.input.len(), D => {
                let x: Tensor<D> = cast(call.floats());
                match self.0 {
                    Function::Softmax => softmax(x, self.1),
                    Function::LogSoftmax => log_softmax(x, self.1),
                    Function::Cumsum => x.cumsum(self.1),
                }
            })
            .into(),
        ]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let function = match self.0 {
            Function::Softmax => "softmax",
            Function::LogSoftmax => "log_softmax",
            Function::Cumsum => "cumsum",
        };
        format!("{}.{function}({})", call.inputs[0], self.1)
    }

    fn rust(&self, call: &mut Rust) -> String {
        let stock = match self.0 {
            Function::Softmax => format!("burn::tensor::activation::softmax($0, {})", self.1),
            Function::LogSoftmax => {
                format!("burn::tensor::activation::log_softmax($0, {})", self.1)
            }
            Function::Cumsum => format!("$0.cumsum({})", self.1),
        };
        row_major::in_rust(call, stock)
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3],
        "{ op = 'softmax' }, { op = 'log_softmax', axis = 0 }, { op = 'cumsum' }",
        &[2, 3],
    );
}
