//! What a training loop does, apart from its model and its data.

use crate::optimizer::Rule;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Train,
    /// A forward pass that builds a graph, with no backward pass.
    Forward,
    Eval,
}

/// What a loop collects from every step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keep {
    Nothing,
    Outputs,
    Losses,
}

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub steps: u32,
    /// `None` in a loop that updates no weights.
    pub optimizer: Option<Rule>,
    pub mode: Mode,
    pub keep: Keep,
    /// The number of micro-batches in a step.
    pub accumulate: usize,
    /// Whether each step builds a new model and optimizer.
    pub rebuilds_model: bool,
    /// Whether each step first makes the allocator release its cache.
    pub releases_cache: bool,
    /// How many sets of input shapes the steps cycle through.
    pub input_shapes: usize,
}

impl Schedule {
    /// One model, one batch, and an update in each step.
    pub fn usual(steps: u32, rule: Rule) -> Self {
        Self {
            steps,
            optimizer: Some(rule),
            mode: Mode::Train,
            keep: Keep::Nothing,
            accumulate: 1,
            rebuilds_model: false,
            releases_cache: false,
            input_shapes: 1,
        }
    }

    /// Whether each step draws a new batch. A loop that does not train gets new data, as a server or a
    /// validation loop does.
    pub fn renews_batch(&self) -> bool {
        self.input_shapes > 1 || self.mode != Mode::Train
    }

    /// The loop with its mistakes corrected, as `lean` runs it. Blocks that are cached for one shape rarely
    /// fit the next, so it releases them.
    pub fn corrected(self) -> Self {
        Self { releases_cache: self.releases_cache || self.input_shapes > 1, ..self }
    }
}
