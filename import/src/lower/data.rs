//! The tensors that depend on no weight: the batch, masks, positions and fixed tables. A file draws them at random.

use super::Lowering;
use crate::draft::{Binding, Data, Draft, Key, Keys, Layer, Source};
use crate::graph::{Graph, Id, Node};
use burn_meter::captured::Constant;
use std::collections::HashMap;

/// Tables of up to this many values that the forward pass uploads share one entry for each shape. Burn's rotary
/// encoding uploads one in each call, which would otherwise keep the blocks of a model from being folded.
const SMALL_TABLE: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Use {
    Floats,
    /// Into an axis of this length.
    Indices(usize),
    /// A mask, which the file may need inverted.
    Flags {
        is_inverted: bool,
    },
}

/// The entries of the draft's data so far.
#[derive(Default)]
pub(super) struct Known {
    /// By the value behind any reshapes, its shape, and whether it is inverted.
    places: HashMap<(Option<Id>, Vec<usize>, bool), usize>,
    /// For each entry, how well it would serve as the file's input.
    fitness: Vec<Option<u8>>,
}

/// Whether a node becomes layers, and not data. Tables that the model computed when it was built are data.
pub(super) fn is_computed_in_file(graph: &Graph, node: &Node) -> bool {
    let output = &graph.values[node.outputs[0]];
    let is_float = output.dtype.is_float() && !node.inputs.is_empty();
    output.origins.weights || is_float && (output.origins.batch || node.is_view())
}

/// The one value of a tensor that the model has filled.
pub(super) fn filling(graph: &Graph, value: Id) -> Option<f64> {
    match (graph.producer(value).map(|node| (&*node.kind, node)), graph.values[value].constant) {
        (Some(("Zeros" | "Empty", _)), _) => Some(0.0),
        (Some(("Ones", _)), _) => Some(1.0),
        (Some(("Full", node)), _) => Some(node.scalars[0]),
        (_, Some(Constant::Filled(number))) => Some(number),
        _ => None,
    }
}

