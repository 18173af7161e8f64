//! The sum of tensors of one shape.

use super::prelude::*;
use crate::keys::Keys;
use toml::Value;

inventory::submit!(Kind { names: "add", parse });

#[derive(Debug)]
struct Add;

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    read_with(layer);
    Arc::new(Add)
}

impl Op for Add {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, String> {
        require_alike(inputs, None)?;
        floats(wide(inputs[0].dims))
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::keeping(0)
    }

    fn stock(&self, call: Call) -> Vec<Any> {
        let terms = call.inputs.into_iter().map(Any::floats);
        vec![ranked!(call.input.len(), D => terms.map(cast::<1, D>).reduce(Tensor::add).expect("two or more")).into()]
    }

    fn lean(&self, rank: usize) -> Lean<'_> {
        if !(3..=5).contains(&rank) {
            return Lean::Stock;
        }
        Lean::Own(Box::new(move |call, _| {
            ranked!(rank, D in [3 4 5] => {
                by_channel::<D>(call).reduce(Tensor::add).expect("two or more").movedim(D - 1, 1)
            })
        }))
    }

    fn pytorch(&self, call: &Source) -> String {
        call.inputs.join(" + ")
    }
}

/// The key that `add` and `concat` share.
pub(super) fn read_with(layer: &mut Layer) {
    let names = |_: &Keys, value: &Value| match value.as_array() {
        Some(names) => names.iter().map(|name| name.as_str().map(str::to_owned)).collect(),
        None => Some(vec![value.as_str()?.to_owned()]),
    };
    let names =
        layer.keys.read(&["with"], "the name of an earlier tensor, or a list of names", names);
    layer.with = layer.keys.need("with", names.filter(|names: &Vec<String>| !names.is_empty()));
}

/// All inputs must agree, but for the axis `free`.
pub(super) fn require_alike(inputs: &[Operand], free: Option<usize>) -> Result<(), String> {
    let x = inputs[0].dims;
    inputs.iter().try_for_each(|Operand { dims, name, .. }| {
        let matches = dims.len() == x.len()
            && (0..x.len()).all(|axis| Some(axis) == free || dims[axis] == x[axis]);
        require(matches, || format!("{} doesn't match `{name}` {}", show(x), show(dims)))
    })
}

/// The inputs with their channels last, where a channels-last tensor is row-major.
pub(super) fn by_channel<const D: usize>(call: Call) -> impl Iterator<Item = Tensor<D>> {
    call.inputs.into_iter().map(|x| cast::<1, D>(x.floats()).movedim(1, D - 1))
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3, 4],
        "{ op = 'relu' }, { op = 'add', with = ['input', 'input'] }",
        &[2, 3, 4],
    );
    assert_refused(
        &[2, 3],
        "{ op = 'linear', out = 1 }, { op = 'add', with = 'input' }",
        "doesn't match",
    );
}
