//! Broadcasts to a larger shape.

use super::prelude::*;

inventory::submit!(Kind { names: "expand", parse });

#[derive(Debug)]
struct Expand(Vec<Size>);

fn parse(Layer { keys, .. }: &mut Layer) -> Arc<dyn Op> {
    let shape = keys.shape("shape");
    Arc::new(Expand(keys.need("shape", shape)))
}

impl Op for Expand {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(broadcast(inputs[0].sizes, &self.0, "shape")?)
    }

    bare!(Traits::keeping(0));

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![ranked!(call.output.len(), D => widened::<D>(call.floats()).expand::<D, _>(array::<_, D>(call.output))).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("{}.expand({})", call.inputs[0], call.output)
    }

    fn rust(&self, call: &mut Rust) -> String {
        format!("{}.expand({})", call.widened(0), call.shape())
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 1], "{ op = 'expand', shape = [3, 1, 4] }", &[3, 2, 4]);
    assert_refused(&[2, 3], "{ op = 'expand', shape = [4] }", "doesn't match");
}
