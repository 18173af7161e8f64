//! Repeats a tensor along one axis. Unlike `expand`, it makes copies.

use super::prelude::*;
use super::row_major;

inventory::submit!(Kind { names: "tile repeat_dim", parse });

#[derive(Debug)]
struct Tile {
    axis: usize,
    times: Size,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let (axis, times) = (layer.axis_or_last(), layer.keys.size(&["times"]));
    Arc::new(Tile { axis, times: layer.keys.need("times", times) })
}

impl Op for Tile {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let mut y = inputs[0].sizes.to_vec();
        y[self.axis] = y[self.axis] * self.times;
        floats(y)
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits { has_known_fault: true, ..Traits::keeping(0) }
    }

    fn lean(&self, rank: usize) -> Lean<'_> {
        row_major::lean(self, rank)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![ranked!(call.input.len(), D => cast::<1, D>(call.floats()).repeat_dim(self.axis, self.times.get())).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let mut times = vec![Size::from(1); call.rank];
        times[self.axis] = self.times;
        format!("{}.repeat({times:?})", call.inputs[0])
    }

    fn rust(&self, call: &mut Rust) -> String {
        row_major::in_rust(call, format!("$0.repeat_dim({}, {})", self.axis, self.times))
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3], "{ op = 'tile', axis = 0, times = 3 }", &[6, 3]);
    assert_refused(&[2, 3], "{ op = 'tile' }", "`times` is missing");
}
