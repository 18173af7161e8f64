//! Marks the borders of layers and phases, and works out from the memory between them what it holds.

mod backward;
pub(crate) mod branches;
mod breakdown;
mod ledger;
mod node_edit;
pub(crate) mod ordering;
mod packed;

pub(crate) use backward::on_backward;
pub use breakdown::{Breakdown, Buffer, Kind, Kinds, LayerRow, Moment, Pages};
pub use ledger::{Ledger, Span};
pub(crate) use packed::pack;
pub use packed::unpack_layers;

use crate::Phase;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "mark", rename_all = "snake_case")]
pub enum Mark {
    PhaseStart {
        step: u32,
        phase: Phase,
    },
    PhaseEnd,
    StepStart {
        step: u32,
    },
    StepEnd,
    /// Ends a stretch outside any phase.
    Outside,
    LayerStart {
        name: String,
    },
    /// `call` numbers the calls of all layers.
    LayerEnd {
        call: u64,
        outputs: Vec<Vec<usize>>,
        bytes: u64,
    },
    /// In a prediction: the layer that is about to end has run under autodiff.
    Graph {
        is_tracked: bool,
    },
    /// In a user's own loop: the next layer does not wait for the one before it.
    Branch,
    /// The gradient of that call's output is complete.
    Backward {
        call: u64,
    },
    /// A new model: each tensor's path and elements, and the bytes of all.
    Weights {
        tensors: Vec<(String, u64)>,
        bytes: u64,
    },
    /// The open layer's parameters, where its name is not their path.
    LayerParams {
        count: u64,
    },
    Inputs {
        bytes: u64,
    },
    /// A new optimizer, and the size that its state will have without padding.
    OptimizerState {
        bytes: u64,
    },
    /// In a prediction: rounds were left out, and what they would have kept has been added.
    Skipped {
        steps: u32,
    },
    /// A tensor that the loop keeps beyond its step.
    Kept {
        bytes: u64,
    },
}

/// The memory at a mark.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Level {
    pub live: u64,
    /// Since the previous mark.
    pub peak: u64,
    /// The part of `live` that is buffers which kernels keep for reuse.
    pub pooled: u64,
    #[serde(default)]
    pub is_gpu: bool,
    /// On a GPU: the size of the allocator's pages, and the largest buffer that they have held.
    #[serde(default)]
    pub page: u64,
    #[serde(default)]
    pub largest_buffer: u64,
    /// Whether that buffer was scratch of a kernel that autotune tried.
    #[serde(default)]
    pub is_largest_from_tuning: bool,
    /// Since the previous mark.
    pub time_ms: Option<f64>,
    /// On a GPU: the kernels since the previous mark.
    #[serde(default)]
    pub launches: Option<u64>,
}

pub(crate) type Sink = Box<dyn FnMut(Mark)>;

thread_local! {
    /// [`layer`](crate::layer) is called deep in a model, which knows of no meter.
    static SINK: RefCell<Option<Sink>> = const { RefCell::new(None) };
}

/// Puts the earlier listener back when it is dropped.
pub struct Listening(Option<Sink>);

/// Sends this thread's marks to `sink`.
pub fn listen(sink: impl FnMut(Mark) + 'static) -> Listening {
    Listening(set_sink(Some(Box::new(sink))))
}

impl Drop for Listening {
    fn drop(&mut self) {
        set_sink(self.0.take());
    }
}

pub(crate) fn set_sink(sink: Option<Sink>) -> Option<Sink> {
    SINK.replace(sink)
}

pub(crate) fn is_tracing() -> bool {
    SINK.with_borrow(Option::is_some)
}

pub fn mark(mark: impl FnOnce() -> Mark) {
    SINK.with_borrow_mut(|sink| sink.as_mut().map(|sink| sink(mark())));
}
