//! What runs inside a worker process for Burn's backends.
//!
//! Each run has a process of its own: GPU pools never shrink, and running out of memory must not take the runner along.

pub mod burn;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod question;
mod report;
