//! Convolution over one to three axes, plain or transposed.

use super::prelude::*;
use burn::module::{Initializer, Param};
use burn::tensor::module;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions, PadMode};

inventory::submit!(Kind { names: "conv1d", parse: |layer| parse(1, false, layer) });
inventory::submit!(Kind { names: "conv2d", parse: |layer| parse(2, false, layer) });
inventory::submit!(Kind { names: "conv3d", parse: |layer| parse(3, false, layer) });
inventory::submit!(Kind { names: "conv_transpose1d", parse: |layer| parse(1, true, layer) });
inventory::submit!(Kind { names: "conv_transpose2d", parse: |layer| parse(2, true, layer) });
inventory::submit!(Kind { names: "conv_transpose3d", parse: |layer| parse(3, true, layer) });

#[derive(Clone, Debug)]
struct Conv {
    out: Size,
    kernel: Vec<usize>,
    stride: Vec<usize>,
    /// Before and after, on each axis.
    padding: Vec<(usize, usize)>,
    dilation: Vec<usize>,
    groups: Size,
    bias: bool,
    /// `Some` makes it a transposed convolution.
    output_padding: Option<Vec<usize>>,
    /// Its filter is another layer's result, as under weight norm or a mask. It then has no bias.
    is_given: bool,
}

fn parse(axes: usize, is_transposed: bool, layer: &mut Layer) -> Arc<dyn Op> {
    layer.may_state("in_channels", 1);
    let (is_given, keys) = (layer.read_operand("filter"), &mut layer.keys);
    let (out, kernel) =
        (keys.size(&["out", "out_channels"]), keys.per_axis(&["kernel", "kernel_size"], axes, 1));
    let (out, kernel): (_, Vec<usize>) = (keys.need("out", out), keys.need("kernel", kernel));
    let [stride, dilation] =
        ["stride", "dilation"].map(|key| keys.per_axis(&[key], axes, 1).unwrap_or(vec![1; axes]));
    let can_be_same = !is_transposed && stride.iter().all(|stride| *stride == 1);
    let expected = format!(
        "a whole number, a list of {axes}, \"valid\", or for a plain convolution of stride 1 \"same\""
    );
    let padding = keys.read(&["padding"], &expected, |keys, value| match value.as_str() {
        Some("valid") => Some(vec![(0, 0); axes]),
        Some("same") if can_be_same => {
            let totals =
                kernel.iter().zip(&dilation).map(|(kernel, dilation)| (kernel - 1) * dilation);
            Some(totals.map(|total| (total / 2, total - total / 2)).collect())
        }
        _ => Some(
            keys.spread(value, axes, 0)?.into_iter().map(|padding| (padding, padding)).collect(),
        ),
    });
    Arc::new(Conv {
        out,
        kernel,
        stride,
        padding: padding.unwrap_or(vec![(0, 0); axes]),
        dilation,
        groups: keys.size(&["groups"]).unwrap_or(1.into()),
        bias: !is_given && keys.flag("bias").unwrap_or(true),
        is_given,
        output_padding: is_transposed
            .then(|| keys.per_axis(&["output_padding"], axes, 0).unwrap_or(vec![0; axes])),
    })
}

