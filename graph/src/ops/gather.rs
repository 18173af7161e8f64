//! Picks along one axis by a tensor of indices. One that is out of range takes the nearest end.

use super::prelude::*;

inventory::submit!(Kind { names: "take index_select", parse: |layer| parse(false, layer) });
inventory::submit!(Kind { names: "gather", parse: |layer| parse(true, layer) });

#[derive(Debug)]
struct Pick {
    axis: usize,
    /// Whether each index picks one value, or else a whole slice.
    is_pointwise: bool,
}

fn parse(is_pointwise: bool, layer: &mut Layer) -> Arc<dyn Op> {
    layer.read_with(1, 1);
    Arc::new(Pick { axis: layer.axis_or_last(), is_pointwise })
}

impl Op for Pick {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let (x, Operand { dims: indices, name, .. }) = (inputs[0].dims, &inputs[1]);
        if !self.is_pointwise {
            let x = inputs[0].sizes;
            return floats([&x[..self.axis], inputs[1].sizes, &x[self.axis + 1..]].concat());
        }
        let matches = indices.len() == x.len()
            && (0..x.len()).all(|axis| axis == self.axis || indices[axis] == x[axis]);
        require(matches, || format!("{} doesn't match `{name}` {}", show(x), show(indices)))?;
        floats(inputs[1].sizes)
    }

    bare!(Traits { any_kind_from: 1, ..Traits::keeping(0) });

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (x, indices, count) = (call.floats(), call.inputs.remove(0), call.input[self.axis]);
        let picked =
            call.output.iter().product::<usize>() / (call.input.iter().product::<usize>() / count);
        vec![ranked!(call.input.len(), D => match self.is_pointwise {
            true => cast(cast::<1, D>(x).gather(self.axis, indices.indices(array::<_, D>(call.output), count))),
            false => reshaped(cast::<1, D>(x).select(self.axis, indices.indices([picked], count)), call.output),
        }).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let (x, axis) = (&call.inputs[0], self.axis);
        let indices =
            format!("{}.float().round().long().clamp(0, {x}.shape[{axis}] - 1)", call.inputs[1]);
        match self.is_pointwise {
            true => format!("{x}.gather({axis}, {indices})"),
            false => {
                format!("{x}.index_select({axis}, {indices}.flatten()).reshape({})", call.output)
            }
        }
    }

    fn rust(&self, call: &mut Rust) -> String {
        let (axis, indices) = (self.axis, call.integers(1));
        let last = call.of_shapes(|dims| (dims[0][axis] - 1).as_i64());
        match self.is_pointwise {
            true => format!("$0.gather({axis}, {indices}.clamp(0, {last}))"),
            false => format!(
                "$0.select({axis}, {indices}.reshape([-1]).clamp(0, {last})).reshape({})",
                call.shape()
            ),
        }
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3], "{ op = 'take', axis = 0, with = 'input' }", &[2, 3, 3]);
    assert_runs(&[2, 3], "{ op = 'gather', with = 'input' }", &[2, 3]);
}
