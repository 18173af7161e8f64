//! A scenario file with every size resolved: the graph, and how it is trained.

use crate::graph::Graph;
use crate::outline::Outline;
use burn_repro_model::{Precision, Rule};
use serde::Serialize;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    Mse,
    CrossEntropy,
    Bce,
    Mean,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Train,
    Forward,
    Eval,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Keep {
    Nothing,
    Outputs,
    Losses,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind", content = "bounds")]
pub enum Draw {
    Normal,
    Uniform([f64; 2]),
    /// Integers.
    Below(usize),
    Flags,
}

#[derive(Clone, Serialize)]
pub struct Net {
    #[serde(skip)]
    pub graph: Arc<Graph>,
    #[serde(skip)]
    pub outline: Arc<Outline>,
    pub loss: Loss,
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
    /// The half precision that products compute in, beside weights in `f32`.
    pub autocast: Option<Precision>,
    /// Without any weight on the way to the loss, the input gets the gradient.
    pub tracks_input: bool,
    pub warnings: Vec<String>,
}
