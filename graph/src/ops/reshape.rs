//! The same values in another shape.

use super::prelude::*;

inventory::submit!(Kind { names: "reshape view", parse });

#[derive(Debug)]
struct Reshape {
    /// 0 keeps an axis, and -1 takes the rest.
    shape: Vec<Size>,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let expected = "a list of sizes, batch first, in which 0 keeps an axis and -1 takes the rest";
    let shape = layer.keys.read(&["shape"], expected, |keys, value| keys.formulas(value, -1));
    Arc::new(Reshape { shape: layer.keys.need("shape", shape) })
}

impl Op for Reshape {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let (x, is_rest) = (inputs[0].sizes, |size: &Size| size.value() == -1);
        let size = |(axis, &size): (usize, &Size)| {
            x.get(axis).copied().filter(|_| size.value() == 0).unwrap_or(size)
        };
        let mut y = Vec::from_iter(self.shape.iter().enumerate().map(size));
        let known = product(&Vec::from_iter(y.iter().copied().filter(|size| !is_rest(size))));
        if let Some(rest) = y.iter_mut().find(|size| is_rest(size) && known.value() > 0) {
            *rest = product(x) / known;
        }
        require(product(&y).value() == product(x).value() && !y.iter().any(is_rest), || {
            let shape = Vec::from_iter(self.shape.iter().map(|size| size.value()));
            format!("{} cannot be reshaped to {}", show(inputs[0].dims), show(&shape))
        })?;
        floats(y)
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
        format!("{}.reshape({})", call.inputs[0], call.output)
    }

    fn rust(&self, call: &mut Rust) -> String {
        // A size with no formula would tie the program to the sizes that it was exported at.
        if call.is_lean() && call.output().iter().all(|size| size.linear().is_some()) {
            return format!("burn_lean::layout::reshape($0, {})", call.shape());
        }
        let is_signed = self.shape.iter().any(|size| size.value() < 0);
        let sizes =
            self.shape.iter().map(|size| if is_signed { size.as_i64() } else { size.to_string() });
        format!("$0.reshape([{}])", Vec::from_iter(sizes).join(", "))
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'reshape', shape = [0, 2, 1, 1, 2, -1] }", &[2, 2, 1, 1, 2, 3]);
    assert_refused(&[2, 3], "{ op = 'reshape', shape = [-1, -1] }", "cannot be reshaped");
}
