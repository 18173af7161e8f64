//! A tensor of one value, made anew in each pass.

use super::prelude::*;

inventory::submit!(Kind { names: "full", parse });

#[derive(Debug)]
struct Full {
    shape: Vec<Size>,
    value: f64,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.is_source = true;
    let (shape, keys) = (layer.keys.shape("shape"), &mut layer.keys);
    Arc::new(Full {
        shape: keys.need("shape", shape),
        value: keys.number(&["value"]).unwrap_or(0.0),
    })
}

impl Op for Full {
    fn outputs(&self, _: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(&*self.shape)
    }

    bare!(Traits::keeping(0));

    fn stock(&self, call: Call) -> Vec<Any> {
        vec![ranked!(call.output.len(), D => Tensor::<D>::full(array::<_, D>(call.output), self.value, call.device)).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let value = python_float(self.value);
        call.field = Some(format!("Noise(lambda empty: empty.fill_({value}), {value})"));
        format!("$m({})", call.output)
    }

    fn rust(&self, _: &mut Rust) -> String {
        format!(
            "Tensor::<{}>::full({:?}, {}, device)",
            self.shape.len(),
            self.shape,
            rust_float(self.value)
        )
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3],
        "{ op = 'full', shape = [2, 1], value = 3 }, { op = 'mul', with = 'input' }",
        &[2, 3],
    );
}
