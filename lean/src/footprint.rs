//! What an op costs in memory.

/// The bytes that an op needs beyond its outputs and gradients, worked out from shapes alone.
///
/// ```
/// use burn_lean::Footprint;
///
/// // 1,000 samples of 4 KiB, each of which makes 1 MiB of activations, 10 at a time.
/// let cost = Footprint::chunked(1000, 10, 4 << 10, 1 << 20);
/// assert_eq!((cost.kept, cost.backward), (4000 << 10, 10 << 20));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// Saved from the forward pass to the backward pass; for an optimizer, between steps.
    pub kept: u64,
    /// Workspace while the forward pass runs.
    pub forward: u64,
    /// Workspace while the backward pass, or the optimizer's step, runs.
    pub backward: u64,
}

impl Footprint {
    /// The footprint of [`checkpoint`](crate::checkpoint), given the bytes of the segment's input and of what
    /// it would otherwise save. The forward figure is an upper bound.
    pub fn checkpoint(input: u64, activations: u64) -> Self {
        Self { kept: input, forward: activations, backward: activations }
    }

    /// The footprint of [`chunked`](crate::chunked), given the same two figures for one sample.
    pub fn chunked(batch: u64, chunk: u64, input: u64, activations: u64) -> Self {
        Self::checkpoint(batch.saturating_mul(input), chunk.min(batch).saturating_mul(activations))
    }
}
