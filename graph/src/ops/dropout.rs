//! Zeroes a share of the values in training, and scales the rest up.

use super::prelude::*;
use burn::nn::DropoutConfig;

inventory::submit!(Kind { names: "dropout", parse });

#[derive(Debug)]
struct Dropout {
    p: f64,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    Arc::new(Dropout { p: layer.keys.rate("p").unwrap_or(0.5) })
}

impl Op for Dropout {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(inputs[0].sizes)
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits { differs_in_training: true, is_per_token: true, ..Traits::keeping(0) }
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let dropout = DropoutConfig::new(if call.has_dropout { self.p } else { 0.0 }).init();
        vec![ranked!(call.input.len(), D => dropout.forward::<D>(cast(call.floats()))).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::piece("dropout", |x, call| {
            burn_lean::dropout(
                &DropoutConfig::new(if call.has_dropout { self.p } else { 0.0 }).init(),
                x,
            )
        })
    }

    fn pytorch(&self, call: &mut Python) -> String {
        call.field = Some(format!("nn.Dropout({:?})", self.p));
        call.forward()
    }

    fn rust(&self, call: &mut Rust) -> String {
        call.module(
            "burn::nn::Dropout",
            format!("burn::nn::DropoutConfig::new({:?}).init()", self.p),
        );
        call.either("$m.forward($0)".to_owned(), "burn_lean::dropout(&$m, $0)")
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3], "{ op = 'dropout', p = 0 }", &[2, 3]);
    assert_refused(&[2, 3], "{ op = 'dropout', p = 1 }", "below 1");
}
