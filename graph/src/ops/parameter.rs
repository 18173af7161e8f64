//! A weight that is used as a tensor, such as a class token or a scale.

use super::prelude::*;
use burn::module::{Initializer, Param};

inventory::submit!(Kind { names: "parameter", parse });

#[derive(Debug)]
struct Parameter {
    shape: Vec<Size>,
    /// What it starts at, if not at random.
    value: Option<f64>,
}

#[derive(Module, Debug)]
struct Flat {
    weight: Param<Tensor<1>>,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.is_source = true;
    let shape = layer.keys.shape("shape");
    Arc::new(Parameter {
        shape: layer.keys.need("shape", shape),
        value: layer.keys.number(&["value"]),
    })
}

impl Parameter {
    fn initializer(&self) -> Initializer {
        // Small, and positive, since it may be a variance or a divisor as well as a matrix.
        self.value.map_or(Initializer::Uniform { min: 0.01, max: 0.03 }, |value| {
            Initializer::Constant { value }
        })
    }
}

impl Op for Parameter {
    fn outputs(&self, _: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(&*self.shape)
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        let (size, len) = (product(&self.shape), product(&self.shape).get());
        let (init, value) = (
            self.initializer(),
            self.value.map_or_else(String::new, |value| format!(", {}", python_float(value))),
        );
        Some(WeightSpec::new(
            vec![len],
            move |device| Flat { weight: init.init([len], device) },
            format!("Flat({size}{value})"),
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
        let (shape, rank) = (&self.shape, self.shape.len());
        let init = match self.initializer() {
            Initializer::Constant { value } => {
                format!("Constant {{ value: {} }}", rust_float(value))
            }
            random => format!("{random:?}"),
        };
        let init = format!("burn::module::Initializer::{init}.init({shape:?}, device)");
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
