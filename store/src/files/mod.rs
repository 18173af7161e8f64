//! Reads and appends to a results folder.

mod migrate;
mod read;
#[cfg(unix)]
mod signals;
mod unfinished;
mod write;

pub use read::read;
pub use unfinished::{Journal, Position};
pub use write::{append, check_appendable};
