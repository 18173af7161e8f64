//! A matrix and a bias, on the last axis.

use super::prelude::*;
use burn::nn::{Embedding, Linear, LinearConfig};
use burn::tensor::module::linear;
use burn_lean::Projection;

inventory::submit!(Kind { names: "linear", parse });

#[derive(Clone, Copy, Debug)]
struct Dense {
    out: Size,
    bias: bool,
    form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Own,
    /// The matrix is an embedding's table.
    Tied,
    /// A frozen matrix, and a trained product of this rank beside it.
    Lora(Size),
}

#[derive(Module, Debug)]
struct Adapted {
    base: Linear,
    down: Linear,
    up: Linear,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.may_state("in_features", layer.rank - 1);
    let keys = &mut layer.keys;
    let (out, bias) = (keys.size(&["out", "out_features"]), keys.flag("bias"));
    let rank = keys.read(&["lora"], "a rank, or 0 for none", |keys, value| keys.formula(value, 0));
    // With a rank of 0 the source has no adapter, so it cannot follow that size.
    let unused = rank.filter(|rank| rank.value() == 0).map(|rank| keys.fix(rank));
    let rank = rank.filter(|_| unused.is_none());
    layer.weights_of = keys.text(&["tied"]);
    let form = match (&layer.weights_of, rank) {
        (None, rank) => rank.map_or(Form::Own, Form::Lora),
        (Some(_), None) if bias != Some(true) => Form::Tied,
        _ => {
            keys.refuse(
                "tied",
                "a tied layer has no bias and no `lora`; add a `parameter` for a bias".to_owned(),
            );
            Form::Tied
        }
    };
    Arc::new(Dense { out: keys.need("out", out), bias: bias.unwrap_or(true), form })
}

impl Op for Dense {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(x.len() > 1, || format!("its input {} has only the batch axis", show(x)))?;
        floats([&inputs[0].sizes[..x.len() - 1], &[self.out]].concat())
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (Self { out, bias, form }, width) = (*self, *inputs[0].sizes.last()?);
        let init = move |device: &Device| {
            LinearConfig::new(width.get(), out.get()).with_bias(bias).init(device)
        };
        let pytorch = format!("nn.Linear({width}, {out}, {})", python_bool(bias));
        Some(match form {
            Form::Own => WeightSpec::new(values(&[width, out]), init, pytorch),
            Form::Tied => super::embedding::table(out, width),
            Form::Lora(rank) => {
                let adapted = move |device: &Device| {
                    let factor = |from: Size, to: Size| {
                        LinearConfig::new(from.get(), to.get()).with_bias(false).init(device)
                    };
                    Adapted {
                        base: init(device).no_grad(),
                        down: factor(width, rank),
                        up: factor(rank, out),
                    }
                };
                WeightSpec::new(
                    vec![width.get(), out.get(), 1],
                    adapted,
                    format!("Adapted({pytorch}, {rank})"),
                )
            }
        })
    }

    fn traits(&self) -> Traits {
        Traits { is_adapter: matches!(self.form, Form::Lora(_)), ..Traits::keeping(1).in_half() }
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![ranked!(call.input.len(), D => {
            let x: Tensor<D> = cast(call.floats());
            match self.form {
                Form::Own => call.module::<Linear>().forward(x),
                Form::Tied => linear(x, call.module::<Embedding>().weight.val().transpose(), None),
                Form::Lora(_) => {
                    let Adapted { base, down, up } = call.module();
                    base.forward(x.clone()) + up.forward(down.forward(x))
                }
            }
        }).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        match self.form {
            Form::Own => Lean::Projection(|weights| Projection::new(weights.get())),
            Form::Tied => Lean::Projection(|weights| Projection::tied(weights.get())),
            Form::Lora(_) => Lean::piece("linear", |x, call| {
                let Adapted { base, down, up } = call.module();
                burn_lean::linear(base, x.clone())
                    + burn_lean::linear(up, burn_lean::linear(down, x))
            }),
        }
    }

    fn pytorch(&self, call: &mut Python) -> String {
        if self.form == Form::Tied {
            format!("F.linear({}, $m.weight)", call.inputs[0])
        } else {
            call.forward()
        }
    }

    fn rust(&self, call: &mut Rust) -> String {
        let (width, out) = (call.input(0)[call.input(0).len() - 1], self.out);
        let bias = call.setter("bias", self.bias, true);
        match self.form {
            Form::Own => call.layer("Linear", format!("{width}, {out}"), &[bias]),
            Form::Tied => {
                "burn::tensor::module::linear($0, $m.weight.val().transpose(), None)".to_owned()
            }
            Form::Lora(rank) => {
                call.helper(ADAPTED);
                let base = format!("burn::nn::LinearConfig::new({width}, {out}){bias}");
                call.module("Adapted", format!("Adapted::new({base}, {rank}, device)"));
                "$m.forward($0)".to_owned()
            }
        }
    }
}

const ADAPTED: &str = "
/// A frozen matrix, and a trained product of low rank beside it.
#[derive(Module, Debug)]
struct Adapted {
    base: burn::nn::Linear,
    down: Linear,
    up: Linear,
}

impl Adapted {
    fn new(base: LinearConfig, rank: usize, device: &Device) -> Self {
        let factor = |from, to| LinearConfig::new(from, to).with_bias(false).init(device);
        Self { base: base.init(device).no_grad(), down: factor(base.d_input, rank), up: factor(rank, base.d_output) }
    }

    fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        self.base.forward(x.clone()) + self.up.forward(self.down.forward(x))
    }
}";

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'linear', out = 5, in_features = 4 }", &[2, 3, 5]);
    assert_runs(
        &[2, 3],
        "{ op = 'embedding', count = 9, out = 4, name = 'e' }, { op = 'linear', out = 4, lora = 2 }, { op = 'linear', out = 9, tied = 'e' }",
        &[2, 3, 9],
    );
    assert_refused(&[2, 3], "{ op = 'linear', out = 5, in_features = 4 }", "says that it takes 4");
}