impl Lowering<'_> {
    /// Whether the value is made once the model has begun to run, and so anew in each step.
    fn is_made_in_pass(&self, value: Id) -> bool {
        self.graph.place_of_producer(value) > self.owners.first_reader
    }

    pub(super) fn full(&mut self, value: Id) -> Option<Source> {
        let keys = vec![
            ("shape", self.graph.dims(value).into()),
            ("value", Key::unless(filling(self.graph, value)?, 0.0)),
        ];
        Some(self.push(Layer { op: "full", keys, ..Default::default() }))
    }

    fn noise(&mut self, value: Id) -> Option<Source> {
        let distribution = &self.graph.made_by(value, "Random")?.attributes["distribution"];
        let pair =
            |name: &str| Some([distribution[name][0].as_f64()?, distribution[name][1].as_f64()?]);
        let (key, [shift, scale]) =
            match (distribution["Bernoulli"].as_f64(), pair("Normal"), pair("Uniform")) {
                (Some(chance), ..) => (("p", chance.into()), [0.0, 1.0]),
                (_, Some(moments), _) => (("kind", Key::Omitted), moments),
                (.., bounds) => (
                    ("kind", "uniform".into()),
                    bounds.map_or([0.0, 1.0], |[least, most]| [least, most - least]),
                ),
            };
        let keys = vec![("shape", self.graph.dims(value).into()), key];
        let mut noise = self.push(Layer { op: "noise", keys, ..Default::default() });
        for (op, number, neutral) in [("mul", scale, 1.0), ("add", shift, 0.0)] {
            noise = self.apply(op, noise, vec![("value", number.into())]);
            self.idle_if(number == neutral);
        }
        Some(noise)
    }

    /// A mask. Every layer that takes one broadcasts it.
    pub(super) fn flags(&mut self, value: Id, is_inverted: bool) -> Source {
        if !self.graph.values[value].origins.weights {
            return self.data(self.graph.behind(value, &["Expand"]), Use::Flags { is_inverted });
        }
        let mask = self.floats(value);
        if is_inverted { self.apply("equal", mask, vec![("value", 0.0.into())]) } else { mask }
    }

    pub(super) fn indices(&mut self, value: Id, count: usize) -> Source {
        let positions = self.graph.behind(value, &["Reshape", "RepeatDim", "Expand"]);
        if self.graph.values[positions].constant == Some(Constant::CountingFrom(0)) {
            self.draft.limits.push([self.graph.dims(positions)[0].into(), count.into()]);
        }
        self.data(value, Use::Indices(count))
    }

    pub(super) fn data(&mut self, value: Id, purpose: Use) -> Source {
        let (graph, own) = (self.graph, &self.graph.values[value]);
        if own.dtype.is_float()
            && self.is_made_in_pass(value)
            && let Some(made) = self.full(value).or_else(|| self.noise(value))
        {
            return made;
        }
        let is_inverted = purpose == Use::Flags { is_inverted: true };
        // Each layer of a transformer reshapes the one padding mask anew.
        let is_small_table = own.dtype.is_float()
            && !own.origins.batch
            && own.dims.iter().product::<usize>() <= SMALL_TABLE
            && self.is_made_in_pass(value);
        let tensor = (!is_small_table).then(|| graph.behind(value, &["Reshape"]));
        let identity = (tensor, own.dims.clone(), is_inverted);
        let at = *self.data.places.entry(identity).or_insert(self.draft.data.len());
        let (name, keys) = drawn(graph, value, purpose);
        if at == self.draft.data.len() {
            let binding = Binding { tensors: Vec::new(), is_inverted };
            self.draft.data.push(Data {
                name: name.to_owned(),
                dims: own.dims.clone(),
                keys: keys.clone(),
                binding,
            });
            let is_positions = graph.values
                [graph.behind(value, &["Reshape", "RepeatDim", "Expand"])]
            .constant
            .is_some_and(|own| matches!(own, Constant::CountingFrom(_)));
            let fitness = 2 * u8::from(own.origins.batch) + u8::from(!is_positions);
            self.data.fitness.push((!own.dtype.is_bool()).then_some(fitness));
        }
        let entry = &mut self.draft.data[at];
        entry.binding.tensors.extend(own.in_trace);
        if let ([(_, Key::Whole(known))], [(_, Key::Whole(needed))]) =
            (&mut entry.keys[..], &keys[..])
        {
            *known = *needed.min(known);
        }
        match purpose == Use::Floats && !own.dtype.is_float() {
            true => self.apply("float", Source::Data(at), Vec::new()),
            false => Source::Data(at),
        }
    }
}

/// A name for the entry, and how it is drawn.
fn drawn(graph: &Graph, value: Id, purpose: Use) -> (&'static str, Keys) {
    let own = &graph.values[value];
    // Values from 0.1 to 1 are valid as divisors, variances, probabilities and weights alike.
    let range = filling(graph, value)
        .filter(|number| !own.origins.batch && number.is_finite())
        .map_or([0.1, 1.0], |number| [number; 2]);
    match purpose {
        _ if own.dtype.is_bool() => ("mask", vec![("flags", true.into())]),
        _ if own.dtype.is_float() => {
            ("values", vec![("range", Key::List(range.map(Key::Real).into()))])
        }
        Use::Indices(count) => ("indices", vec![("below", count.into())]),
        _ => ("integers", vec![("below", 2.into())]),
    }
}

impl Known {
    /// Drops the data that no layer reads, and moves the batch's first tensor to the front.
    pub fn put_input_first(&self, draft: &mut Draft) -> Option<()> {
        let mut order =
            Vec::from_iter(draft.layers.iter().flat_map(Layer::sources).filter_map(|source| {
                match source {
                    Source::Data(at) => Some(at),
                    _ => None,
                }
            }));
        order.sort_unstable();
        order.dedup();
        let input = order
            .iter()
            .copied()
            .rev()
            .filter(|at| self.fitness[*at].is_some())
            .max_by_key(|at| self.fitness[*at])?;
        order.sort_by_key(|at| *at != input);
        draft.data = order.iter().map(|at| draft.data[*at].clone()).collect();
        draft.data[0].keys.retain(|(key, _)| *key == "below");
        let places = HashMap::<_, _>::from_iter(order.into_iter().zip(0..));
        for source in draft
            .layers
            .iter_mut()
            .flat_map(|layer| &mut layer.reads)
            .flat_map(|(_, sources)| sources)
        {
            if let Source::Data(at) = source {
                *at = places[at];
            }
        }
        Some(())
    }
}
