//! The CPU kernels of the convolution. Each states the scratch that it needs.

pub(super) mod depthwise;
pub(super) mod direct;
mod grid;
pub(super) mod long;
mod tiles;
pub(super) mod winograd;
