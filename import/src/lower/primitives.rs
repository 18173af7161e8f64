//! The layers that have no weights.

use super::{Lowering, Unsupported};
use crate::draft::{Key, Keys, Layer, Source};
use crate::graph::Node;

/// Burn's name for each function of one tensor, and the file's.
const FUNCTIONS: [(&str, &str); 17] = [
    ("Relu", "relu"),
    ("Gelu", "gelu"),
    ("Sigmoid", "sigmoid"),
    ("LogSigmoid", "log_sigmoid"),
    ("Tanh", "tanh"),
    ("Exp", "exp"),
    ("Log", "log"),
    ("Log1p", "log1p"),
    ("Sqrt", "sqrt"),
    ("Recip", "reciprocal"),
    ("Abs", "abs"),
    ("Neg", "neg"),
    ("Sin", "sin"),
    ("Cos", "cos"),
    ("Erf", "erf"),
    ("Floor", "floor"),
    ("Round", "round"),
];
/// Those that are recognised under the file's name.
const COMPOSITE_FUNCTIONS: [&str; 9] = [
    "square",
    "relu6",
    "hard_sigmoid",
    "hard_swish",
    "silu",
    "gelu_tanh",
    "selu",
    "softplus",
    "mish",
];
/// Those of a tensor and a number, with the file's key for the number.
const WITH_NUMBER: [(&str, &str, &str); 8] = [
    ("AddScalar", "add", "value"),
    ("SubScalar", "sub", "value"),
    ("MulScalar", "mul", "value"),
    ("DivScalar", "div", "value"),
    ("PowfScalar", "pow", "exponent"),
    ("LeakyRelu", "leaky_relu", "slope"),
    ("elu", "elu", "alpha"),
    ("dropout", "dropout", "p"),
];
/// Those of two tensors, with whether their order matters. Flags are floats of 0 and 1 here.
const OF_TWO: [(&str, &str, bool); 7] = [
    ("Add", "add", false),
    ("Mul", "mul", false),
    ("And", "mul", false),
    ("Or", "maximum", false),
    ("Sub", "sub", true),
    ("Div", "div", true),
    ("Matmul", "matmul", true),
];
/// Each with whether it is the opposite of the file's. Burn adds `Elem` for a comparison with a number.
const COMPARISONS: [(&str, &str, bool); 6] = [
    ("Equal", "equal", false),
    ("Lower", "less", false),
    ("Greater", "greater", false),
    ("NotEqual", "equal", true),
    ("GreaterEqual", "less", true),
    ("LowerEqual", "greater", true),
];

