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
    matmul: Matmul,
}

/// How `stock` treats the axes before the last. Their memory differs, since a broadcast weight gets a gradient for each sample.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Matmul {
    /// Burn's `linear` chooses one of the other two by the shapes.
    ByShapes,
    /// They are merged into the rows of one matrix.
    Merged,
    /// The weight is broadcast over them.
    Batched,
}

impl Matmul {
    fn apply<const D: usize>(
        self,
        x: Tensor<D>,
        weight: Tensor<2>,
        bias: Option<Tensor<1>>,
    ) -> Tensor<D> {
        match self {
            _ if D < 3 => linear(x, weight, bias),
            Self::ByShapes => linear(x, weight, bias),
            Self::Merged => merged_linear(x, weight, bias),
            Self::Batched => batched_linear(x, weight, bias),
        }
    }

    /// The same as a line of Rust, given the weight and the bias.
    fn rust(self, call: &mut Rust, weight: &str, bias: &str) -> String {
        let function = match self {
            Self::Merged if call.input(0).len() > 2 => {
                call.helper(include_str!("linear/merged.rs"));
                "merged_linear"
            }
            Self::Batched if call.input(0).len() > 2 => {
                call.helper(include_str!("linear/batched.rs"));
                "batched_linear"
            }
            _ => "burn::tensor::module::linear",
        };
        format!("{function}($0, {weight}, {bias})")
    }
}

// `stock` runs the very functions that are exported.
include!("linear/merged.rs");
include!("linear/batched.rs");

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Own,
    /// The matrix is an embedding's table.
    Tied,
    /// A frozen matrix, and a trained product of this rank beside it.
    Lora(Lora),
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Lora {
    rank: Size,
    scale: f64,
    /// Whether `stock` adds the product to the matrix in each pass, as Burn's `apply_lora` does.
    is_merged: bool,
}

impl Lora {
    fn scaled<const D: usize>(self, narrow: Tensor<D>) -> Tensor<D> {
        if self.scale == 1.0 { narrow } else { narrow * self.scale }
    }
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
    let (scale, is_merged) =
        (keys.positive(&["lora_scale"]).unwrap_or(1.0), keys.flag("lora_merged").unwrap_or(false));
    let rank = rank.map(|rank| Lora { rank, scale, is_merged });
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
    let matmul = keys
        .choice("matmul", &[("merged", Matmul::Merged), ("batched", Matmul::Batched)])
        .unwrap_or(Matmul::ByShapes);
    Arc::new(Dense { out: keys.need("out", out), bias: bias.unwrap_or(true), form, matmul })
}

impl Op for Dense {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(x.len() > 1, || format!("its input {} has only the batch axis", show(x)))?;
        floats([&inputs[0].sizes[..x.len() - 1], &[self.out]].concat())
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (Self { out, bias, form, .. }, width) = (*self, *inputs[0].sizes.last()?);
        let init = move |device: &Device| {
            LinearConfig::new(width.get(), out.get()).with_bias(bias).init(device)
        };
        let pytorch = format!("nn.Linear({width}, {out}, {})", python_bool(bias));
        Some(match form {
            Form::Own => WeightSpec::new(values(&[width, out]), init, pytorch),
            Form::Tied => super::embedding::table(out, width),
            Form::Lora(Lora { rank, scale, is_merged }) => {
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
                    format!("Adapted({pytorch}, {rank}, {scale:?}, {})", python_bool(is_merged)),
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
                Form::Own => {
                    let Linear { weight, bias } = call.module();
                    self.matmul.apply(x, weight.val(), bias.as_ref().map(|bias| bias.val()))
                }
                Form::Tied => self.matmul.apply(x, call.module::<Embedding>().weight.val().transpose(), None),
                Form::Lora(lora) if lora.is_merged => {
                    let Adapted { base, down, up } = call.module();
                    let weight = base.weight.val() + down.weight.val().matmul(up.weight.val()) * lora.scale;
                    self.matmul.apply(x, weight, base.bias.as_ref().map(|bias| bias.val()))
                }
                Form::Lora(lora) => {
                    let Adapted { base, down, up } = call.module();
                    base.forward(x.clone()) + up.forward(lora.scaled(down.forward(x)))
                }
            }
        }).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        match self.form {
            Form::Own => Lean::Projection(|weights| Projection::new(weights.get())),
            Form::Tied => Lean::Projection(|weights| Projection::tied(weights.get())),
            Form::Lora(lora) => Lean::piece("linear", move |x, call| {
                let Adapted { base, down, up } = call.module();
                burn_lean::linear(base, x.clone())
                    + burn_lean::linear(up, lora.scaled(burn_lean::linear(down, x)))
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
            Form::Own => match call.layer("Linear", format!("{width}, {out}"), &[bias]) {
                forward if self.matmul == Matmul::ByShapes => forward,
                _ => self.matmul.rust(
                    call,
                    "$m.weight.val()",
                    "$m.bias.as_ref().map(|bias| bias.val())",
                ),
            },
            Form::Tied => self.matmul.rust(call, "$m.weight.val().transpose()", "None"),
            Form::Lora(Lora { rank, scale, is_merged }) => {
                call.helper(ADAPTED);
                call.helper(if is_merged { MERGED } else { FACTORED });
                let base = format!("burn::nn::LinearConfig::new({width}, {out}){bias}");
                call.module("Adapted", format!("Adapted::new({base}, {rank}, device)"));
                format!(
                    "$m.{}($0, {scale:?})",
                    if is_merged { "forward_merged" } else { "forward" }
                )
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
}";

const FACTORED: &str = "
impl Adapted {
    fn forward<const D: usize>(&self, x: Tensor<D>, scale: f64) -> Tensor<D> {
        self.base.forward(x.clone()) + self.up.forward(self.down.forward(x) * scale)
    }
}";

const MERGED: &str = "
impl Adapted {
    /// Composes the dense matrix, as Burn's `apply_lora` does.
    fn forward_merged<const D: usize>(&self, x: Tensor<D>, scale: f64) -> Tensor<D> {
        let weight = self.base.weight.val() + self.down.weight.val().matmul(self.up.weight.val()) * scale;
        burn::tensor::module::linear(x, weight, self.base.bias.as_ref().map(|bias| bias.val()))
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
