//! The CPU kernels of the convolution. Each states its workspace, and its work for the cost model.

pub(super) mod depthwise;
pub(super) mod direct;
pub(super) mod grid;
pub(super) mod long;
pub(super) mod planar;
mod tiles;
pub(super) mod winograd;
pub(super) mod work;
