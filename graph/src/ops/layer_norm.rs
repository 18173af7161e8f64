//! Normalises over the last axes.

use super::prelude::*;
use burn::nn::{LayerNorm, LayerNormConfig};

inventory::submit!(Kind { names: "layer_norm", parse });

#[derive(Debug)]
struct Norm {
    axes: usize,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    Arc::new(Norm { axes: layer.keys.size(&["axes"]).unwrap_or(1) })
}

impl Op for Norm {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, String> {
        let x = inputs[0].dims;
        require(self.axes < x.len(), || {
            format!("its input {} has fewer than {} axes after the batch", show(x), self.axes)
        })?;
        floats(wide(x))
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let width: usize = inputs[0].dims.iter().rev().take(self.axes).product();
        let init = move |device: &Device| LayerNormConfig::new(width).init(device);
        Some(WeightSpec::new(vec![width], init, format!("nn.LayerNorm({width})")))
    }

    fn traits(&self) -> Traits {
        Traits::keeping(2)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (x, norm): (_, &LayerNorm) = (call.floats(), call.module());
        let rows = ranked!(call.input.len(), D => cast::<1, D>(x).reshape([-1, norm.gamma.dims()[0] as i64]));
        vec![reshaped(cast(norm.forward::<2>(cast(rows))), 2, call.output).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Stock
    }

    fn pytorch(&self, call: &Source) -> String {
        let x = &call.inputs[0];
        format!("{}({x}.flatten(-{})).reshape({x}.shape)", call.module, self.axes)
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'layer_norm', axes = 2 }", &[2, 3, 4]);
    assert_refused(&[2, 3], "{ op = 'layer_norm', axes = 2 }", "fewer than 2 axes");
}
