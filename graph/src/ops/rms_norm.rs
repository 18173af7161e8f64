//! Divides by the root mean square over the last axis.

use super::prelude::*;
use burn::nn::{RmsNorm, RmsNormConfig};

inventory::submit!(Kind {
    names: "rms_norm",
    parse: |layer| Arc::new(Norm { epsilon: layer.keys.positive(&["eps"]).unwrap_or(1e-5) })
});

#[derive(Debug)]
struct Norm {
    epsilon: f64,
}

impl Op for Norm {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(inputs[0].sizes)
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (width, epsilon) = (*inputs[0].sizes.last()?, self.epsilon);
        let init = move |device: &Device| {
            RmsNormConfig::new(width.get()).with_epsilon(epsilon).init(device)
        };
        Some(WeightSpec::new(vec![width.get()], init, format!("nn.RMSNorm({width}, {epsilon:?})")))
    }

    fn traits(&self) -> Traits {
        Traits::keeping(1).in_full().per_token(true)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let norm: &RmsNorm = call.module();
        vec![ranked!(call.input.len(), D => norm.forward::<D>(cast(call.floats()))).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::piece("Norm", |x, call| burn_lean::Norm::rms(call.module()).forward(x))
    }

    fn pytorch(&self, call: &mut Python) -> String {
        call.forward()
    }

    fn rust(&self, call: &mut Rust) -> String {
        let epsilon = call.setter("epsilon", self.epsilon, 1e-5);
        let stock =
            call.layer("RmsNorm", call.output()[call.output().len() - 1].to_string(), &[epsilon]);
        call.either(stock, "burn_lean::Norm::rms(&$m).forward($0)")
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'RMSNorm', eps = 1e-6 }", &[2, 3, 4]);
}
