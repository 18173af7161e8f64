//! A counter-based generator: an element's random number is a hash of a key and the element's place. So both passes
//! of a dropout compute the same mask, and none is stored.

use super::prelude::*;

/// The multipliers of MurmurHash3's final mix.
const MULTIPLIERS: [u32; 2] = [0x85eb_ca6b, 0xc2b2_ae35];

/// Each input bit flips each output bit about half of the time.
#[cube]
pub(crate) fn mix(value: u32) -> u32 {
    let first = (value ^ (value >> 16)) * comptime!(MULTIPLIERS[0]);
    let second = (first ^ (first >> 13)) * comptime!(MULTIPLIERS[1]);
    second ^ (second >> 16)
}

/// One of the many masks that a key gives.
#[derive(CubeType)]
pub(crate) struct Mask {
    before: u32,
    after: u32,
    threshold: u32,
    scale: f32,
}

/// A dropout's rate as a kernel takes it.
#[derive(CubeLaunch, CubeType)]
pub(crate) struct Rate {
    /// An element is dropped if the top 31 bits of its number are below this.
    threshold: u32,
    scale: f32,
}

pub(crate) fn rate(rate: f64) -> RateLaunch {
    let scale = if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 };
    RateLaunch::new((rate * 2f64.powi(31)) as u32, scale as f32)
}

/// `key` is a [`crate::recompute::draw_key`], which is four random floats. Each `row` gives another mask.
#[cube]
pub(crate) fn mask(key: &LinearView<'_, f32>, rate: &Rate, row: u32) -> Mask {
    let before = mix(u32::reinterpret(key.read(0)) + mix(row ^ u32::reinterpret(key.read(1))));
    let after = mix(u32::reinterpret(key.read(2)) + mix(row ^ u32::reinterpret(key.read(3))));
    Mask { before, after, threshold: rate.threshold, scale: rate.scale }
}

#[cube]
impl Mask {
    /// The values at `first`, `first + step` and so on, each of them dropped or scaled up.
    pub fn apply<N: Size>(
        &self,
        values: Vector<f32, N>,
        first: usize,
        step: usize,
    ) -> Vector<f32, N> {
        let mut result = values;
        #[unroll]
        for lane in 0..N::value() {
            let place = first + lane * step;
            // One shift by 32 would be undefined for a 32-bit index.
            let (low, high) = (u32::cast_from(place), u32::cast_from((place >> 16) >> 16));
            let number =
                mix(mix(low ^ self.before) + self.after + high * comptime!(MULTIPLIERS[0]));
            let kept = values.extract(lane) * self.scale;
            result.insert(lane, select((number >> 1) < self.threshold, 0.0f32, kept));
        }
        result
    }
}
