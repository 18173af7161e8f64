//! What `verify` knows of a model's layers.

use burn_repro_graph::File;
use burn_repro_model::Settings;
use burn_repro_scenarios::Scenario;
use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Layer {
    pub name: String,
    /// Empty for a model crate's layer.
    pub op: String,
    pub input_shapes: Vec<Vec<usize>>,
    pub output_shapes: Vec<Vec<usize>>,
    /// Its line in the file.
    #[serde(skip)]
    pub keys: toml::Table,
    /// The path of its weights among a run's tensors, unless an earlier layer has the same ones.
    #[serde(skip)]
    pub weights: Option<String>,
}

impl Layer {
    pub const LOSS: &str = "loss";

    /// A module of a model crate.
    pub fn of_module(name: &str) -> Self {
        Self { name: name.to_owned(), weights: Some(name.to_owned()), ..Default::default() }
    }

    /// The field of this layer's module that a tensor such as `gradient.step1.layers.3.bias` belongs to.
    pub fn field_in<'a>(&self, tensor: &'a str) -> Option<&'a str> {
        let (_, path) = tensor.split_once('.')?;
        let path = path.strip_prefix("step1.").unwrap_or(path);
        path.strip_prefix(self.weights.as_deref()?)?.strip_prefix('.')
    }
}

/// A scenario file's layers in their order, and then its loss. `None` for a model crate.
pub fn of_file(scenario: &Scenario, settings: &Settings) -> Option<Vec<Layer>> {
    let file = File::parse(&scenario.source).ok()?;
    let (graph, flat) = (file.resolve(settings).ok()?.graph, file.unfold(settings).ok()?);
    let (shape, mut seen) =
        (|value: usize| graph.types[0][value].dims.clone(), std::collections::HashSet::new());
    let layers = graph.nodes.iter().zip(flat.layers).map(|(node, written)| Layer {
        name: node.name.clone(),
        op: written.keys["op"].as_str().unwrap_or_default().to_owned(),
        input_shapes: node.inputs.iter().copied().map(shape).collect(),
        output_shapes: node.outputs.clone().map(shape).collect(),
        keys: written.keys,
        weights: node
            .weights
            .filter(|place| seen.insert(*place))
            .map(|place| format!("layers.{place}")),
    });
    let loss = Layer {
        name: Layer::LOSS.to_owned(),
        op: flat.top.get("loss").and_then(toml::Value::as_str).unwrap_or("mse").to_owned(),
        input_shapes: vec![shape(graph.output)],
        output_shapes: vec![vec![1]],
        ..Default::default()
    };
    Some(layers.chain([loss]).collect())
}

/// A tensor's name, with its layer's own name in place of that layer's number.
pub fn readable(tensor: &str, layers: &[Layer]) -> String {
    let named = layers.iter().find_map(|layer| Some((layer, layer.field_in(tensor)?)));
    match (tensor.split_once('.'), named) {
        (Some((kind, _)), Some((layer, field))) => format!("{kind} of {}.{field}", layer.name),
        (Some((kind @ ("loss" | "output"), "step1.value" | "value")), None) => kind.to_owned(),
        _ => tensor.to_owned(),
    }
}
