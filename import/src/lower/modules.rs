//! The layers that have weights, and attention.

use super::{Lowering, Unsupported};
use crate::draft::{Key, Keys, Layer, Source};
use crate::graph::{Graph, Id, Node};
use crate::pattern::is_about;
use burn_std::{MatmulTransformAction, MatmulTransformAnalysis, MatmulTransformPolicy};
use std::collections::HashMap;

type Lowered = Result<Source, Unsupported>;

/// The module that has the weight at this path.
pub(super) fn module_of(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(module, _)| module)
}

/// Who reads each weight. A file's layer can own a weight only if nothing reads it in another way.
pub(super) struct Owners {
    readers: HashMap<Id, Vec<Node>>,
    /// The layer that has each weight.
    layers: HashMap<Id, Source>,
    /// The place of the first node that reads any weight.
    pub first_reader: Option<usize>,
}

impl Owners {
    pub fn of(graph: &Graph) -> Self {
        let (mut readers, mut first_reader) = (HashMap::<Id, Vec<Node>>::new(), None);
        for (at, node) in
            graph.nodes.iter().enumerate().filter_map(|(at, node)| Some((at, node.as_ref()?)))
        {
            for weight in node.inputs.iter().filter(|input| graph.weight(**input).is_some()) {
                readers.entry(*weight).or_default().push(node.clone());
                first_reader.get_or_insert(at);
            }
        }
        Self { readers, layers: HashMap::new(), first_reader }
    }

    /// Whether every reader of `weight` is the same module as `node`.
    fn is_only_for(&self, graph: &Graph, weight: Id, node: &Node) -> bool {
        let weights = |node: &Node| {
            Vec::from_iter(
                node.inputs.iter().copied().filter(|input| graph.weight(*input).is_some()),
            )
        };
        let is_same = |other: &Node| {
            other.kind == node.kind
                && weights(other) == weights(node)
                && !other.flag("is_transposed")
        };
        self.readers.get(&weight).is_some_and(|readers| readers.iter().all(is_same))
    }

    /// Whether it is an embedding's table, which later linear layers may share.
    fn is_table(&self, weight: Id) -> bool {
        let is_lookup = |node: &Node| node.kind == "Embedding";
        let is_tied = |node: &Node| node.flag("is_transposed") && node.inputs[0] != weight;
        self.readers.get(&weight).is_some_and(|all| {
            is_lookup(&all[0]) && all.iter().all(|own| is_lookup(own) || is_tied(own))
        })
    }
}

