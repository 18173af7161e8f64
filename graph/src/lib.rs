//! A network as data: a scenario file's grammar, the ops, and the walks that run it on Burn and
//! write it as PyTorch source.

mod autocast;
mod blocks;
mod builder;
mod data;
mod expression;
mod file;
mod forward;
mod fusion;
mod graph;
mod keys;
mod net;
mod op;
mod ops;
mod pytorch;
mod segments;
mod tensor;
#[cfg(test)]
mod testing;
mod types;
mod unused;
mod weights;

pub use file::File;
pub use forward::{Forward, Style};
pub use graph::{Graph, Substitute};
pub use net::{Draw, Keep, Loss, Mode, Net};
pub use pytorch::pytorch_source;
pub use segments::Cuts;
pub use tensor::{Any, Floats, array, cast};
pub use types::{Element, Type};
pub use weights::Network;
