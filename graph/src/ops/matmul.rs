//! The matmul over the last two axes. The others are broadcast.

use super::prelude::*;

inventory::submit!(Kind { names: "matmul", parse });

#[derive(Debug)]
struct Matmul;

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.read_with(1, 1);
    Arc::new(Matmul)
}

impl Op for Matmul {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let (a, Operand { dims: b, name, .. }) = (inputs[0].dims, &inputs[1]);
        let mismatch = || format!("{} cannot be multiplied with `{name}` {}", show(a), show(b));
        let ([left @ .., rows, terms], [right @ .., others, columns]) =
            (inputs[0].sizes, inputs[1].sizes)
        else {
            return Err(mismatch().into());
        };
        let batch = broadcast(left, right, name)
            .ok()
            .filter(|_| terms.value() == others.value())
            .ok_or_else(mismatch)?;
        floats([batch, vec![*rows, *columns]].concat())
    }

    bare!(Traits::keeping(2).in_half());

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (a, b) = (call.floats(), call.floats());
        vec![
            ranked!(call.output.len(), D in [2 3 4 5 6] => widened::<D>(a).matmul(widened(b)))
                .into(),
        ]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        call.inputs.join(" @ ")
    }

    fn rust(&self, call: &mut Rust) -> String {
        format!("{}.matmul({})", call.widened(0), call.widened(1))
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3, 4],
        "{ op = 'parameter', shape = [5, 3] }, { op = 'matmul', with = 'input' }",
        &[2, 5, 4],
    );
    assert_refused(&[2, 3], "{ op = 'matmul', with = 'input' }", "cannot be multiplied");
}
