//! The results format: `runs.csv` and `phases.csv`, their columns, and how they are read and written.
//!
//! `burn-meter` re-exports the stable part of this crate. The rest is for the `burn-repro` binary.

pub mod atomic_file;
mod columns;
mod error;
mod files;
pub mod id;
mod record;
mod spreadsheet;

pub use error::ResultsError;
pub use files::{Journal, Position, append, check_appendable, read};
pub use record::{Phase, PhaseRow, Record, RunRow, SCHEMA, Status};
pub use spreadsheet::decode;
