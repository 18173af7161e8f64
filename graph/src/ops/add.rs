//! The sum of tensors, which are broadcast, and of a number.

use super::prelude::*;

inventory::submit!(Kind { names: "add", parse });

#[derive(Debug)]
struct Add {
    value: Option<f64>,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let value = layer.keys.number(&["value"]);
    layer.read_with(value.is_none().into(), usize::MAX);
    Arc::new(Add { value })
}

impl Add {
    fn sum<const D: usize>(&self, terms: impl Iterator<Item = Tensor<D>>) -> Tensor<D> {
        self.value
            .into_iter()
            .fold(terms.reduce(Tensor::add).expect("one or more"), Tensor::add_scalar)
    }
}

impl Op for Add {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(common_shape(inputs)?)
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits {
            follows_layout: true,
            is_sum: self.value.is_none(),
            ..Traits::keeping(0).per_token(true)
        }
    }

    fn stock(&self, call: Call) -> Vec<Any> {
        let terms = call.inputs.into_iter().map(Any::floats);
        vec![ranked!(call.output.len(), D => self.sum(terms.map(widened::<D>))).into()]
    }

    fn lean(&self, rank: usize) -> Lean<'_> {
        Lean::Own(Box::new(move |mut call, _| {
            if let [Any::Float(first), Any::Float(second)] = &call.inputs[..]
                && self.value.is_none()
                && first.shape() == second.shape()
                && burn_lean::branches::has_cpu_kernel(first)
            {
                return burn_lean::branches::join(call.floats(), call.floats());
            }
            if !(3..=5).contains(&rank) || call.output.len() != rank {
                return self.stock(call).remove(0).floats();
            }
            ranked!(rank, D in [3 4 5] => self.sum(by_channel::<D>(call)).movedim(D - 1, 1))
        }))
    }

    fn pytorch(&self, call: &mut Python) -> String {
        Vec::from_iter(call.inputs.iter().cloned().chain(self.value.map(python_float))).join(" + ")
    }

    fn rust(&self, call: &mut Rust) -> String {
        let mut terms = Vec::from_iter((0..call.inputs()).map(|at| call.widened(at)));
        if call.is_lean() && call.input(0).len() == call.output().len() {
            terms = vec![match terms.len() == 2 && self.value.is_none() {
                true => format!("burn_lean::layout::add({})", terms.join(", ")),
                false => format!("burn_lean::layout::sum(vec![{}])", terms.join(", ")),
            }];
        }
        Vec::from_iter(terms.into_iter().chain(self.value.map(rust_float))).join(" + ")
    }
}

pub(super) fn common_shape(inputs: &[Operand]) -> Result<Vec<Size>, Error> {
    inputs.iter().try_fold(Vec::new(), |shape, input| broadcast(&shape, input.sizes, input.name))
}

/// The inputs with their channels last, where a channels-last tensor is row-major.
pub(super) fn by_channel<const D: usize>(call: Call) -> impl Iterator<Item = Tensor<D>> {
    call.inputs.into_iter().map(|x| widened::<D>(x.floats()).movedim(1, D - 1))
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
        "{ op = 'linear', out = 2 }, { op = 'add', with = 'input' }",
        "doesn't match",
    );
}
