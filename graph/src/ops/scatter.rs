//! Adds values at indices along one axis, as a graph net sums its messages. An index that is out of range takes the nearest end.

use super::prelude::*;
use burn::tensor::IndexingUpdateOp::Add;

inventory::submit!(Kind { names: "index_add", parse: |layer| parse(false, layer) });
inventory::submit!(Kind { names: "scatter_add", parse: |layer| parse(true, layer) });

/// Its inputs are the tensor to add to, the values, and the indices.
#[derive(Debug)]
struct Scatter {
    axis: usize,
    /// Whether each index places one value, or else a whole slice.
    is_pointwise: bool,
}

fn parse(is_pointwise: bool, layer: &mut Layer) -> Arc<dyn Op> {
    layer.read_with(2, 2);
    Arc::new(Scatter { axis: layer.axis_or_last(), is_pointwise })
}

impl Op for Scatter {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let [x, added, indices] = [0, 1, 2].map(|at| inputs[at].dims);
        let fits = added.len() == x.len()
            && (0..x.len()).all(|axis| axis == self.axis || added[axis] == x[axis]);
        require(fits, || {
            format!("{} doesn't match `{}` {}", show(x), inputs[1].name, show(added))
        })?;
        let expected = if self.is_pointwise { added } else { &added[self.axis..=self.axis] };
        require(indices == expected, || {
            format!(
                "the indices `{}` are {}, and must be {}",
                inputs[2].name,
                show(indices),
                show(expected)
            )
        })?;
        floats(inputs[0].sizes)
    }

    bare!(Traits { any_kind_from: 2, ..Traits::keeping(0) });

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (x, added, indices, count) =
            (call.floats(), call.floats(), call.inputs.remove(0), call.input[self.axis]);
        vec![ranked!(call.input.len(), D => {
            let (x, added): (Tensor<D>, Tensor<D>) = (cast(x), cast(added));
            match self.is_pointwise {
                true => x.scatter(self.axis, indices.indices(added.dims(), count), added, Add),
                false => x.select_assign(self.axis, indices.indices([added.dims()[self.axis]], count), added, Add),
            }
        }).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let (x, axis, method) = (
            &call.inputs[0],
            self.axis,
            if self.is_pointwise { "scatter_add" } else { "index_add" },
        );
        let indices =
            format!("{}.float().round().long().clamp(0, {x}.shape[{axis}] - 1)", call.inputs[2]);
        format!("{x}.{method}({axis}, {indices}, {}.to({x}.dtype))", call.inputs[1])
    }

    fn rust(&self, call: &mut Rust) -> String {
        let (axis, method) =
            (self.axis, if self.is_pointwise { "scatter" } else { "select_assign" });
        let last = call.of_shapes(|dims| (dims[0][axis] - 1).as_i64());
        format!(
            "$0.{method}({axis}, {}.clamp(0, {last}), $1, burn::tensor::IndexingUpdateOp::Add)",
            call.integers(2)
        )
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3], "{ op = 'scatter_add', with = ['input', 'input'] }", &[2, 3]);
    assert_runs(
        &[2, 3],
        "{ op = 'sum', axes = [1], name = 'rows' }, { op = 'index_add', from = 'input', axis = 0, with = ['input', 'rows'] }",
        &[2, 3],
    );
    assert_refused(&[2, 3], "{ op = 'index_add', with = ['input', 'input'] }", "must be [3]");
}
