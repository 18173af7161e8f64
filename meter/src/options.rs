//! What a meter is started with.

use crate::card::Card;
use crate::event::{Event, Pass};

/// How a worker process measures.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub pass: Pass,
    /// Whether to measure at the borders of layers too.
    pub is_traced: bool,
    /// Whether a traced backward pass takes the layers one at a time. That moves the peak, so only the layers' own figures hold.
    pub is_ordered: bool,
    /// On a GPU, a smaller card to imitate.
    pub imitated_card: Option<Card>,
    /// Makes convolutions run the kernels of a build without autotune. It needs `is_alone`.
    pub skips_convolution_tuning: bool,
    /// The most that the heap may hold beyond what it does at the start.
    pub heap_limit: Option<u64>,
    /// Promises that no other thread uses a GPU, which lets the tuner's launches be told apart.
    pub is_alone: bool,
    /// Takes the events, in place of the meter's own record.
    pub listener: Option<fn(&Event)>,
}
