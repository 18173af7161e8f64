//! A matrix and a bias, on the last axis.

use super::prelude::*;
use burn::nn::{Linear, LinearConfig};

inventory::submit!(Kind { names: "linear", parse });

#[derive(Clone, Copy, Debug)]
struct Dense {
    out: usize,
    bias: bool,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.may_state("in_features", layer.rank - 1);
    let keys = &mut layer.keys;
    let out = keys.size(&["out", "out_features"]);
    Arc::new(Dense { out: keys.need("out", out), bias: keys.flag("bias").unwrap_or(true) })
}

impl Op for Dense {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, String> {
        let x = inputs[0].dims;
        require(x.len() > 1, || format!("its input {} has only the batch axis", show(x)))?;
        floats(wide(&[&x[..x.len() - 1], &[self.out]].concat()))
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (Self { out, bias }, width) = (*self, *inputs[0].dims.last()?);
        let init =
            move |device: &Device| LinearConfig::new(width, out).with_bias(bias).init(device);
        Some(WeightSpec::new(
            vec![width, out],
            init,
            format!("nn.Linear({width}, {out}, {})", python_bool(bias)),
        ))
    }

    fn traits(&self) -> Traits {
        Traits::keeping(1)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let linear: &Linear = call.module();
        vec![ranked!(call.input.len(), D => linear.forward::<D>(cast(call.floats()))).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Stock
    }

    fn pytorch(&self, call: &Source) -> String {
        call.forward()
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'linear', out = 5, in_features = 4 }", &[2, 3, 5]);
    assert_refused(&[2, 3], "{ op = 'linear', out = 5, in_features = 4 }", "says that it takes 4");
}
