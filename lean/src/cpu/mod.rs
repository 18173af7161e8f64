//! What the tuned `f32` kernels of the CPU backend share. Activations are stored channels-last, so
//! that a vector register holds neighbouring channels. Vector instructions are chosen at run time.

pub(crate) mod buffer;
pub(crate) mod copy;
mod crew;
pub(crate) mod flat;
pub(crate) mod halves;
pub(crate) mod indices;
pub(crate) mod math;
pub(crate) mod matrix;
pub(crate) mod product;
pub(crate) mod spare;
pub(crate) mod sums;
pub(crate) mod tasks;
pub(crate) mod vector;
pub(crate) mod view;
