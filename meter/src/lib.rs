//! The bytes and time of any Burn training step, by phase and layer.
//!
//! ```
//! use burn::{nn::LinearConfig, prelude::*};
//! use burn_meter::{CountingAllocator, Meter, Phase};
//!
//! #[global_allocator]
//! static ALLOCATOR: CountingAllocator = CountingAllocator;
//!
//! let device = Device::flex().autodiff();
//! let meter = Meter::new(&device);
//! let model = LinearConfig::new(512, 512).init(&device);
//! meter.step(|| {
//!     let input = Tensor::<2>::ones([64, 512], &device);
//!     let loss = meter.phase(Phase::Forward, || model.forward(input).mean());
//!     meter.phase(Phase::Backward, || loss.backward());
//! });
//! assert!(meter.record("linear").run.peak_bytes > Some(2 * 512 * 512 * 4));
//! ```

mod compiles;
mod environment;
mod event;
mod failure;
mod fold;
mod gauge;
mod layer;
mod meter;
mod privacy;
mod record;
mod results;
mod runtime_config;
mod trace;

pub use gauge::heap::CountingAllocator;
pub use layer::{Tensors, layer};
pub use meter::Meter;
pub use record::{Phase, PhaseRow, Record, RunRow, Status};
pub use results::{ResultsError, append, read};

/// What the `burn-repro` binary builds on. Not part of the stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::environment::{available_memory, blank_run, describe, features, new_id};
    pub use crate::event::{Event, Pass, Platform, Reading};
    pub use crate::failure::{Failure, is_buffer_limit};
    pub use crate::fold::{Fold, median};
    pub use crate::gauge::limit::{Barrier, Exhausted, on_exhausted};
    pub use crate::gauge::{Gauge, heap::limit_heap};
    pub use crate::meter::Options;
    pub use crate::privacy::scrub;
    pub use crate::results::check_appendable;
    pub use crate::trace::{
        Breakdown, Kind, Kinds, LayerRow, Ledger, Level, Mark, Moment, Span, mark, swap_sink,
    };
}
