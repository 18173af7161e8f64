//! The CPU kernels of the convolution. Each states the scratch that it needs, and its work.
//! Passes are numbered: the forward pass, the input's gradient, the weight's gradient.

pub(super) mod depthwise;
pub(super) mod direct;
pub(super) mod grid;
pub(super) mod long;
pub(super) mod planar;
mod tiles;
pub(super) mod winograd;
pub(super) mod work;
