//! The mean over all spatial axes.

use super::prelude::*;

inventory::submit!(Kind { names: "global_avg_pool", parse: |_| Arc::new(GlobalAverage) });

#[derive(Debug)]
struct GlobalAverage;

impl Op for GlobalAverage {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        require_spatial(inputs[0].dims)?;
        floats(&inputs[0].sizes[..2])
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::keeping(0)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (x, rank) = (call.floats(), call.input.len());
        let means = ranked!(rank, D => cast::<1, D>(x).mean_dims(&Vec::from_iter(2..rank)));
        vec![reshaped(means, call.output).into()]
    }

    fn lean(&self, rank: usize) -> Lean<'_> {
        if rank > 5 {
            return Lean::Stock;
        }
        Lean::Own(Box::new(
            move |mut call, _| ranked!(rank, D in [3 4 5] => burn_lean::global_avg_pool::<D>(cast(call.floats()))),
        ))
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("{}.mean({:?})", call.inputs[0], Vec::from_iter(2..call.rank))
    }

    fn rust(&self, call: &mut Rust) -> String {
        let rank = call.input(0).len();
        let stock =
            format!("$0.mean_dims(&{:?}).flatten::<2>(1, {})", Vec::from_iter(2..rank), rank - 1);
        call.either(stock, "burn_lean::global_avg_pool($0)")
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4, 5], "{ op = 'global_avg_pool' }", &[2, 3]);
    assert_runs(&[2, 3, 2, 2, 2, 2], "{ op = 'global_avg_pool' }", &[2, 3]);
}
