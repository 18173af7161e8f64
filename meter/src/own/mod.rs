//! A run that is measured and recorded in one process: a loop of the user's own.
//! All of it is the meter's own memory, which is neither counted nor unbounded.

mod attribution;
pub(crate) mod crash;
mod growth;
mod run;
mod storage;
mod summary;

pub(crate) use run::Identity;
pub(crate) use storage::{Shared, Stored};
