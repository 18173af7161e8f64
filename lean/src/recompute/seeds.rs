//! Makes a segment draw the same random numbers when it runs again.
//!
//! Burn's generator can be seeded but not saved, so each segment runs under a seed of its own.
//! That seed is drawn from the device, so it follows from the user's latest `Device::seed`.

use crate::device::{draw_seed, seed};
use burn::tensor::Device;

#[derive(Clone, Copy)]
pub(crate) struct Seed(u64);

impl Seed {
    /// Starts a segment's first pass.
    pub fn begin(device: &Device) -> Self {
        let drawn = draw_seed(device);
        seed(device, drawn);
        Self(drawn)
    }

    /// Runs `work` on the numbers of the first pass, and leaves the generator on new ones.
    pub fn again<T>(self, device: &Device, work: impl FnOnce() -> T) -> T {
        let afterwards = draw_seed(device);
        seed(device, self.0);
        let output = work();
        seed(device, afterwards);
        output
    }
}
