//! Makes a segment draw the same random numbers when it runs again.
//!
//! Burn's generator can be seeded but not saved, so each segment runs under a seed of its own.

use crate::dry;
use burn::tensor::{Device, Distribution, Tensor};
use std::cell::RefCell;

thread_local! {
    /// Where seeds come from inside a segment, so that nested segments repeat theirs.
    static SEEDS: RefCell<Option<fastrand::Rng>> = const { RefCell::new(None) };
}

/// A seed that follows from the user's own `Device::seed`.
pub(crate) fn next_seed(device: &Device) -> u64 {
    if dry::is_dry(device) {
        return 0;
    }
    if let Some(seed) = SEEDS.with_borrow_mut(|seeds| seeds.as_mut().map(|seeds| seeds.u64(..))) {
        return seed;
    }
    let draws = Tensor::<1>::random([8], Distribution::Default, &device.clone().inner());
    // A device that has failed reports it at the caller's next read.
    let draws = draws.try_into_vec_as::<f32>().unwrap_or_default();
    let seed =
        draws.iter().fold(0u64, |seed, draw| seed.rotate_left(8) ^ u64::from(draw.to_bits()));
    if !crate::cpu::is_cpu(device) {
        // Reading from a GPU stalls it, so that happens once and seeds all later segments.
        SEEDS.set(Some(fastrand::Rng::with_seed(seed)));
    }
    seed
}

pub(crate) fn with_seed<T>(device: &Device, seed: u64, work: impl FnOnce() -> T) -> T {
    let outer = SEEDS.replace(Some(fastrand::Rng::with_seed(!seed)));
    reseed(device, seed);
    let output = work();
    SEEDS.set(outer);
    output
}

/// Runs `work` under an earlier seed, and leaves the generator on numbers not drawn before.
pub(crate) fn again<T>(device: &Device, seed: u64, work: impl FnOnce() -> T) -> T {
    let afterwards = next_seed(device);
    let output = with_seed(device, seed, work);
    reseed(device, afterwards);
    output
}

fn reseed(device: &Device, seed: u64) {
    if !dry::is_dry(device) {
        device.seed(seed);
    }
}