impl Op for Conv {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require_axes(x, self.kernel.len())?;
        let (sizes, [out, groups]) = (inputs[0].sizes, [self.out, self.groups].map(Size::get));
        require(x[1].is_multiple_of(groups) && out.is_multiple_of(groups), || {
            format!("{groups} groups must divide both {} and {out} channels", x[1])
        })?;
        if let Some(Operand { dims, name, .. }) = inputs.get(1) {
            let shape = self.filter(x[1]);
            require(*dims == shape, || {
                format!("its filter must be {}, but `{name}` is {}", show(&shape), show(dims))
            })?;
        }
        let (mut y, mut padded) = (vec![sizes[0], self.out], sizes[..2].to_vec());
        for axis in 0..self.kernel.len() {
            let (input, stride) = (sizes[2 + axis], self.stride[axis]);
            let span = Size::from(self.kernel[axis] - 1) * self.dilation[axis] + 1;
            let padding = Size::from(self.padding[axis].0) + self.padding[axis].1;
            padded.push(input + padding);
            y.push(match &self.output_padding {
                Some(extra) => {
                    require(extra[axis] < self.stride[axis].max(self.dilation[axis]), || {
                        "`output_padding` must be below `stride` or below `dilation`".into()
                    })?;
                    (input - 1) * stride + span - padding + extra[axis]
                }
                None if span.value() > (input + padding).value() => {
                    return Err(format!(
                        "the kernel {} is longer than its input {}",
                        show(&self.kernel),
                        show(x)
                    )
                    .into());
                }
                None => (input + padding - span) / stride + 1,
            });
        }
        checked("its padded input", padded)?;
        floats(y)
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (&Self { out, groups, bias, .. }, channels) = (self, inputs[0].sizes[1]);
        let Self { kernel, stride, dilation, .. } = self;
        let (kind, extra) = match &self.output_padding {
            _ if self.is_given => return None,
            Some(extra) => ("ConvTranspose", format!(", output_padding={extra:?}")),
            None => ("Conv", String::new()),
        };
        let padding = self.python_padding();
        let pytorch = format!(
            "nn.{kind}{}d({channels}, {out}, {kernel:?}, stride={stride:?}, padding={padding}, \
             dilation={dilation:?}, groups={groups}, bias={}{extra})",
            kernel.len(),
            python_bool(bias)
        );
        let (shape, bias) = (self.filter(channels.get()), bias.then_some(out.get()));
        Some(WeightSpec::new(
            shape.clone(),
            move |device| Filters::new(&shape, bias, device),
            pytorch,
        ))
    }

    fn traits(&self) -> Traits {
        let has_known_fault = self.out.value() == 1
            || match self.kernel.len() {
                1 => self.groups.value() > 1 && self.stride[0] > 1,
                3 => (0..3).any(|axis| self.kernel[axis] * self.dilation[axis] < self.stride[axis]),
                _ => false,
            };
        Traits { has_workspace: true, has_known_fault, ..Traits::keeping(1).in_half() }
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (mut x, (weight, bias), mut conv) =
            (call.floats(), self.values(&mut call), self.clone());
        let axes = self.kernel.len();
        if !self.is_even() {
            let padding =
                [vec![(0, 0); 2], std::mem::replace(&mut conv.padding, vec![(0, 0); axes])]
                    .concat();
            x = ranked!(axes + 2, D in [3 4 5] => padded(cast::<1, D>(x), array::<_, D>(&padding), PadMode::Constant(0.0)));
        }
        vec![match (axes, self.output_padding.is_some()) {
            (1, false) => module::conv1d(cast(x), cast(weight), bias, conv.options::<1>()).into(),
            (2, false) => module::conv2d(cast(x), cast(weight), bias, conv.options::<2>()).into(),
            (_, false) => module::conv3d(cast(x), cast(weight), bias, conv.options::<3>()).into(),
            (1, true) => {
                module::conv_transpose1d(cast(x), cast(weight), bias, conv.transposed()).into()
            }
            (2, true) => {
                module::conv_transpose2d(cast(x), cast(weight), bias, conv.transposed()).into()
            }
            (_, true) => {
                module::conv_transpose3d(cast(x), cast(weight), bias, conv.transposed()).into()
            }
        }]
    }

    fn lean(&self, rank: usize) -> Lean<'_> {
        Lean::Own(Box::new(move |mut call, conv| {
            let (x, (weight, bias)) = (call.floats(), self.values(&mut call));
            ranked!(rank, D in [3 4 5] => match self.output_padding {
                None => conv.apply::<D, { D - 2 }>(cast(x), cast(weight), bias, self.options()),
                Some(_) => conv.apply_transposed::<D, { D - 2 }>(cast(x), cast(weight), bias, self.transposed()),
            })
        }))
    }

    fn pytorch(&self, call: &mut Python) -> String {
        if !self.is_given {
            return call.forward();
        }
        let Self { stride, dilation, groups, .. } = self;
        let (kind, extra) = self.output_padding.as_ref().map_or(("", String::new()), |extra| {
            ("_transpose", format!(", output_padding={extra:?}"))
        });
        format!(
            "F.conv{kind}{}d({}, stride={stride:?}, padding={}, dilation={dilation:?}, groups={groups}{extra})",
            stride.len(),
            call.inputs.join(", "),
            self.python_padding()
        )
    }

    fn rust(&self, call: &mut Rust) -> String {
        let Self { out, kernel, stride, dilation, groups, output_padding, .. } = self;
        let (axes, channels) = (kernel.len(), call.input(0)[1]);
        let lean = call.lean.map(|lean| {
            let workspace = lean
                .workspace_kib
                .map_or_else(String::new, |kib| format!(".workspace({kib} << 10)"));
            format!("burn_lean::Conv::new(){workspace}{}", lean.ending())
        });
        let (x, padding) = match self.is_even() {
            true => {
                ("$0".to_owned(), Vec::from_iter(self.padding.iter().map(|(before, _)| *before)))
            }
            false => {
                let all = [&[(0, 0); 2][..], &self.padding].concat();
                (
                    format!("$0.pad({all:?}, burn::tensor::ops::PadMode::Constant(0.0))"),
                    vec![0; axes],
                )
            }
        };
        let [kind, function] = if output_padding.is_some() {
            ["ConvTranspose", "conv_transpose"]
        } else {
            ["Conv", "conv"]
        };
        let mut weights = "$1, None";
        if !self.is_given {
            let sizes = |sizes: &[usize]| {
                if axes == 1 { sizes[0].to_string() } else { format!("{sizes:?}") }
            };
            let ends = if axes == 1 && output_padding.is_none() {
                format!("{channels}, {out}")
            } else {
                format!("[{channels}, {out}]")
            };
            let explicit = |padding: &[usize]| {
                let sides = Vec::from_iter(
                    padding.repeat(if axes < 3 { 2 } else { 1 }).iter().map(usize::to_string),
                );
                format!("burn::nn::PaddingConfig{axes}d::Explicit({})", sides.join(", "))
            };
            let pads: &dyn Fn(&[usize]) -> String =
                if output_padding.is_some() { &sizes } else { &explicit };
            let (zeros, ones) = (vec![0; axes], vec![1; axes]);
            let set =
                |name, text: &dyn Fn(&[usize]) -> String, value: &[usize], default: &[usize]| {
                    call.setter(
                        name,
                        format_args!("{}", text(value)),
                        format_args!("{}", text(default)),
                    )
                };
            let setters = [
                set("stride", &sizes, stride, &ones),
                set("padding", pads, &padding, &zeros),
                set("padding_out", &sizes, output_padding.as_ref().unwrap_or(&zeros), &zeros),
                set("dilation", &sizes, dilation, &ones),
                call.setter("groups", *groups, 1.into()),
                call.setter("bias", self.bias, true),
            ];
            let name = format!("burn::nn::conv::{kind}{axes}d");
            let init = format!(
                "{name}Config::new({ends}, {}){}.init(device)",
                sizes(kernel),
                setters.concat()
            );
            match (call.module(name, init), lean.as_deref()) {
                (true, None) => return format!("$m.forward({x})"),
                (true, Some("burn_lean::Conv::new()")) if self.is_even() => {
                    return "burn_lean::conv(&$m, $0)".to_owned();
                }
                (true, Some(conv)) if self.is_even() => return format!("{conv}.forward(&$m, $0)"),
                _ => {}
            }
            weights = "$m.weight.val(), $m.bias.as_ref().map(burn::module::Param::val)";
        }
        let extra =
            output_padding.as_ref().map_or_else(String::new, |extra| format!("{extra:?}, "));
        if let Some(conv) = lean {
            let (method, new, padding) = match output_padding {
                Some(_) => ("apply_transposed", "new", format!("{padding:?}")),
                None => ("apply", "new_with_padding", format!("{:?}", self.padding)),
            };
            return format!(
                "{conv}.{method}($0, {weights}, burn::tensor::ops::{kind}Options::{new}({stride:?}, {padding}, {extra}{dilation:?}, {groups}))"
            );
        }
        format!(
            "burn::tensor::module::{function}{axes}d({x}, {weights}, \
                 burn::tensor::ops::{kind}Options::new({stride:?}, {padding:?}, {extra}{dilation:?}, {groups}))"
        )
    }
}

