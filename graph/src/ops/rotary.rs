//! Turns each head of `[batch, tokens, width]` by its position, pairing its two halves.

use super::prelude::*;
use burn::tensor::DType;

inventory::submit!(Kind { names: "rotary", parse });

#[derive(Debug)]
struct Rotary {
    heads: Size,
    theta: f64,
}

fn parse(Layer { keys, .. }: &mut Layer) -> Arc<dyn Op> {
    let heads = keys.size(&["heads"]);
    Arc::new(Rotary {
        heads: keys.need("heads", heads),
        theta: keys.positive(&["theta"]).unwrap_or(1e4),
    })
}

impl Op for Rotary {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(x.len() == 3, || format!("its input {} must be batch, tokens and width", show(x)))?;
        require(x[2].is_multiple_of(2 * self.heads.get()), || {
            format!("twice {} heads must divide the width {}", self.heads.value(), x[2])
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
        Lean::piece("rotary", |x, _| cast(burn_lean::rotary(cast(x), self.heads.get(), self.theta)))
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let x: Tensor<3> = cast(call.floats());
        let ([batch, tokens, width], dtype) = (x.dims(), x.dtype());
        let half = width / self.heads.get() / 2;
        // Half precision cannot count the positions.
        let exact = if dtype == DType::F64 { dtype } else { DType::F32 };
        let counting = |len: usize| {
            Tensor::arange(0..len as i64, call.device).cast(burn::tensor::FloatDType::from(exact))
        };
        let rates = (counting(half) * (-self.theta.ln() / half as f64)).exp();
        let angles = counting(tokens).reshape([1, tokens, 1, 1]) * rates.reshape([1, 1, 1, half]);
        let (cos, sin) = (angles.clone().cos().cast(dtype), angles.sin().cast(dtype));
        let x = x.reshape([batch, tokens, self.heads.get(), 2 * half]);
        let (a, b) = (x.clone().narrow(3, 0, half), x.narrow(3, half, half));
        let turned = vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos + a * sin];
        vec![Tensor::cat(turned, 3).reshape([batch, tokens, width]).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("rotary({}, {}, {:?})", call.inputs[0], self.heads, self.theta)
    }

    fn rust(&self, call: &mut Rust) -> String {
        call.helper(ROTARY);
        format!("rotary($0, {}, {:?})", self.heads, self.theta)
    }
}

const ROTARY: &str = "
/// Turns each head by its position, pairing its two halves.
fn rotary(x: Tensor<3>, heads: usize, theta: f64) -> Tensor<3> {
    let ([batch, tokens, width], dtype) = (x.dims(), x.dtype());
    let half = width / heads / 2;
    let counting = |len: usize| Tensor::arange(0..len as i64, &x.device()).cast(burn::tensor::FloatDType::F32);
    let rates = (counting(half) * (-theta.ln() / half as f64)).exp();
    let angles = counting(tokens).reshape([1, tokens, 1, 1]) * rates.reshape([1, 1, 1, half]);
    let (cos, sin) = (angles.clone().cos().cast(dtype), angles.sin().cast(dtype));
    let x = x.reshape([batch, tokens, heads, 2 * half]);
    let (a, b) = (x.clone().narrow(3, 0, half), x.narrow(3, half, half));
    let turned = vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos + a * sin];
    Tensor::cat(turned, 3).reshape([batch, tokens, width])
}";

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 8], "{ op = 'rotary', heads = 2 }", &[2, 3, 8]);
    assert_refused(&[2, 3, 6], "{ op = 'rotary', heads = 2 }", "must divide");
}
