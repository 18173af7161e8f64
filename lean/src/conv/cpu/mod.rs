//! The CPU kernels of the convolution. Each states the scratch that it needs.

pub(super) mod direct;
pub(super) mod long;
mod tiles;
pub(super) mod winograd;