impl Lowering<'_> {
    /// A weight as a tensor, in the shape of its only reader if that is a reshape.
    pub(super) fn parameter(&mut self, value: Id) -> Option<Source> {
        let place = self.graph.values[value].weight?;
        let dims = self.graph.dims(self.only_view(value).unwrap_or(value));
        Some(self.push_parameter(place, dims))
    }

    pub(super) fn only_view(&self, weight: Id) -> Option<Id> {
        match &self.owners.readers.get(&weight)?[..] {
            [only]
                if only.kind == "Reshape" && !self.graph.values[only.outputs[0]].origins.batch =>
            {
                Some(only.outputs[0])
            }
            _ => None,
        }
    }

    fn push_parameter(&mut self, place: usize, dims: &[usize]) -> Source {
        let weight = &self.graph.run.weights[place];
        self.push(Layer {
            op: "parameter",
            keys: vec![
                ("shape", dims.into()),
                ("trainable", Key::unless(weight.is_trainable, true)),
            ],
            weights: vec![("weight".to_owned(), place)],
            path: Some(weight.path.clone()),
            ..Default::default()
        })
    }

    /// They take memory and count as parameters, though the loss does not depend on them.
    pub(super) fn unused_weights(&mut self) {
        let graph = self.graph;
        let mut is_used = Vec::from_iter(
            graph.run.weights.iter().map(|weight| weight.is_norm_training.is_some()),
        );
        self.owners
            .readers
            .keys()
            .filter_map(|value| graph.values[*value].weight)
            .for_each(|place| is_used[place] = true);
        let unused = Vec::from_iter(
            graph.run.weights.iter().enumerate().filter(|(place, _)| !is_used[*place]),
        );
        for (place, weight) in &unused {
            self.push_parameter(*place, &weight.dims);
        }
        if let [(_, first), others @ ..] = &unused[..] {
            let others = if others.is_empty() {
                String::new()
            } else {
                format!(" and {} more weights", others.len())
            };
            self.draft.notes.push(format!("The loss does not depend on `{}`{others}.", first.path));
        }
    }

    /// Whether one layer can own all these weights, which must then all train or all be frozen.
    fn can_own(&self, node: &Node, weights: &[Id]) -> bool {
        let trains = |weight: &Id| self.graph.weight(*weight).map(|own| own.is_trainable);
        weights.iter().all(|weight| {
            self.owners.is_only_for(self.graph, *weight, node)
                && trains(weight) == trains(&weights[0])
        })
    }

    /// A layer that has these weights as these fields, or shares them with an earlier layer.
    fn module<'f>(
        &mut self,
        mut layer: Layer,
        fields: impl IntoIterator<Item = &'f str>,
        weights: &[Id],
    ) -> Source {
        let first = self.graph.weight(weights[0]).expect("it is a weight");
        layer.path = layer.path.or(Some(module_of(&first.path).to_owned()));
        if let Some(owner) = self.owners.layers.get(&weights[0]) {
            layer.reads.push(("weights", vec![*owner]));
            return self.push(layer);
        }
        let places = weights.iter().filter_map(|weight| self.graph.values[*weight].weight);
        layer.weights = fields.into_iter().map(str::to_owned).zip(places).collect();
        // Under an adapter the first weight is the frozen one.
        let trains = weights
            .iter()
            .any(|weight| self.graph.weight(*weight).is_some_and(|own| own.is_trainable));
        layer.keys.push(("trainable", Key::unless(trains, true)));
        let source = self.push(layer);
        self.owners.layers.insert(weights[0], source);
        source
    }

    fn reading(&mut self, op: &'static str, x: Id, keys: Keys) -> Layer {
        Layer { op, keys, reads: vec![("from", vec![self.floats(x)])], ..Default::default() }
    }

    /// `op` of `x` and a vector that has a value for each place on the axis with `later` axes after it.
    fn with_vector(&mut self, op: &'static str, x: Source, vector: Id, later: usize) -> Source {
        let (own, dims) = (self.floats(vector), self.graph.dims(vector));
        let own = self.reshape(own, dims, &[dims, &vec![1; later]].concat());
        self.combine(op, [x, own], Vec::new())
    }

    /// `None` if the node is of another kind.
    pub(super) fn module_layers(
        &mut self,
        node: &Node,
    ) -> Option<Result<Vec<Source>, Unsupported>> {
        let lowered = match &*node.kind {
            "linear" => self.linear(node),
            "Embedding" => Ok(self.embedding(node)),
            "LayerNorm" => Ok(self.layer_norm(node)),
            "rms_norm" => self.norm("rms_norm", node, Vec::new()),
            "group_norm" => {
                self.norm("group_norm", node, vec![("groups", node.numbers("groups")[0].into())])
            }
            "batch_norm" => self.norm(
                "batch_norm",
                node,
                vec![("frozen", Key::unless(node.inputs.len() > 3, false))],
            ),
            "Conv1d" | "Conv2d" | "Conv3d" | "ConvTranspose1d" | "ConvTranspose2d"
            | "ConvTranspose3d" => Ok(self.conv(node)),
            "attention" => Ok(self.attention(node)),
            "recurrent" => return Some(self.recurrent(node)),
            _ => return None,
        };
        Some(lowered.map(|result| vec![result]))
    }

    fn linear(&mut self, node: &Node) -> Lowered {
        let (graph, x) = (self.graph, node.inputs[0]);
        let (matrices, bias) =
            node.inputs[1..].split_at(node.inputs.len() - 1 - usize::from(node.flag("has_bias")));
        let (dims, out) =
            (graph.dims(x), *graph.dims(node.outputs[0]).last().expect("it has an axis"));
        let analysis = MatmulTransformAnalysis::from_shapes(
            &dims.to_vec().into(),
            &[dims[dims.len() - 1], out].into(),
        );
        let would_merge = matches!(
            MatmulTransformPolicy::default().action(&analysis),
            MatmulTransformAction::MergeBatches { .. }
        );
        let form = match (node.flag("is_merged"), would_merge) {
            (true, false) => "merged".into(),
            (false, true) => "batched".into(),
            _ => Key::Omitted,
        };
        let owns_bias = bias.first().is_some_and(|bias| self.can_own(node, &[matrices[0], *bias]));
        let mut keys =
            vec![("out", out.into()), ("bias", Key::unless(owns_bias, true)), ("matmul", form)];
        let weights = [matrices, if owns_bias { bias } else { &[] }].concat();
        let y = match matrices {
            [table] if node.flag("is_transposed") && self.owners.is_table(*table) => {
                keys.remove(1);
                let mut layer = self.reading("linear", x, keys);
                layer.reads.push(("tied", vec![self.owners.layers[table]]));
                self.push(layer)
            }
            [_] if self.can_own(node, matrices) => {
                let layer = self.reading("linear", x, keys);
                self.module(layer, ["weight", "bias"], &weights)
            }
            [matrix] => {
                let mut operands = [x, *matrix].map(|value| self.floats(value));
                if node.flag("is_transposed") {
                    operands[1] =
                        self.apply("permute", operands[1], vec![("axes", [1, 0][..].into())]);
                }
                self.combine("matmul", operands, Vec::new())
            }
            _ if matrices.iter().all(|matrix| self.can_own(node, &[*matrix])) => {
                let (rank, scale) = (graph.dims(matrices[1])[1], Key::unless(node.scalars[0], 1.0));
                keys.extend([
                    ("lora", rank.into()),
                    ("lora_scale", scale),
                    ("lora_merged", true.into()),
                ]);
                let layer = self.reading("linear", x, keys);
                self.module(
                    layer,
                    ["base.weight", "down.weight", "up.weight", "base.bias"],
                    &weights,
                )
            }
            _ => return Err(Unsupported(" with a LoRA weight that is also used in another way")),
        };
        Ok(bias
            .iter()
            .filter(|_| !owns_bias)
            .fold(y, |y, bias| self.with_vector("add", y, *bias, 0)))
    }

    fn embedding(&mut self, node: &Node) -> Source {
        let (table, dims) = (node.inputs[0], self.graph.dims(node.inputs[0]));
        let tokens = self.indices(node.inputs[1], dims[0]);
        if !self.owners.is_table(table) {
            let table = self.floats(table);
            return self.combine("take", [table, tokens], vec![("axis", 0.into())]);
        }
        let keys = vec![("count", dims[0].into()), ("out", dims[1].into())];
        self.module(
            Layer {
                op: "embedding",
                keys,
                reads: vec![("from", vec![tokens])],
                ..Default::default()
            },
            ["weight"],
            &[table],
        )
    }

    fn layer_norm(&mut self, node: &Node) -> Source {
        let (epsilon, weights) = (("eps", Key::unless(node.scalars[0], 1e-5)), &node.inputs[1..]);
        if !weights.is_empty() && self.can_own(node, weights) {
            let layer = self.reading(
                "layer_norm",
                node.inputs[0],
                vec![epsilon, ("bias", Key::unless(weights.len() == 2, true))],
            );
            return self.module(layer, ["gamma", "beta"], weights);
        }
        let layer =
            self.reading("layer_norm", node.inputs[0], vec![epsilon, ("affine", false.into())]);
        let y = self.push(layer);
        ["mul", "add"]
            .into_iter()
            .zip(weights)
            .fold(y, |y, (op, weight)| self.with_vector(op, y, *weight, 0))
    }

    fn norm(&mut self, op: &'static str, node: &Node, mut keys: Keys) -> Lowered {
        let weights = &node.inputs[1..];
        if !weights.chunks(2).all(|pair| self.can_own(node, pair)) {
            return Err(Unsupported(
                " whose weights are computed, used elsewhere or only partly frozen",
            ));
        }
        keys.push(("eps", Key::unless(node.scalars[0], 1e-5)));
        let layer = self.reading(op, node.inputs[0], keys);
        Ok(self.module(layer, ["gamma", "beta", "running_mean", "running_var"], weights))
    }

    fn conv(&mut self, node: &Node) -> Source {
        const OPS: [[&str; 3]; 2] = [
            ["conv1d", "conv2d", "conv3d"],
            ["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"],
        ];
        let (graph, weights) = (self.graph, &node.inputs[1..]);
        let (kernel, option) =
            (&graph.dims(weights[0])[2..], |name: &str| node.numbers(&format!("options/{name}")));
        let (axes, given) = (kernel.len(), option("padding"));
        // Burn has one number for each axis in some ops, and in others one for each side.
        let sides = Vec::from_iter(
            given.chunks(given.len() / axes).map(|own| [own[0], own[own.len() - 1]]),
        );
        let is_same = (0..axes).all(|axis| {
            let total = (kernel[axis] - 1) * option("dilation")[axis];
            option("stride")[axis] == 1 && sides[axis] == [total / 2, total - total / 2]
        });
        let mut x = self.floats(node.inputs[0]);
        let padding = match sides.iter().all(|[before, after]| before == after) {
            true => Key::unless(Key::per_axis(&Vec::from_iter(sides.iter().map(|own| own[0]))), 0),
            false if is_same => "same".into(),
            false => {
                let from_last_axis = Vec::from_iter(sides.iter().rev().flatten().copied());
                x = self.apply("pad", x, vec![("padding", from_last_axis[..].into())]);
                Key::Omitted
            }
        };
        let mut keys = vec![
            ("out", graph.dims(node.outputs[0])[1].into()),
            ("kernel", Key::per_axis(kernel)),
            ("padding", padding),
        ];
        let usual = [
            ("stride", "stride", 1),
            ("dilation", "dilation", 1),
            ("groups", "groups", 1),
            ("output_padding", "padding_out", 0),
        ];
        let present = usual.into_iter().filter(|(_, name, _)| !option(name).is_empty());
        keys.extend(present.map(|(key, name, default): (_, _, usize)| {
            (key, Key::unless(Key::per_axis(&option(name)), default))
        }));

        let op = OPS[usize::from(node.kind.contains("Transpose"))][axes - 1];
        let mut layer = Layer { op, keys, reads: vec![("from", vec![x])], ..Default::default() };
        let owned =
            (0..=weights.len()).rfind(|count| self.can_own(node, &weights[..*count])).unwrap_or(0);
        let y = if owned == 0 {
            layer.reads.push(("filter", vec![self.floats(weights[0])]));
            self.push(layer)
        } else {
            layer.keys.push(("bias", Key::unless(owned == 2, true)));
            self.module(layer, ["weight", "bias"], &weights[..owned])
        };
        weights[owned.max(1)..].iter().fold(y, |y, bias| self.with_vector("add", y, *bias, axes))
    }

    fn attention(&mut self, node: &Node) -> Source {
        let (graph, is_fused) = (self.graph, node.flag("is_fused"));
        let [queries, mut keys, values] = [0, 1, 2].map(|at| self.floats(node.inputs[at]));
        let dims = graph.dims(node.inputs[0]);
        if node.flag("has_transposed_keys") {
            let mut axes = Vec::from_iter(0..dims.len());
            axes.swap(dims.len() - 2, dims.len() - 1);
            keys = self.apply("permute", keys, vec![("axes", axes[..].into())]);
        }
        // Without an axis for the heads, there is one head, and masks need that axis.
        let (stated, lacks_axis) =
            (node.numbers("heads").pop(), dims.len() == 3 && node.numbers("heads").is_empty());
        let heads = stated.or(lacks_axis.then_some(1));
        let mut reads = vec![("from", vec![queries]), ("with", vec![keys, values])];
        let (bias, masks) = node.inputs[3..].split_at(node.flag("has_bias").into());
        let mut operand = |value: &Id| {
            let is_mask = graph.values[*value].dtype.is_bool();
            if !lacks_axis {
                return if is_mask { self.flags(*value, is_fused) } else { self.floats(*value) };
            }
            let (own, dims) = (self.floats(*value), graph.dims(*value));
            self.reshape(own, dims, &[dims[0], 1, dims[1], dims[2]])
        };
        for (key, operands) in [("bias", bias), (if is_fused { "mask" } else { "hide" }, masks)] {
            reads.extend(
                (!operands.is_empty()).then(|| (key, operands.iter().map(&mut operand).collect())),
            );
        }
        let &[scale, fill, dropout] = &node.scalars[..] else {
            unreachable!("it was recognised with three")
        };
        let usual_scale = ((dims[dims.len() - 1] / heads.unwrap_or(1)) as f64).sqrt().recip();
        let keys = vec![
            ("heads", heads.map_or(Key::Omitted, Key::from)),
            ("causal", Key::unless(node.flag("is_causal"), false)),
            ("scale", if is_about(scale, usual_scale) { Key::Omitted } else { scale.into() }),
            ("dropout", Key::unless(dropout, 0.0)),
            ("fused", Key::unless(is_fused, true)),
            ("fill", if is_fused { Key::Omitted } else { Key::unless(fill, f64::NEG_INFINITY) }),
            ("quiet", Key::unless(node.flag("is_quiet"), false)),
        ];
        self.push(Layer { op: "attention", keys, reads, ..Default::default() })
    }

    fn recurrent(&mut self, node: &Node) -> Result<Vec<Source>, Unsupported> {
        let fields = Vec::from_iter(
            node.attributes["fields"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|own| own.as_str()),
        );
        let (tensors, weights) = node.inputs.split_at(node.inputs.len() - fields.len());
        if !self.can_own(node, weights) {
            return Err(Unsupported(" whose weights are used elsewhere or only partly frozen"));
        }
        let (graph, is_lstm) = (self.graph, node.outputs.len() == 3);
        let in_order = |this: &mut Self, x: Source| match node.flag("is_reversed") {
            true => this.apply("flip", x, vec![("axis", 1.into())]),
            false => x,
        };
        let mut given = Vec::from_iter(tensors.iter().map(|value| self.floats(*value)));
        let x = in_order(self, given.remove(0));
        let state @ &[batch, units] = graph.dims(node.outputs[1]) else {
            unreachable!("a state has two axes")
        };
        let first = &graph.weight(weights[0]).expect("it is a weight").path;
        let layer = Layer {
            op: if is_lstm { "lstm" } else { "gru" },
            keys: vec![
                ("out", units.into()),
                ("bias", Key::unless(fields[1].ends_with("bias"), true)),
            ],
            reads: [("from", vec![x])]
                .into_iter()
                .chain((!given.is_empty()).then_some(("with", given)))
                .collect(),
            path: first
                .strip_suffix(fields[0])
                .map(|module| module.trim_end_matches('.').to_owned()),
            ..Default::default()
        };
        let y = self.module(layer, fields, weights);
        let last = self.apply("slice", y, vec![("axis", 1.into()), ("start", Key::Whole(-1))]);
        let results = [in_order(self, y), self.reshape(last, &[batch, 1, units], state)];
        Ok(results.into_iter().chain(y.layer().map(Source::CellOf)).collect())
    }
}
