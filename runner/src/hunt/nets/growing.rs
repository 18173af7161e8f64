//! A net that grows layer by layer. The file's own rules say whether a layer fits, so no step works out shapes.

use burn_repro_graph::File;
use fastrand::Rng;

/// These bound a layer's tensors and its multiply-adds, as multiples of the input's size.
const MOST_GROWTH: usize = 3;
const MOST_WORK: usize = 1000;
/// Weights may always have this many values, so that a tiny net can have a convolution.
const FEW_WEIGHTS: usize = 2000;

/// How often a way to add layers is tried, and that way. It adds nothing where its layers do not fit.
pub type Step = (u32, fn(&mut Growing));

pub struct Growing {
    pub rng: Rng,
    pub elements: usize,
    pub input: Vec<usize>,
    /// That of the latest layer's output.
    pub shape: Vec<usize>,
    /// The earlier outputs that later layers may read.
    pub named: Vec<(String, Vec<usize>)>,
    /// Each without its braces.
    layers: Vec<String>,
    data: Vec<String>,
    tensors: usize,
    weights: usize,
    fresh_names: usize,
}

impl Growing {
    pub fn new(mut rng: Rng, elements: usize, ranks: &[usize]) -> Self {
        let rank = ranks[rng.usize(..ranks.len())];
        let mut shares = Vec::from_iter(
            (0..rank).map(|axis| (0.01 + rng.f64()) * if axis < 2 { 1.0 } else { 1.6 }),
        );
        if rng.f64() < 0.2 {
            shares[rng.usize(..rank)] = 0.0;
        }
        let size = |share: &f64| {
            (elements as f64).powf(share / shares.iter().sum::<f64>()).round().max(1.0) as usize
        };
        let input = Vec::from_iter(shares.iter().map(size));
        let (named, layers, data, tensors, weights, fresh_names) = Default::default();
        Self {
            rng,
            elements,
            shape: input.clone(),
            input,
            named,
            layers,
            data,
            tensors,
            weights,
            fresh_names,
        }
    }

    pub fn layers(&self) -> usize {
        self.layers.len()
    }

    pub fn chance(&mut self, share: f64) -> bool {
        self.rng.f64() < share
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    /// Small and large ones are equally likely.
    pub fn size(&mut self, most: usize) -> usize {
        (most.max(1) as f64).powf(self.rng.f64()).round() as usize
    }

    /// A number for each axis after the channels, and mostly the same one.
    pub fn per_axis(&mut self, choices: &[usize]) -> Vec<usize> {
        let (first, is_same) = (self.pick(choices), self.chance(0.6));
        (2..self.shape.len()).map(|_| if is_same { first } else { self.pick(choices) }).collect()
    }

    pub fn axis(&mut self) -> usize {
        self.rng.usize(..self.shape.len())
    }

    pub fn fresh_name(&mut self) -> String {
        self.fresh_names += 1;
        format!("t{}", self.fresh_names)
    }

    /// A layer that names the present tensor, and that name.
    pub fn naming(&mut self) -> (String, String) {
        let name = self.fresh_name();
        (format!("op = \"identity\", name = {name:?}"), name)
    }

    /// The name of a further input, which is dropped again unless the next layers are added.
    pub fn data(&mut self, keys: &str) -> String {
        let name = self.fresh_name();
        self.data.push(format!("{name} = {{ {keys} }}"));
        name
    }

    pub fn text(&self, top: &str) -> String {
        let layers =
            String::from_iter(self.layers.iter().map(|layer| format!("  {{ {layer} }},\n")));
        let is_read = |entry: &&String| {
            entry.split_once(' ').is_some_and(|(name, _)| layers.contains(&format!("{name:?}")))
        };
        let data = String::from_iter(
            self.data.iter().filter(is_read).map(|entry| format!("data.{entry}\n")),
        );
        format!("input = {:?}\n{top}{data}layers = [\n{layers}]\n", self.input)
    }

    /// Adds all of these layers, or none.
    pub fn add(&mut self, layers: &[String]) -> bool {
        let before = self.layers.len();
        self.layers.extend_from_slice(layers);
        let name = (self.chance(0.35) && !layers[layers.len() - 1].contains("name"))
            .then(|| self.fresh_name());
        self.layers
            .last_mut()
            .into_iter()
            .zip(&name)
            .for_each(|(last, name)| *last += &format!(", name = {name:?}"));
        let fits = self.adopt_shape().is_some();
        self.layers.truncate(if fits { usize::MAX } else { before });
        self.named.extend(name.filter(|_| fits).map(|name| (name, self.shape.clone())));
        fits
    }

    pub fn add_one(&mut self, layer: String) {
        self.add(&[layer]);
    }

    fn adopt_shape(&mut self) -> Option<()> {
        let graph = File::parse(&self.text("")).ok()?.resolve(&Default::default()).ok()?.graph;
        let (len, output) =
            (|dims: &[usize]| dims.iter().product::<usize>(), &graph.types[0][graph.output].dims);
        let made = &graph.types[0][graph.inputs..];
        let weights: usize = graph.weights.iter().map(|(dims, _)| len(dims)).sum();
        let (new, is_convolution) =
            (weights.saturating_sub(self.weights), self.layers.last()?.contains("kernel"));
        let uses =
            |dims: &[usize]| len(dims) / dims[if is_convolution { 1 } else { dims.len() - 1 }];
        let fits = output.len() > 1
            && made[self.tensors..].iter().all(|own| len(&own.dims) <= MOST_GROWTH * self.elements)
            && new <= (2 * self.elements).max(FEW_WEIGHTS)
            && new * uses(output).max(uses(&self.shape)) <= MOST_WORK * self.elements;
        fits.then(|| {
            (self.shape, self.tensors, self.weights) = (output.clone(), made.len(), weights)
        })
    }

    /// Makes the last axis that of an embedding, for some nets of three axes.
    pub fn perhaps_start_with_tokens(&mut self) -> bool {
        if self.input.len() != 3 || !self.chance(0.25) {
            return false;
        }
        let (width, count) =
            (self.input.remove(2), self.size(self.elements / self.shape[2]).max(2));
        let is_added = self.add(&[format!("op = \"embedding\", count = {count}, out = {width}")]);
        self.input.extend((!is_added).then_some(width));
        is_added
    }

    pub fn grow(&mut self, steps: &[Step], count: usize) {
        const MOST_TRIES: usize = 300;
        let all =
            Vec::from_iter(steps.iter().flat_map(|(times, step)| vec![*step; *times as usize]));
        for _ in 0..MOST_TRIES {
            if self.layers.len() < count {
                self.pick(&all)(self);
            }
        }
        self.layers.extend(self.layers.is_empty().then(|| "op = \"tanh\"".to_owned()));
    }

    /// The file's lines about its loss.
    pub fn loss(&mut self) -> String {
        let count = if self.shape[1] > 1 { 5 } else { 4 };
        match self.pick(&["mse", "mse", "mean", "bce", "cross_entropy"][..count]) {
            "cross_entropy" => {
                let setting =
                    self.pick(&["", "", "", "label_smoothing = 0.1\n", "class_weights = true\n"]);
                format!("loss = \"cross_entropy\"\nclass_axis = 1\n{setting}")
            }
            other => format!("loss = {other:?}\n"),
        }
    }
}
