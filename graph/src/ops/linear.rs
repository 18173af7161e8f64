//! A matrix and a bias, on the last axis.

use super::prelude::*;
use burn::nn::{Embedding, Linear, LinearConfig};
use burn::tensor::module::linear;
use burn_lean::Projection;
use burn_repro_recorder::{dequantize, quantize};

inventory::submit!(Kind { names: "linear", parse });

#[derive(Clone, Copy, Debug)]
struct Dense {
    out: Size,
    bias: bool,
    form: Form,
    matmul: Matmul,
    /// The bits of a frozen matrix that is quantized.
    bits: Option<usize>,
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
include!("linear/adapter.rs");
include!("linear/scheme.rs");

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
    Arc::new(Dense {
        out: keys.need("out", out),
        bias: bias.unwrap_or(true),
        form,
        matmul,
        bits: None,
    })
}

impl Op for Dense {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(x.len() > 1, || format!("its input {} has only the batch axis", show(x)))?;
        floats([&inputs[0].sizes[..x.len() - 1], &[self.out]].concat())
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (Self { out, bias, form, bits, .. }, width) = (*self, *inputs[0].sizes.last()?);
        let init = move |device: &Device| {
            let layer = LinearConfig::new(width.get(), out.get()).with_bias(bias).init(device);
            let Some(scheme) = bits.and_then(|bits| scheme(bits, out.get())) else { return layer };
            let Linear { weight, bias } = layer.no_grad();
            // A recording takes whatever `init_mapper` reads to be held for good.
            let (id, shape) = (weight.id, weight.lazy_shape());
            let packed = move |_: &Device, _| quantize(weight.into_value(), &scheme);
            Linear {
                weight: burn::module::Param::uninitialized(
                    id,
                    packed,
                    device.clone(),
                    false,
                    shape,
                ),
                bias,
            }
        };
        let pytorch = format!("nn.Linear({width}, {out}, {})", python_bool(bias));
        Some(match form {
            Form::Own => {
                let mut spec = WeightSpec::new(values(&[width, out]), init, pytorch);
                spec.is_frozen = bits.is_some();
                spec
            }
            Form::Tied => super::embedding::table(out, width),
            Form::Lora(Lora { rank, scale, is_merged }) => {
                let adapted = move |device: &Device| Adapted {
                    base: init(device).no_grad(),
                    down: factor(width.get(), rank.get(), device),
                    up: factor(rank.get(), out.get(), device),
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
        Traits {
            is_adapter: matches!(self.form, Form::Lora(_)),
            ..Traits::keeping(1).in_half().per_token(true)
        }
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        vec![ranked!(call.input.len(), D => {
            let x: Tensor<D> = cast(call.floats());
            match self.form {
                Form::Own => {
                    let Linear { weight, bias } = call.module();
                    self.matmul.apply(x, dequantize(weight.val()), bias.as_ref().map(|bias| bias.val()))
                }
                Form::Tied => self.matmul.apply(x, call.module::<Embedding>().weight.val().transpose(), None),
                Form::Lora(lora) if lora.is_merged => {
                    let Adapted { base, down, up } = call.module();
                    let [down, up] = [down, up].map(|factor| for_input(factor, &x).weight.val());
                    let weight = dequantize(base.weight.val()) + down.matmul(up) * lora.scale;
                    self.matmul.apply(x, weight, base.bias.as_ref().map(|bias| bias.val()))
                }
                Form::Lora(lora) => {
                    let Adapted { base, down, up } = call.module();
                    let [down, up] = [down, up].map(|factor| for_input(factor, &x));
                    let y = self.matmul.apply(x.clone(), dequantize(base.weight.val()), base.bias.as_ref().map(|bias| bias.val()));
                    y + up.forward(lora.scaled(down.forward(x)))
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
                let [down, up] = [down, up].map(|factor| for_input(factor, &x));
                burn_lean::linear(base, x.clone())
                    + burn_lean::linear(&up, lora.scaled(burn_lean::linear(&down, x)))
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
        let mut init = format!(
            "burn::nn::LinearConfig::new({width}, {out}){}.init(device)",
            call.setter("bias", self.bias, true)
        );
        let mut weight = "$m.weight.val()".to_owned();
        if let Some(bits) = self.bits {
            call.helper(include_str!("linear/scheme.rs"));
            call.helper(QUANTIZED);
            (init, weight) = (format!("quantized({init}, {bits})"), weight + ".dequantize()");
        }
        let (projection, bias) = match self.form {
            Form::Own => {
                call.module("burn::nn::Linear", init);
                ("burn_lean::Projection::new(&$m)", "$m.bias.as_ref().map(|bias| bias.val())")
            }
            Form::Tied => {
                weight += ".transpose()";
                ("burn_lean::Projection::tied(&$m)", "None")
            }
            Form::Lora(Lora { rank, scale, is_merged }) => {
                let (method, source) = match is_merged {
                    _ if call.is_lean() => ("forward_lean", LEAN),
                    true => ("forward_merged", MERGED),
                    false => ("forward", FACTORED),
                };
                [include_str!("linear/adapter.rs"), ADAPTED, source]
                    .into_iter()
                    .for_each(|helper| call.helper(helper));
                call.module("Adapted", format!("Adapted::new({init}, {rank}, device)"));
                return format!("$m.{method}($0, {scale:?})");
            }
        };
        call.projection = Some(projection);
        match call.lean {
            Some(lean) if self.form == Form::Own && !lean.ends_segment => {
                "burn_lean::linear(&$m, $0)".to_owned()
            }
            Some(lean) => format!("{projection}{}.forward($0)", lean.ending()),
            None if self.form == Form::Own
                && self.matmul == Matmul::ByShapes
                && self.bits.is_none() =>
            {
                "$m.forward($0)".to_owned()
            }
            None => self.matmul.rust(call, &weight, bias),
        }
    }

    fn tuned(&self, Tuning { rank, bits }: Tuning) -> Option<Arc<dyn Op>> {
        let adapter = rank.map(|rank| Form::Lora(Lora { rank, scale: 1.0, is_merged: false }));
        Some(Arc::new(match self.form {
            Form::Tied => *self,
            Form::Own => Self { form: adapter.unwrap_or(Form::Own), bits, ..*self },
            Form::Lora(_) => Self { bits, ..*self },
        }))
    }
}

const QUANTIZED: &str = "
/// Freezes the layer, and quantizes its matrix when that is first used.
fn quantized(layer: burn::nn::Linear, bits: usize) -> Linear {
    let Linear { weight, bias } = layer.no_grad();
    let Some(scheme) = scheme(bits, weight.lazy_shape()[1]) else { return Linear { weight, bias } };
    Linear { weight: weight.init_mapper(move |matrix| matrix.quantize_dynamic(&scheme)), bias }
}";

const ADAPTED: &str = "
/// A frozen matrix, and a trained product of low rank beside it.
#[derive(Module, Debug)]
struct Adapted {
    base: burn::nn::Linear,
    down: Linear,
    up: Linear,
}

impl Adapted {
    fn new(base: Linear, rank: usize, device: &Device) -> Self {
        let [inputs, outputs] = base.weight.lazy_shape().dims();
        Self { base: base.no_grad(), down: factor(inputs, rank, device), up: factor(rank, outputs, device) }
    }
}";

const FACTORED: &str = "
impl Adapted {
    fn forward<const D: usize>(&self, x: Tensor<D>, scale: f64) -> Tensor<D> {
        let [down, up] = [&self.down, &self.up].map(|factor| for_input(factor, &x));
        let (weight, bias) = (self.base.weight.val().dequantize(), self.base.bias.as_ref().map(|bias| bias.val()));
        burn::tensor::module::linear(x.clone(), weight, bias) + up.forward(down.forward(x) * scale)
    }
}";

const MERGED: &str = "
impl Adapted {
    /// Composes the dense matrix, as Burn's `apply_lora` does.
    fn forward_merged<const D: usize>(&self, x: Tensor<D>, scale: f64) -> Tensor<D> {
        let [down, up] = [&self.down, &self.up].map(|factor| for_input(factor, &x).weight.val());
        let weight = self.base.weight.val().dequantize() + down.matmul(up) * scale;
        burn::tensor::module::linear(x, weight, self.base.bias.as_ref().map(|bias| bias.val()))
    }
}";

const LEAN: &str = "
impl Adapted {
    fn forward_lean<const D: usize>(&self, x: Tensor<D>, scale: f64) -> Tensor<D> {
        let [down, up] = [&self.down, &self.up].map(|factor| for_input(factor, &x));
        burn_lean::linear(&self.base, x.clone()) + burn_lean::linear(&up, burn_lean::linear(&down, x) * scale)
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
