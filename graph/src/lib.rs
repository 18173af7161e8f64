//! A network as data: a scenario file's grammar, the ops, and the walks that run it on Burn and
//! write it as Rust or PyTorch source.

mod autocast;
mod blocks;
mod builder;
mod costs;
mod data;
mod expression;
mod file;
mod flat;
mod forward;
mod fusion;
mod graph;
mod keys;
mod net;
mod op;
mod ops;
mod outline;
mod pytorch;
mod recomputation;
mod rust;
mod segments;
mod source;
mod tensor;
#[cfg(test)]
mod testing;
mod types;
mod unused;
mod weights;

pub use file::File;
pub use flat::{Flat, FlatLayer};
pub use forward::{Forward, Head, Style};
pub use graph::Graph;
pub use net::{Draw, Keep, Loss, Mode, Net};
pub use pytorch::pytorch_source;
pub use recomputation::{Choice, KEEP_PERCENTS, Recomputation};
pub use rust::by_shapes;
pub use source::{Written, name_sizes, python_modules, rust_modules};
pub use tensor::{Any, Floats, array, cast};
pub use types::{Element, Type};
pub use weights::Network;