impl Conv {
    fn filter(&self, channels: usize) -> Vec<usize> {
        let front = if self.output_padding.is_some() {
            [channels, self.out.get() / self.groups.get()]
        } else {
            [self.out.get(), channels / self.groups.get()]
        };
        [&front[..], &self.kernel].concat()
    }

    fn values(&self, call: &mut Call) -> (Floats, Option<Tensor<1>>) {
        if self.is_given { (call.floats(), None) } else { call.module::<Filters>().values() }
    }

    fn python_padding(&self) -> String {
        let before = Vec::from_iter(self.padding.iter().map(|(before, _)| before));
        if self.is_even() { format!("{before:?}") } else { "'same'".to_owned() }
    }

    fn is_even(&self) -> bool {
        self.padding.iter().all(|(before, after)| before == after)
    }

    fn options<const N: usize>(&self) -> ConvOptions<N> {
        ConvOptions::new_with_padding(
            array(&self.stride),
            array(&self.padding),
            array(&self.dilation),
            self.groups.get(),
        )
    }

    fn transposed<const N: usize>(&self) -> ConvTransposeOptions<N> {
        let padding = array::<_, N>(&self.padding).map(|(before, _)| before);
        let extra = self.output_padding.as_deref().map_or([0; N], array);
        ConvTransposeOptions::new(
            array(&self.stride),
            padding,
            extra,
            array(&self.dilation),
            self.groups.get(),
        )
    }
}

