//! Puts the axes in another order.

use super::prelude::*;
use super::row_major;

inventory::submit!(Kind { names: "permute", parse });

#[derive(Debug)]
struct Permute {
    axes: Vec<usize>,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let (rank, keys) = (layer.rank, &mut layer.keys);
    let expected = format!("a list, each an axis from 0 to {}", rank - 1);
    let axes = keys.read(&["axes", "dims", "order"], &expected, |keys, value| {
        value.as_array()?.iter().map(|item| keys.axis(item, rank)).collect()
    });
    Arc::new(Permute { axes: keys.need("axes", axes) })
}

impl Op for Permute {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let (x, axes) = (inputs[0].dims, &self.axes);
        let is_permutation = axes.len() == x.len() && (0..x.len()).all(|axis| axes.contains(&axis));
        require(is_permutation, || {
            format!("{} must name each axis of {} once", show(axes), show(x))
        })?;
        floats(Vec::from_iter(axes.iter().map(|axis| inputs[0].sizes[*axis])))
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits { has_known_fault: true, ..Traits::keeping(0) }
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![ranked!(call.input.len(), D => cast::<1, D>(call.floats()).permute(array::<_, D>(&self.axes))).into()]
    }

    fn lean(&self, rank: usize) -> Lean<'_> {
        row_major::lean(self, rank)
    }

    /// A GPU reduces these orders rightly, and they are too common to pay a copy for: the channels
    /// first or last, and an attention's heads before its tokens. A mix of them spoils only a sum over the batch.
    fn needs_lean_form(&self, input: &[usize], net_sums_over_batch: bool) -> bool {
        let last = input.len() - 1;
        let channels_last = [0].into_iter().chain(2..=last).chain([1]);
        let channels_first = [0, last].into_iter().chain(1..last);
        let axes = || self.axes.iter().copied();
        let is_usual = axes().eq(channels_last)
            || axes().eq(channels_first)
            || self.axes == [0, 2, 1, 3] && !net_sums_over_batch;
        // An axis of size 1 has the stride of its neighbour, so Burn may sort it to the wrong place.
        !is_usual || axes().enumerate().any(|(to, from)| to != from && input[from] == 1)
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("{}.permute({:?})", call.inputs[0], self.axes)
    }

    fn rust(&self, call: &mut Rust) -> String {
        row_major::in_rust(call, format!("$0.permute({:?})", self.axes))
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'permute', axes = [0, -1, 1] }", &[2, 4, 3]);
    assert_refused(&[2, 3], "{ op = 'permute', axes = [0, 0] }", "each axis");
}
