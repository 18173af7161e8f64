//! A weight that is used as a tensor, such as a class token or a scale.

use super::prelude::*;
use burn::module::{Initializer, Param};

inventory::submit!(Kind { names: "parameter", parse });

#[derive(Debug)]
struct Parameter(Vec<Size>);

#[derive(Module, Debug)]
struct Flat {
    weight: Param<Tensor<1>>,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.is_source = true;
    let shape = layer.keys.shape("shape");
    Arc::new(Parameter(layer.keys.need("shape", shape)))
}

impl Op for Parameter {
    fn outputs(&self, _: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(&*self.0)
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        let (size, len) = (product(&self.0), product(&self.0).get());
        // Small, and positive, since it may be a variance or a divisor as well as a matrix.
        let init = Initializer::Uniform { min: 0.01, max: 0.03 };
        Some(WeightSpec::new(
            vec![len],
            move |device| Flat { weight: init.init([len], device) },
            format!("Flat({size})"),
        ))
    }

    fn traits(&self) -> Traits {
        Traits::keeping(0)
    }

    fn stock(&self, call: Call) -> Vec<Any> {
        vec![reshaped(call.module::<Flat>().weight.val(), call.output).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Stock
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("$m.weight.view({})", call.output)
    }

    fn rust(&self, call: &mut Rust) -> String {
        let (shape, rank) = (&self.0, self.0.len());
        let init = format!(
            "burn::module::Initializer::Uniform {{ min: 0.01, max: 0.03 }}.init({shape:?}, device)"
        );
        match call.module(format!("burn::module::Param<Tensor<{rank}>>"), init) {
            true => "$m.val()".to_owned(),
            false => format!("$m.val().reshape({shape:?})"),
        }
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3],
        "{ op = 'parameter', shape = [3] }, { op = 'mul', with = 'input' }",
        &[2, 3],
    );
}
