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
//!
//! [`Meter::builder`] also stores the run, however the process ends. [`append`] and [`read`] do it by hand:
//!
//! ```
//! let folder = tempfile::tempdir()?;
//! let record = burn_meter::Meter::new(&burn::tensor::Device::flex()).record("my-net");
//! burn_meter::append(&folder, &record)?;
//! assert_eq!(burn_meter::read(&folder)?, [record]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod builder;
#[cfg(feature = "capture")]
mod capture;
mod card;
mod compiles;
mod counters;
mod diagnosis;
mod environment;
mod event;
mod failure;
mod fold;
mod gauge;
mod host;
mod layer;
mod lines;
mod meter;
mod options;
mod output;
mod own;
mod privacy;
mod runtime_config;
mod text;
mod trace;
#[cfg(feature = "train")]
pub mod train;

pub use builder::{Builder, StartError};
#[doc(inline)]
pub use burn_repro_results::{Phase, PhaseRow, Record, ResultsError, RunRow, Status, append, read};
#[cfg(feature = "capture")]
pub use capture::{CaptureError, Sizes, capture, recordable};
pub use gauge::allocator::CountingAllocator;
pub use layer::{Tensors, layer};
pub use meter::Meter;

// The modules below are for the `burn-repro` binary, and not part of the stable interface.

/// Measuring in one process and recording in another: a [`Meter`] with [`Options`](events::Options)
/// emits events, and a [`Fold`](events::Fold) makes a [`Record`] of them.
#[doc(hidden)]
pub mod events {
    pub use crate::event::{Event, Pass, Platform, Reading};
    pub use crate::failure::Failure;
    pub use crate::fold::Fold;
    pub use crate::gauge::allocator::{has_worker_packed, own_bytes, stop_counting};
    pub use crate::gauge::limit::{Barrier, Exhausted, on_exhausted};
    pub use crate::host::available_memory;
    pub use crate::options::Options;
}

/// What the memory holds: marks go into a [`Ledger`](ledger::Ledger), and a breakdown comes out.
#[doc(hidden)]
pub mod ledger {
    pub use crate::card::{Card, CardUse, Occupancy};
    pub use crate::trace::ordering::{after_earlier_layers, is_ordered};
    pub use crate::trace::{
        Breakdown, Buffer, Kind, LayerRow, Ledger, Level, Mark, Moment, Pages, Span, listen, mark,
        unpack_layers,
    };
}

/// Making and reading rows.
#[doc(hidden)]
pub mod rows {
    pub use crate::diagnosis::{Diagnosis, Growth, Kept, Line};
    pub use crate::environment::blank_run;
    pub use crate::fold::median;
    pub use crate::privacy::scrub;
    pub use crate::text::{bytes, count};
}

/// The file that [`capture`] writes.
#[cfg(feature = "capture")]
#[doc(hidden)]
pub mod captured {
    pub use crate::capture::file::{Constant, ReadError, Run, Trace, Weight};
    pub use crate::capture::record::needed_for;
}
