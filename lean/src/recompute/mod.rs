//! Runs a part of a model again in the backward pass, in place of keeping its activations.

mod checkpoint;
mod chunked;
mod keys;
mod pass;
mod seeds;
mod segment;
mod snapshot;
mod tensors;

pub use checkpoint::checkpoint;
pub use chunked::{chunked, chunked_tokens};
pub(crate) use keys::draw_key;
pub(crate) use pass::is_recomputing;
pub use seeds::Recompute;
pub(crate) use seeds::Seed;
pub use segment::Error;
pub(crate) use segment::{flatten, map_floats, weights};
pub use tensors::Tensors;
