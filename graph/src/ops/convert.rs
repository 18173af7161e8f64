//! Between floats and integers, and off the graph.

use super::prelude::*;
use burn::backend::{Dispatch, ops::IntTensorOps};
use burn::tensor::DType;

inventory::submit!(Kind { names: "float", parse: |_| Arc::new(Convert::Float) });
inventory::submit!(Kind { names: "int", parse });
inventory::submit!(Kind { names: "detach", parse: |_| Arc::new(Convert::Detach) });

#[derive(Clone, Copy, Debug, PartialEq)]
enum Convert {
    Float,
    /// Rounded, and held below this.
    Int(Size),
    Detach,
}

fn parse(Layer { keys, .. }: &mut Layer) -> Arc<dyn Op> {
    let below = keys.size(&["below"]);
    Arc::new(Convert::Int(keys.need("below", below)))
}

impl Op for Convert {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let element = if matches!(self, Self::Int(_)) { Element::Int } else { Element::Float };
        Ok(vec![Type::new(inputs[0].sizes.to_vec(), element)])
    }

    bare!(this => match *this {
        Self::Float => Traits { converts: true, any_kind_from: 0, ..Traits::keeping(0) },
        Self::Int(below) => Traits { converts: true, any_kind_from: 0, makes_tokens: Some(below), stops_gradient: true, ..Traits::keeping(0) },
        Self::Detach => Traits { stops_gradient: true, ..Traits::keeping(0) },
    });

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let x = call.inputs.remove(0);
        vec![match *self {
            Self::Float => Any::Float(match (x.converted(), call.device.settings().float_dtype) {
                (x, own) if DType::from(own).size() < x.dtype().size() => x.cast(own),
                (x, _) => x,
            }),
            Self::Detach => Any::Float(x.floats().detach().set_require_grad(false)),
            Self::Int(below) => {
                let flat = x.indices([call.input.iter().product()], below.get()).into_dispatch();
                Any::Int(Tensor::from_dispatch(Dispatch::int_reshape(
                    flat,
                    call.input.to_vec().into(),
                )))
            }
        }]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        match self {
            Self::Float => format!("{}.to(torch.get_default_dtype())", call.inputs[0]),
            Self::Int(below) => {
                format!("{}.float().round().long().clamp(0, {below} - 1)", call.inputs[0])
            }
            Self::Detach => format!("{}.detach()", call.inputs[0]),
        }
    }

    fn rust(&self, call: &mut Rust) -> String {
        match self {
            Self::Float if call.is_exact => "$0.cast(device.settings().float_dtype)".to_owned(),
            Self::Float => call.floats(0),
            Self::Int(below) => format!("{}.clamp(0, {})", call.integers(0), (*below - 1).as_i64()),
            Self::Detach => "$0.detach().set_require_grad(false)".to_owned(),
        }
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3],
        "{ op = 'detach' }, { op = 'int', below = 4 }, { op = 'embedding', count = 4, out = 2 }",
        &[2, 3, 2],
    );
    assert_runs(&[2, 3], "{ op = 'int', below = 4 }, { op = 'float' }", &[2, 3]);
    assert_refused(
        &[2, 3],
        "{ op = 'int', below = 5 }, { op = 'embedding', count = 4, out = 2 }",
        "below 5",
    );
}
