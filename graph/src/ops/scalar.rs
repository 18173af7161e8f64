//! Functions of each value and of a number or two.

use super::prelude::*;
use burn::tensor::activation::{elu, leaky_relu};

inventory::submit!(Kind {
    names: "leaky_relu",
    parse: |layer| Arc::new(Scalar::LeakyRelu(
        layer.keys.number(&["slope", "negative_slope"]).unwrap_or(0.01)
    ))
});
inventory::submit!(Kind {
    names: "elu",
    parse: |layer| Arc::new(Scalar::Elu(layer.keys.number(&["alpha"]).unwrap_or(1.0)))
});
inventory::submit!(Kind { names: "pow", parse: power });
inventory::submit!(Kind { names: "clamp", parse: clamp });

#[derive(Clone, Copy, Debug)]
enum Scalar {
    LeakyRelu(f64),
    Elu(f64),
    Power(f64),
    Clamp(f64, f64),
}

fn power(Layer { keys, .. }: &mut Layer) -> Arc<dyn Op> {
    let exponent = keys.number(&["exponent"]);
    Arc::new(Scalar::Power(keys.need("exponent", exponent)))
}

fn clamp(Layer { keys, .. }: &mut Layer) -> Arc<dyn Op> {
    let (min, max) = (
        keys.number(&["min"]).unwrap_or(f64::NEG_INFINITY),
        keys.number(&["max"]).unwrap_or(f64::INFINITY),
    );
    if min > max {
        keys.refuse("min", "`min` is above `max`".to_owned());
    }
    Arc::new(Scalar::Clamp(min, max))
}

impl Op for Scalar {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(inputs[0].sizes)
    }

    bare!(Traits::keeping(1));

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let x = call.floats();
        vec![Any::Float(match *self {
            Self::LeakyRelu(slope) => leaky_relu(x, slope),
            Self::Elu(alpha) => ranked!(call.input.len(), D => elu::<D>(cast(x), alpha)),
            Self::Power(2.0) => x.square(),
            Self::Power(exponent) => x.powf_scalar(exponent),
            Self::Clamp(min, f64::INFINITY) => x.clamp_min(min),
            Self::Clamp(f64::NEG_INFINITY, max) => x.clamp_max(max),
            Self::Clamp(min, max) => x.clamp(min, max),
        })]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let (function, numbers) = match *self {
            Self::LeakyRelu(slope) => ("F.leaky_relu", vec![slope]),
            Self::Elu(alpha) => ("F.elu", vec![alpha]),
            Self::Power(exponent) => ("torch.pow", vec![exponent]),
            Self::Clamp(min, max) => ("torch.clamp", vec![min, max]),
        };
        format!(
            "{function}({}, {})",
            call.inputs[0],
            Vec::from_iter(numbers.into_iter().map(python_float)).join(", ")
        )
    }

    fn rust(&self, _: &mut Rust) -> String {
        match *self {
            Self::LeakyRelu(slope) => {
                format!("burn::tensor::activation::leaky_relu($0, {})", rust_float(slope))
            }
            Self::Elu(alpha) => format!("burn::tensor::activation::elu($0, {})", rust_float(alpha)),
            Self::Power(2.0) => "$0.square()".to_owned(),
            Self::Power(exponent) => format!("$0.powf_scalar({})", rust_float(exponent)),
            Self::Clamp(min, f64::INFINITY) => format!("$0.clamp_min({})", rust_float(min)),
            Self::Clamp(f64::NEG_INFINITY, max) => format!("$0.clamp_max({})", rust_float(max)),
            Self::Clamp(min, max) => format!("$0.clamp({}, {})", rust_float(min), rust_float(max)),
        }
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3],
        "{ op = 'leaky_relu' }, { op = 'elu' }, { op = 'pow', exponent = 3 }, { op = 'clamp', max = 1 }",
        &[2, 3],
    );
    assert_refused(&[2, 3], "{ op = 'clamp', min = 1, max = 0 }", "above");
}
