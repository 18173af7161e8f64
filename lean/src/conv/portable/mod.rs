//! The convolution from Burn's own ops.

pub(super) mod long;
pub(super) mod sliced;
