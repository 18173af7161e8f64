//! Writes a smaller tensor over a part of the input.

use super::prelude::*;

inventory::submit!(Kind { names: "slice_assign", parse });

/// Where the part starts on each axis.
#[derive(Debug)]
struct Assign(Vec<Size>);

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.read_with(1, 1);
    let (rank, keys) = (layer.rank, &mut layer.keys);
    let start =
        keys.read(&["start"], &format!("a list of {rank} whole numbers from 0"), |keys, value| {
            keys.formulas(value, 0).filter(|start| start.len() == rank)
        });
    Arc::new(Assign(start.unwrap_or(vec![0.into(); rank])))
}

impl Op for Assign {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let (x, Operand { dims: part, name, .. }, start) =
            (inputs[0].dims, &inputs[1], values(&self.0));
        let fits =
            part.len() == x.len() && (0..x.len()).all(|axis| start[axis] + part[axis] <= x[axis]);
        require(fits, || {
            format!("`{name}` {} does not fit into {} at {}", show(part), show(x), show(&start))
        })?;
        floats(inputs[0].sizes)
    }

    bare!(Traits::keeping(0));

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (x, part, start) = (call.floats(), call.floats(), values(&self.0));
        let range = |axis: usize| start[axis]..start[axis] + part.shape()[axis];
        vec![ranked!(call.input.len(), D => cast::<1, D>(x).slice_assign(std::array::from_fn::<_, D, _>(range), cast(part))).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("slice_assign({}, {:?})", call.inputs.join(", "), self.0)
    }

    fn rust(&self, call: &mut Rust) -> String {
        call.helper(ASSIGN);
        format!("assign_at($0, $1, {:?})", self.0)
    }
}

const ASSIGN: &str = "
fn assign_at<const D: usize>(x: Tensor<D>, part: Tensor<D>, start: [usize; D]) -> Tensor<D> {
    let ranges: [_; D] = std::array::from_fn(|axis| start[axis]..start[axis] + part.dims()[axis]);
    x.slice_assign(ranges, part)
}";

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    let layers = |start| {
        format!(
            "{{ op = 'full', shape = [2, 5] }}, {{ op = 'slice_assign', with = 'input', start = {start} }}"
        )
    };
    assert_runs(&[2, 3], &layers("[0, 2]"), &[2, 5]);
    assert_refused(&[2, 3], &layers("[0, 3]"), "does not fit");
}
