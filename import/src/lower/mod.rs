//! Makes a file's layers from one run's graph.

mod data;
mod modules;
mod primitives;

use crate::Error;
use crate::draft::{Draft, Key, Keys, Layer, Source};
use crate::graph::{Graph, Id, Node};
use crate::recognize::loss::{self, Loss};
use burn::tensor::DType;
use data::Use;
use modules::Owners;
use std::collections::HashMap;

/// The most ops that an error lists.
const MOST_LISTED: usize = 12;

/// What a node would need that no layer has. It is empty where the op's name says enough.
struct Unsupported(&'static str);

struct Lowering<'a> {
    graph: &'a Graph<'a>,
    draft: Draft,
    /// The values that layers have computed.
    sources: HashMap<Id, Source>,
    detached: HashMap<Id, Source>,
    data: data::Known,
    owners: Owners,
    /// The module whose weight was used last.
    module: Option<String>,
    /// Whether the node that is being lowered gets a gradient.
    is_trained: bool,
}

pub fn draft(graph: &mut Graph) -> Result<Draft, Error> {
    let loss = loss::of(graph);
    graph.end_at(loss.output);
    let mut lowering = Lowering {
        graph,
        draft: Draft::default(),
        sources: HashMap::new(),
        detached: HashMap::new(),
        data: Default::default(),
        owners: Owners::of(graph),
        module: None,
        is_trained: false,
    };
    lowering.unused_weights();
    lowering.nodes()?;
    lowering.finish(&loss)
}

