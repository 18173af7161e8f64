//! Makes one axis of all from `start` on.

use super::prelude::*;

inventory::submit!(Kind { names: "flatten", parse });

#[derive(Debug)]
struct Flatten {
    start: usize,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    Arc::new(Flatten { start: layer.axis(&["start", "start_dim"]).unwrap_or(1) })
}

impl Op for Flatten {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(self.start < x.len(), || {
            format!("its input {} has no axis {}", show(x), self.start)
        })?;
        let (kept, merged) = inputs[0].sizes.split_at(self.start);
        floats([kept, &[product(merged)]].concat())
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::keeping(0)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![reshaped(call.floats(), call.output).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::piece("", |x, call| burn_lean::branches::reshape(x, call.output))
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("{}.flatten({})", call.inputs[0], self.start)
    }

    fn rust(&self, call: &mut Rust) -> String {
        let stock = format!(
            "$0.flatten::<{}>({}, {})",
            self.start + 1,
            self.start,
            call.input(0).len() - 1
        );
        call.either(stock, format!("burn_lean::layout::flatten::<_, {}>($0)", self.start + 1))
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4, 5, 1, 2], "{ op = 'flatten', start = 2 }", &[2, 3, 40]);
}
