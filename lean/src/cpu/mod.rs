//! What the tuned kernels of the CPU backend share. Activations are stored channels-last, so
//! that a vector register holds neighbouring channels. Vector instructions are chosen at run time.
//! All arithmetic is in `f32`: half-precision values are widened a piece at a time.

pub(crate) mod blocks;
pub(crate) mod buffer;
pub(crate) mod buffer_cache;
mod convert;
pub(crate) mod copy;
pub(crate) mod flat;
pub(crate) mod half;
pub(crate) mod indices;
pub(crate) mod math;
pub(crate) mod matmul;
pub(crate) mod matrix;
mod spin_pool;
pub(crate) mod sums;
pub(crate) mod tasks;
mod thin;
pub(crate) mod values;
pub(crate) mod vector;
pub(crate) mod view;
pub(crate) mod widening;
