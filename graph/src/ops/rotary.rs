//! Turns each head of `[batch, tokens, width]` by its position, pairing its two halves.

use super::prelude::*;
use burn::tensor::DType;

inventory::submit!(Kind { names: "rotary", parse });

#[derive(Debug)]
struct Rotary {
    heads: Size,
    theta: f64,
    /// Each pair's angle for one token, in place of the powers of `theta`.
    rates: Option<Vec<f64>>,
}

fn parse(Layer { keys, .. }: &mut Layer) -> Arc<dyn Op> {
    let heads = keys.size(&["heads"]);
    Arc::new(Rotary {
        heads: keys.need("heads", heads),
        theta: keys.positive(&["theta"]).unwrap_or(1e4),
        rates: keys.numbers("rates"),
    })
}

impl Op for Rotary {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(x.len() == 3, || format!("its input {} must be batch, tokens and width", show(x)))?;
        require(x[2].is_multiple_of(2 * self.heads.get()), || {
            format!("twice {} heads must divide the width {}", self.heads.value(), x[2])
        })?;
        let half = x[2] / self.heads.get() / 2;
        require(self.rates.as_ref().is_none_or(|rates| rates.len() == half), || {
            format!("`rates` must have {half} numbers, which is half of a head's width")
        })?;
        floats(inputs[0].sizes)
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::keeping(0)
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::piece("rotary", |x, _| match &self.rates {
            Some(rates) => cast(burn_lean::rotary_with_rates(cast(x), rates)),
            None => cast(burn_lean::rotary(cast(x), self.heads.get(), self.theta)),
        })
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let x: Tensor<3> = cast(call.floats());
        let rates = match &self.rates {
            Some(rates) => {
                Tensor::from_data(&rates[..], (call.device, DType::from(angle_type(&x))))
            }
            None => rotary_rates(&x, self.heads.get(), self.theta),
        };
        vec![turned(x, rates).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let rates =
            self.rates.as_ref().map_or(format!("{:?}", self.theta), |rates| format!("{rates:?}"));
        format!("rotary({}, {}, {rates})", call.inputs[0], self.heads)
    }

    fn rust(&self, call: &mut Rust) -> String {
        if !call.is_lean() {
            call.helper(include_str!("rotary/turned.rs"));
        }
        match &self.rates {
            Some(rates) if call.is_lean() => {
                format!("burn_lean::rotary_with_rates($0, &{rates:?})")
            }
            None if call.is_lean() => {
                format!("burn_lean::rotary($0, {}, {:?})", self.heads, self.theta)
            }
            Some(rates) => format!(
                "turned($0, Tensor::from_data({rates:?}, (device, burn::tensor::DType::F32)))"
            ),
            None => {
                call.helper(include_str!("rotary/rates.rs"));
                call.helper(ROTARY);
                format!("rotary($0, {}, {:?})", self.heads, self.theta)
            }
        }
    }
}

// `stock` runs the very functions that are exported.
include!("rotary/rates.rs");
include!("rotary/turned.rs");

const ROTARY: &str = "
fn rotary(x: Tensor<3>, heads: usize, theta: f64) -> Tensor<3> {
    let rates = rotary_rates(&x, heads, theta);
    turned(x, rates)
}";

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 8], "{ op = 'rotary', heads = 2 }", &[2, 3, 8]);
    assert_runs(&[2, 3, 8], "{ op = 'rotary', heads = 2, rates = [1, 0.3] }", &[2, 3, 8]);
    assert_refused(&[2, 3, 8], "{ op = 'rotary', heads = 2, rates = [1] }", "must have 2");
    assert_refused(&[2, 3, 6], "{ op = 'rotary', heads = 2 }", "must divide");
}
