//! A network as data: a scenario file's grammar, the ops, and running it on Burn.

mod autocast;
mod blocks;
mod builder;
mod checkpoint;
mod costs;
mod data;
mod error;
mod expression;
mod file;
mod flat;
mod forward;
mod fusion;
mod graph;
mod keys;
mod lean_form;
mod net;
mod op;
mod ops;
mod outline;
mod recomputation;
mod saved;
mod segments;
mod size;
pub mod source;
mod tensor;
#[cfg(test)]
mod testing;
mod types;
mod unused;
mod weights;

pub use checkpoint::SavedTensor;
pub use error::Error;
pub use file::File;
pub use flat::{Flat, FlatLayer};
pub use forward::{Forward, Head, Style};
pub use graph::{Graph, Node, Value};
pub use lean_form::{LeanForm, Role};
pub use net::{Draw, Labels, Loss, Net};
pub use op::{Autocast, op_names};
pub use outline::{Content, Entry, Outline};
pub use recomputation::{Choice, KEEP_PERCENTS, Recomputation};
pub use segments::Segment;
pub use size::{Names, Size, product};
pub use tensor::{Any, Floats, array, cast};
pub use types::{Element, Type};
pub use weights::Network;
