//! The mean over windows that give an output of a stated size.

use super::planes::{by_planes, resampled};
use super::prelude::*;
use burn::tensor::module::adaptive_avg_pool2d;
use burn_lean::resample::Map;

inventory::submit!(Kind {
    names: "adaptive_avg_pool adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
    parse
});

#[derive(Debug)]
struct Pool(Vec<Size>);

fn parse(Layer { keys, rank, .. }: &mut Layer) -> Arc<dyn Op> {
    let size = keys.sizes(&["size", "output_size"], rank.saturating_sub(2));
    Arc::new(Pool(keys.need("size", size)))
}

impl Op for Pool {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require_axes(x, self.0.len().clamp(1, 3))?;
        floats([&inputs[0].sizes[..2], &self.0].concat())
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::keeping(0)
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        resampled(|_| Map::Adaptive, |call| self.stock(call))
    }

    fn stock(&self, call: Call) -> Vec<Any> {
        vec![by_planes(call, |x, _, size| adaptive_avg_pool2d(x, size)).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("F.adaptive_avg_pool{}d({}, {:?})", self.0.len(), call.inputs[0], self.0)
    }

    fn rust(&self, call: &mut Rust) -> String {
        let stock = super::planes::in_rust(call, |x, _, size| {
            format!("burn::tensor::module::adaptive_avg_pool2d({x}, {size})")
        });
        super::planes::resampled_in_rust(call, |_| Map::Adaptive, stock)
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 7, 5], "{ op = 'AdaptiveAvgPool2d', output_size = [3, 1] }", &[2, 3, 3, 1]);
    assert_refused(&[2, 3], "{ op = 'adaptive_avg_pool', size = 1 }", "1 more");
}