/// Initialised as Burn's and PyTorch's layers are.
#[derive(Module, Debug)]
struct Filter<const D: usize> {
    weight: Param<Tensor<D>>,
    bias: Option<Param<Tensor<1>>>,
}

impl<const D: usize> Filter<D> {
    fn new(shape: &[usize], bias: Option<usize>, device: &Device) -> Self {
        let init = Initializer::KaimingUniform { gain: 3f64.sqrt().recip(), fan_out_only: false };
        let fan_in = Some(shape[1..].iter().product());
        let bias = bias.map(|len| init.init_with([len], fan_in, None, device));
        Self { weight: init.init_with(array::<_, D>(shape), fan_in, None, device), bias }
    }

    fn values(&self) -> (Floats, Option<Tensor<1>>) {
        (cast(self.weight.val()), self.bias.as_ref().map(Param::val))
    }
}

#[derive(Module, Debug)]
enum Filters {
    Line(Filter<3>),
    Plane(Filter<4>),
    Volume(Filter<5>),
}

impl Filters {
    fn new(shape: &[usize], bias: Option<usize>, device: &Device) -> Self {
        match shape.len() {
            3 => Self::Line(Filter::new(shape, bias, device)),
            4 => Self::Plane(Filter::new(shape, bias, device)),
            _ => Self::Volume(Filter::new(shape, bias, device)),
        }
    }

    fn values(&self) -> (Floats, Option<Tensor<1>>) {
        match self {
            Self::Line(filter) => filter.values(),
            Self::Plane(filter) => filter.values(),
            Self::Volume(filter) => filter.values(),
        }
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 4, 9, 8],
        "{ op = 'conv2d', out = 6, kernel = [2, 3], padding = 'same', groups = 2 }",
        &[2, 6, 9, 8],
    );
    assert_runs(
        &[2, 4, 5],
        "{ op = 'conv_transpose1d', out = 3, kernel = 3, stride = 2, output_padding = 1 }",
        &[2, 3, 12],
    );
}