impl Lowering<'_> {
    fn nodes(&mut self) -> Result<(), Error> {
        let (graph, mut refused) = (self.graph, Vec::new());
        for node in
            graph.nodes.iter().flatten().filter(|node| data::is_computed_in_file(graph, node))
        {
            let origins = graph.values[node.outputs[0]].origins;
            self.is_trained = origins.trained;
            let weight = node.inputs.iter().find_map(|input| graph.weight(*input));
            self.module =
                weight.map(|own| modules::module_of(&own.path).to_owned()).or(self.module.take());
            match self.module_layers(node).unwrap_or_else(|| self.primitive_layers(node)) {
                Ok(results) => self.sources.extend(node.outputs.iter().copied().zip(results)),
                // What depends on no weight can be data instead.
                Err(_) if !origins.weights => {}
                Err(Unsupported(detail)) => refused.push(self.refusal(node, detail)),
            }
            // The indices of a maximum are a result that no layer gives.
            let is_missing = |output: &Id| {
                graph.values[*output].readers > 0 && !self.sources.contains_key(output)
            };
            if origins.weights && node.outputs[1..].iter().any(is_missing) {
                refused.push(self.refusal(node, " with its indices"));
            }
        }
        let mut seen = std::collections::HashSet::new();
        refused.retain(|line| seen.insert(line.clone()));
        if refused.len() > MOST_LISTED {
            refused[MOST_LISTED] = format!("and {} more", refused.len() - MOST_LISTED);
            refused.truncate(MOST_LISTED + 1);
        }
        if refused.is_empty() { Ok(()) } else { Err(Error::Unsupported(refused)) }
    }

    fn refusal(&self, node: &Node, detail: &str) -> String {
        let place = match self.module.as_deref() {
            Some("") | None => "in the model itself".to_owned(),
            Some(module) => format!("in or after the module `{module}`"),
        };
        format!("{}{detail}, {place}", node.kind)
    }

    fn push(&mut self, layer: Layer) -> Source {
        self.draft.layers.push(layer);
        Source::Layer(self.draft.layers.len() - 1)
    }

    /// A layer that reads one tensor.
    fn apply(&mut self, op: &'static str, x: Source, keys: Keys) -> Source {
        self.push(Layer { op, keys, reads: vec![("from", vec![x])], ..Default::default() })
    }

    /// A layer that reads a further tensor.
    fn combine(&mut self, op: &'static str, [x, other]: [Source; 2], keys: Keys) -> Source {
        self.push(Layer {
            op,
            keys,
            reads: vec![("from", vec![x]), ("with", vec![other])],
            ..Default::default()
        })
    }

    /// Marks the latest layer as one that may not be needed at any size.
    fn idle_if(&mut self, is_idle: bool) {
        self.draft.layers.last_mut().into_iter().for_each(|layer| layer.is_idle = is_idle);
    }

    fn reshape(&mut self, x: Source, from: &[usize], to: &[usize]) -> Source {
        let size = |(axis, size): (usize, &usize)| match from.get(axis) == Some(size) {
            true => Key::AnyOf(vec![(*size).into(), 0.into()]),
            false => Key::AnyOf(vec![(*size).into(); 2]),
        };
        let y = self.apply(
            "reshape",
            x,
            vec![("shape", Key::List(to.iter().enumerate().map(size).collect()))],
        );
        self.idle_if(from == to);
        y
    }

    /// The value as floats, in which flags are 0 and 1.
    fn floats(&mut self, value: Id) -> Source {
        let origins = self.graph.values[value].origins;
        let source = match self.sources.get(&value) {
            Some(source) => *source,
            None => {
                let source = self.parameter(value).unwrap_or_else(|| self.data(value, Use::Floats));
                self.sources.insert(value, source);
                source
            }
        };
        if !(self.is_trained && origins.detached && !origins.trained) {
            return source;
        }
        let detached = self
            .detached
            .get(&value)
            .copied()
            .unwrap_or_else(|| self.apply("detach", source, Vec::new()));
        self.detached.insert(value, detached);
        detached
    }

    fn finish(mut self, loss: &Loss) -> Result<Draft, Error> {
        let graph = self.graph;
        let output = self.floats(loss.output);
        self.apply("identity", output, Vec::new());
        self.idle_if(output == Source::Layer(self.draft.layers.len().saturating_sub(2)));

        let is_half = |dtype: &DType| dtype.size() == 2;
        let dtype =
            graph.values.iter().find(|value| value.weight.is_some()).map(|weight| weight.dtype);
        let ignored = Vec::from_iter(loss.ignored.iter().copied().map(Key::Whole));
        let top = vec![
            ("loss", loss.name.into()),
            ("class_axis", loss.class_axis.map_or(Key::Omitted, Key::Whole)),
            (
                "ignore_index",
                if ignored.len() > 1 {
                    Key::List(ignored)
                } else {
                    ignored.into_iter().next().unwrap_or(Key::Omitted)
                },
            ),
            ("label_smoothing", Key::unless(loss.smoothing, 0.0)),
            ("class_weights", Key::unless(loss.class_weights.is_some(), false)),
            ("dtype", dtype.filter(is_half).map_or(Key::Omitted, |half| half.name().into())),
        ];
        let notes = [
            (
                graph.has_casts,
                "A file has one type of floats, so the model's casts between types are left out.",
            ),
            (
                !graph.run.has_autodiff,
                "Burn records a batch norm only outside autodiff, where a `detach` does not show. If the model has \
                 one, build it as `burn_meter::recordable(Model::new(device))` and capture it again.",
            ),
        ];
        self.draft.notes.extend(
            notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()),
        );
        let in_trace = |value: Option<Id>| graph.values[value?].in_trace;
        let mut draft = Draft {
            top,
            output_dims: graph.dims(loss.output).to_vec(),
            output: in_trace(Some(loss.output)),
            targets: in_trace(loss.targets),
            class_weights: in_trace(loss.class_weights),
            ..self.draft
        };
        drop_unread_layers(&mut draft);
        self.data.put_input_first(&mut draft).ok_or(Error::NoInput)?;
        Ok(draft)
    }
}

fn drop_unread_layers(draft: &mut Draft) {
    let mut is_read = Vec::from_iter(draft.layers.iter().map(|layer| !layer.weights.is_empty()));
    is_read.last_mut().into_iter().for_each(|output| *output = true);
    for (at, layer) in draft.layers.iter().enumerate().rev() {
        if is_read[at] {
            layer.sources().filter_map(Source::layer).for_each(|source| is_read[source] = true);
        }
    }
    draft.retain_layers(&is_read);
}
