//! A scenario file with every size resolved: the graph, and how it is trained.

use crate::checkpoint::Checkpoint;
use crate::graph::Graph;
use crate::op::Tuning;
use crate::outline::Outline;
use crate::size::{Names, Size};
use burn_repro_model::{Keep, Mode, Precision, Rule, Schedule};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    Mse,
    CrossEntropy,
    Bce,
    Mean,
    /// Inference that ends with the output.
    None,
}

/// The settings of a cross entropy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels {
    /// The classes whose rows do not count.
    pub ignored: Vec<usize>,
    pub smoothing: f32,
    /// The weights rise evenly from 0.5 for the first class toward 1.5. Their values do not matter for memory.
    pub has_class_weights: bool,
}

impl Labels {
    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }

    pub fn class_weights(&self, classes: usize) -> Option<Vec<f32>> {
        self.has_class_weights
            .then(|| (0..classes).map(|class| 0.5 + class as f32 / classes as f32).collect())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Draw {
    Normal,
    Uniform([f64; 2]),
    /// Integers.
    Below(Size),
    Flags,
}

#[derive(Clone)]
pub struct Net {
    pub graph: Arc<Graph>,
    pub outline: Arc<Outline>,
    pub loss: Loss,
    pub labels: Labels,
    pub optimizer: Option<Rule>,
    pub dtype: Precision,
    pub steps: Option<u32>,
    pub mode: Mode,
    pub keep: Keep,
    pub accumulate: usize,
    pub rebuild: bool,
    pub cleanup: bool,
    /// How each of the graph's inputs is drawn.
    pub inputs: Vec<Draw>,
    /// The output's axis that cross entropy takes for the classes.
    pub class_axis: usize,
    /// The half precision that matmuls compute in, beside weights in `f32`.
    pub autocast: Option<Precision>,
    /// Without any weight on the way to the loss, the input gets the gradient.
    pub tracks_input: bool,
    /// The file is a reproducer of a wrong value and its loss is `mean`, so `stock` must not work around Burn's fault in that.
    pub shows_faults: bool,
    pub warnings: Vec<String>,
    pub tuning: Tuning,
    pub checkpoint: Arc<Checkpoint>,
    /// The sizes that formulas refer to, in the order of their bits.
    pub named_sizes: Vec<(String, u64)>,
    /// Those of them that have shaped the net in a way that no formula records.
    pub fixed_sizes: Names,
}

impl Net {
    /// The name under which `verify` shares one of the inputs between its runs.
    pub fn draw_name(&self, input: usize) -> String {
        match (input, self.inputs[input]) {
            (0, Draw::Normal) => "x".to_owned(),
            (0, _) => "tokens".to_owned(),
            _ => format!("data{input}"),
        }
    }

    /// The net as `lean` runs it, without what never reaches the loss.
    pub fn without_unused(&self) -> Self {
        let Some((graph, _)) = self.graph.without_unused() else { return self.clone() };
        Self {
            graph: graph.into(),
            outline: self.outline.keeping(&self.graph.used_nodes()).into(),
            ..self.clone()
        }
    }

    /// The loop as the file asks for it.
    pub fn schedule(&self, steps: u32) -> Schedule {
        Schedule {
            steps,
            optimizer: self.optimizer.filter(|_| self.mode == Mode::Train),
            mode: self.mode,
            keep: self.keep,
            accumulate: self.accumulate,
            rebuilds_model: self.rebuild,
            releases_cache: self.cleanup,
            input_shapes: self.graph.types.len(),
        }
    }
}
