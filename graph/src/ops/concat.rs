//! Joins tensors along one axis.

use super::add::by_channel;
use super::prelude::*;

inventory::submit!(Kind { names: "concat cat", parse });

#[derive(Debug)]
struct Concat {
    axis: usize,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.read_with(1, usize::MAX);
    Arc::new(Concat { axis: layer.axis(&["axis", "dim"]).unwrap_or(1) })
}

impl Op for Concat {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(self.axis < x.len(), || format!("its input {} has no such axis", show(x)))?;
        for Operand { dims, name, .. } in inputs {
            let matches = dims.len() == x.len()
                && (0..x.len()).all(|axis| axis == self.axis || dims[axis] == x[axis]);
            require(matches, || format!("{} doesn't match `{name}` {}", show(x), show(dims)))?;
        }
        let mut y = inputs[0].sizes.to_vec();
        y[self.axis] =
            inputs.iter().fold(0.into(), |sum: Size, input| sum + input.sizes[self.axis]);
        floats(y)
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits { follows_layout: true, ..Traits::keeping(0) }
    }

    fn stock(&self, call: Call) -> Vec<Any> {
        let parts = call.inputs.into_iter().map(Any::floats);
        vec![
            ranked!(call.input.len(), D => Tensor::<D>::cat(parts.map(cast).collect(), self.axis))
                .into(),
        ]
    }

    fn lean(&self, rank: usize) -> Lean<'_> {
        Lean::Own(Box::new(move |mut call, _| {
            let parts = call.inputs.drain(..).map(Any::floats).collect();
            burn_lean::branches::concat(parts, self.axis).unwrap_or_else(|parts| {
                call.inputs.extend(parts.into_iter().map(Any::Float));
                if self.axis != 1 || !(3..=5).contains(&rank) {
                    return self.stock(call).remove(0).floats();
                }
                ranked!(rank, D in [3 4 5] => {
                    Tensor::cat(by_channel::<D>(call).collect(), D - 1).movedim(D - 1, 1)
                })
            })
        }))
    }

    fn pytorch(&self, call: &mut Python) -> String {
        format!("torch.cat([{}], {})", call.inputs.join(", "), self.axis)
    }

    fn rust(&self, call: &mut Rust) -> String {
        let parts = Vec::from_iter((0..call.inputs()).map(|at| format!("${at}")));
        let function = call.either("Tensor::cat".to_owned(), "burn_lean::layout::cat");
        format!("{function}(vec![{}], {})", parts.join(", "), self.axis)
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'relu' }, { op = 'concat', with = 'input' }", &[2, 6, 4]);
    assert_runs(&[2, 3], "{ op = 'cat', with = 'input', dim = -2 }", &[4, 3]);
}
