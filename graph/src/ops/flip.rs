//! Reverses one axis.

use super::prelude::*;

inventory::submit!(Kind { names: "flip", parse: |layer| Arc::new(Flip(layer.axis_or_last())) });

#[derive(Debug)]
struct Flip(usize);

impl Op for Flip {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(inputs[0].sizes)
    }

    bare!(Traits::keeping(0));

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![
            ranked!(call.input.len(), D => cast::<1, D>(call.floats()).flip([self.0 as isize]))
                .into(),
        ]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("{}.flip({})", call.inputs[0], self.0)
    }

    fn rust(&self, _: &mut Rust) -> String {
        format!("$0.flip([{}])", self.0)
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3], "{ op = 'flip', axis = 0 }", &[2, 3]);
}