impl Lowering<'_> {
    pub(super) fn primitive_layers(&mut self, node: &Node) -> Result<Vec<Source>, Unsupported> {
        let result = match self.graph.values[node.outputs[0]].dtype {
            // No layer computes integers, so the op that first makes them is the one to name.
            dtype if dtype.is_float() || dtype.is_bool() => {
                self.pointwise(node).map_or_else(|| self.other(node), Ok)?
            }
            _ if node.inputs.iter().any(|input| self.graph.values[*input].dtype.is_float()) => {
                return Err(Unsupported(""));
            }
            _ => Source::Data(0),
        };
        Ok(vec![result])
    }

    /// A layer on the node's first input.
    fn on_input(&mut self, op: &'static str, node: &Node, keys: Keys) -> Source {
        let x = self.floats(node.inputs[0]);
        self.apply(op, x, keys)
    }

    fn on_both_inputs(&mut self, op: &'static str, node: &Node, is_ordered: bool) -> Source {
        let mut operands = [0, 1].map(|at| self.floats(node.inputs[at]));
        // The file reads best where each layer continues from the one before.
        if !is_ordered && operands[1].layer() > operands[0].layer() {
            operands.reverse();
        }
        self.combine(op, operands, Vec::new())
    }

    fn negated(&mut self, flags: Source) -> Source {
        self.apply("equal", flags, vec![("value", 0.0.into())])
    }

    fn pointwise(&mut self, node: &Node) -> Option<Source> {
        let kind = &*node.kind;
        let renamed = FUNCTIONS.iter().find(|(own, _)| *own == kind).map(|(_, op)| op);
        if let Some(op) = renamed.or(COMPOSITE_FUNCTIONS.iter().find(|own| **own == kind)) {
            return Some(self.on_input(op, node, Vec::new()));
        }
        if let Some((_, op, key)) = WITH_NUMBER.iter().find(|(own, ..)| *own == kind) {
            return Some(self.on_input(op, node, vec![(key, node.scalars[0].into())]));
        }
        if let Some((_, op, is_ordered)) = OF_TWO.iter().find(|(own, ..)| *own == kind) {
            return Some(self.on_both_inputs(op, node, *is_ordered));
        }
        let (_, op, is_opposite) =
            COMPARISONS.iter().find(|(own, ..)| *own == kind.trim_end_matches("Elem"))?;
        let flags = match node.scalars.first() {
            Some(number) => self.on_input(op, node, vec![("value", (*number).into())]),
            None => self.on_both_inputs(op, node, true),
        };
        Some(if *is_opposite { self.negated(flags) } else { flags })
    }

    fn other(&mut self, node: &Node) -> Result<Source, Unsupported> {
        let graph = self.graph;
        let (x, y) = (graph.dims(node.inputs[0]), graph.dims(node.outputs[0]));
        let axis = || ("axis", node.axis().into());
        Ok(match &*node.kind {
            "IntoFloat" => self.floats(node.inputs[0]),
            "Sign" => self.on_input("sign", node, Vec::new()),
            "Not" => self.on_input("equal", node, vec![("value", 0.0.into())]),
            "clamp" => {
                let [least, most] = [(0, f64::NEG_INFINITY), (1, f64::INFINITY)]
                    .map(|(at, none)| Key::unless(node.scalars[at], none));
                self.on_input("clamp", node, vec![("min", least), ("max", most)])
            }
            "PRelu" => {
                let (scaled, is_negative) = (
                    self.on_both_inputs("mul", node, true),
                    self.on_input("less", node, vec![("value", 0.0.into())]),
                );
                let reads = vec![
                    ("from", vec![self.floats(node.inputs[0])]),
                    ("mask", vec![is_negative]),
                    ("with", vec![scaled]),
                ];
                self.push(Layer { op: "masked_fill", reads, ..Default::default() })
            }
            "MaskFill" | "MaskWhere" => {
                let mut reads = vec![
                    ("from", vec![self.floats(node.inputs[0])]),
                    ("mask", vec![self.flags(node.inputs[1], false)]),
                ];
                reads.extend(node.inputs.get(2).map(|other| ("with", vec![self.floats(*other)])));
                let keys = node.scalars.iter().map(|value| ("value", (*value).into())).collect();
                self.push(Layer { op: "masked_fill", keys, reads, ..Default::default() })
            }
            "Softmax" => self.on_input("softmax", node, vec![axis()]),
            "LogSoftmax" => self.on_input("log_softmax", node, vec![axis()]),
            "CumSum" => self.on_input("cumsum", node, vec![axis()]),
            "SumDim" | "MeanDim" | "MaxDim" | "MinDim" => {
                self.on_input(reduction(node), node, vec![axis(), ("keep", true.into())])
            }
            "SumDims" => self.on_input(
                "sum",
                node,
                vec![("axes", node.numbers("axes")[..].into()), ("keep", true.into())],
            ),
            "Sum" | "Mean" | "Max" | "Min" => self.on_input(
                reduction(node),
                node,
                vec![("axes", Vec::from_iter(0..x.len())[..].into())],
            ),
            "Reshape" if self.only_view(node.inputs[0]).is_some() => self.floats(node.inputs[0]),
            "Reshape" => {
                let own = self.floats(node.inputs[0]);
                self.reshape(own, x, y)
            }
            "Permute" => {
                let permuted =
                    self.on_input("permute", node, vec![("axes", node.numbers("axes")[..].into())]);
                self.idle_if(node.numbers("axes").is_sorted());
                permuted
            }
            "Expand" => self.on_input("expand", node, vec![("shape", y.into())]),
            "RepeatDim" => self.on_input(
                "tile",
                node,
                vec![axis(), ("times", node.numbers("times")[0].into())],
            ),
            "Flip" => {
                let own = self.floats(node.inputs[0]);
                node.numbers("axes")
                    .into_iter()
                    .fold(own, |own, axis| self.apply("flip", own, vec![("axis", axis.into())]))
            }
            "Cat" => {
                let mut parts = Vec::from_iter(node.inputs.iter().map(|part| self.floats(*part)));
                let (first, keys) = (parts.remove(0), vec![("axis", Key::unless(node.axis(), 1))]);
                let reads = vec![("from", vec![first]), ("with", parts)];
                if node.inputs.len() == 1 {
                    first
                } else {
                    self.push(Layer { op: "concat", keys, reads, ..Default::default() })
                }
            }
            kind @ ("Select" | "Gather") => {
                let operands =
                    [self.floats(node.inputs[0]), self.indices(node.inputs[1], x[node.axis()])];
                self.combine(
                    if kind == "Select" { "take" } else { "gather" },
                    operands,
                    vec![axis()],
                )
            }
            "Slice" => self.slice(node)?,
            "SliceAssign" => {
                let ranges = ranges(node, x)
                    .filter(|all| all.iter().all(|[.., step]| *step == 1))
                    .ok_or(Unsupported(" with a step"))?;
                let whole =
                    self.full(node.inputs[0]).unwrap_or_else(|| self.floats(node.inputs[0]));
                let (operands, start) = (
                    [whole, self.floats(node.inputs[1])],
                    Vec::from_iter(ranges.iter().map(|own| own[0])),
                );
                self.combine("slice_assign", operands, vec![("start", start[..].into())])
            }
            "Pad" => self.pad(node),
            "MaxPool1d" | "MaxPool2d" | "AvgPool1d" | "AvgPool2d" => self.pool(node)?,
            "AdaptiveAvgPool1d" | "AdaptiveAvgPool2d" | "AdaptiveAvgPool3d" => {
                self.on_input("adaptive_avg_pool", node, vec![("size", Key::per_axis(&y[2..]))])
            }
            "Interpolate" => self.upsample(node)?,
            _ => return Err(Unsupported("")),
        })
    }

    /// A file slices one axis at a time.
    fn slice(&mut self, node: &Node) -> Result<Source, Unsupported> {
        let (graph, input) = (self.graph, node.inputs[0]);
        let all = ranges(node, graph.dims(input)).ok_or(Unsupported(" with a negative step"))?;
        let mut x = self.floats(input);
        for (axis, ([start, end, step], &len)) in all.into_iter().zip(graph.dims(input)).enumerate()
        {
            let from_end = |at: usize| {
                if at == len { Key::Omitted } else { Key::Whole(at as i64 - len as i64) }
            };
            let keys = vec![
                ("axis", axis.into()),
                (
                    "start",
                    if start == 0 {
                        Key::Omitted
                    } else {
                        Key::AnyOf(vec![start.into(), from_end(start)])
                    },
                ),
                ("end", Key::AnyOf(vec![end.into(), from_end(end)])),
                ("step", Key::unless(step, 1)),
            ];
            x = self.apply("slice", x, keys);
            self.idle_if([start, end, step] == [0, len, 1]);
            if !graph.values[input].origins.batch {
                self.draft.limits.push([end.into(), len.into()]);
            }
        }
        Ok(x)
    }

    fn pad(&mut self, node: &Node) -> Source {
        let (mode, sides) = (node.attributes["mode"].as_str(), node.numbers("padding"));
        let mut from_last_axis = Vec::from_iter(sides.chunks(2).rev().flatten().copied());
        // The batch and the channels are left out where they can be, as the modes other than a constant need.
        while from_last_axis.len() + 4 > sides.len()
            && from_last_axis.len() > 2
            && from_last_axis.ends_with(&[0, 0])
        {
            from_last_axis.truncate(from_last_axis.len() - 2);
        }
        let filling = match mode {
            Some(mode) => ("mode", if mode == "Edge" { "replicate" } else { "reflect" }.into()),
            None => (
                "value",
                Key::unless(
                    node.attributes["mode"]["Constant"]["Float"]
                        .as_f64()
                        .unwrap_or(f64::NEG_INFINITY),
                    0.0,
                ),
            ),
        };
        self.on_input("pad", node, vec![("padding", from_last_axis[..].into()), filling])
    }

    fn pool(&mut self, node: &Node) -> Result<Source, Unsupported> {
        if node.numbers("dilation").iter().any(|dilation| *dilation != 1) {
            return Err(Unsupported(" with a dilation"));
        }
        let [kernel, stride, padding] =
            ["kernel_size", "stride", "padding"].map(|key| Key::per_axis(&node.numbers(key)));
        let is_max = node.kind.starts_with("Max");
        let keys = vec![
            ("kernel", kernel.clone()),
            ("stride", Key::unless(stride, kernel)),
            ("padding", Key::unless(padding, 0)),
            ("ceil_mode", Key::unless(node.flag("ceil_mode"), false)),
            ("count_include_pad", Key::unless(is_max || node.flag("count_include_pad"), true)),
        ];
        let op = [["avg_pool1d", "avg_pool2d"], ["max_pool1d", "max_pool2d"]][usize::from(is_max)]
            [usize::from(node.kind.ends_with("2d"))];
        Ok(self.on_input(op, node, keys))
    }

    /// It has both `scale` and `size`, of which the file keeps one.
    fn upsample(&mut self, node: &Node) -> Result<Source, Unsupported> {
        let (from, to) =
            (&self.graph.dims(node.inputs[0])[2..], &self.graph.dims(node.outputs[0])[2..]);
        let is_whole = from.iter().zip(to).all(|(from, to)| to.is_multiple_of(*from));
        let options = &node.attributes["options"];
        let mut keys = match options["mode"].as_str().unwrap_or_default() {
            "Nearest" => Vec::new(),
            "NearestExact" if is_whole => Vec::new(),
            "Bilinear" => vec![
                ("mode", "bilinear".into()),
                ("align_corners", Key::unless(options["align_corners"] == true, false)),
            ],
            _ => return Err(Unsupported(" in a mode other than nearest and bilinear")),
        };
        let scale = Vec::from_iter(from.iter().zip(to).map(|(from, to)| to / from));
        keys.extend([
            ("scale", if is_whole { Key::per_axis(&scale) } else { Key::Omitted }),
            ("size", to.into()),
        ]);
        Ok(self.on_input("upsample", node, keys))
    }
}

fn reduction(node: &Node) -> &'static str {
    let name = node.kind.trim_end_matches("Dim").to_lowercase();
    ["sum", "mean", "max"].into_iter().find(|op| *op == name).unwrap_or("min")
}

/// The start, the end and the step on each axis, or `None` if one goes backward.
fn ranges(node: &Node, dims: &[usize]) -> Option<Vec<[usize; 3]>> {
    let slices: Vec<burn::tensor::Slice> =
        serde_json::from_value(node.attributes["ranges"].clone()).ok()?;
    let of_axis = |(axis, len): (usize, &usize)| {
        let (range, step) =
            slices.get(axis).map_or((0..*len, 1), |slice| slice.to_range_and_step(*len));
        Some([range.start, range.end, step.try_into().ok()?])
    };
    dims.iter().enumerate().map(of_axis).collect()
}
