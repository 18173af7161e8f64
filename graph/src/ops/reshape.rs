//! The same values in another shape.

use super::prelude::*;

inventory::submit!(Kind { names: "reshape view", parse });

#[derive(Debug)]
struct Reshape {
    /// 0 keeps an axis, and -1 takes the rest.
    shape: Vec<i64>,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let expected = "a list of sizes, batch first, in which 0 keeps an axis and -1 takes the rest";
    let shape = layer.keys.read(&["shape"], expected, |keys, value| keys.integers(value, -1));
    Arc::new(Reshape { shape: layer.keys.need("shape", shape) })
}

impl Op for Reshape {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, String> {
        let (x, shape) = (inputs[0].dims, &self.shape);
        let size = |(axis, &size): (usize, &i64)| {
            if size == 0 { x.get(axis).map_or(0, |own| *own as i128) } else { size.into() }
        };
        let mut y: Vec<i128> = shape.iter().enumerate().map(size).collect();
        let product = |sizes: &[i128]| {
            sizes.iter().fold(1i128, |product, size| product.saturating_mul(size.abs()))
        };
        let (elements, known) = (product(&wide(x)), product(&y));
        if let Some(rest) = y.iter_mut().find(|size| **size == -1) {
            *rest = elements / known.max(1);
        }
        require(product(&y) == elements && !y.contains(&-1), || {
            format!("{} cannot be reshaped to {}", show(x), show(shape))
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

    fn pytorch(&self, call: &Source) -> String {
        format!("{}.reshape({})", call.inputs[0], call.output)
    }

    fn rust(&self, _: &mut Rust) -> String {
        format!("$0.reshape({:?})", self.shape)
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'reshape', shape = [0, 2, 1, 1, 2, -1] }", &[2, 2, 1, 1, 2, 3]);
    assert_refused(&[2, 3], "{ op = 'reshape', shape = [-1, -1] }", "cannot be reshaped");
}
