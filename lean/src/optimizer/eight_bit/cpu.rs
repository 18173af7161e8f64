//! The CPU kernel of Adam with 8-bit moments.

use super::{
    BLOCK, BLOCK_WORDS, LEAST_ROOT, LEVELS_PER_DOUBLING, LOWEST_LEVEL, RATIO_LEVELS, Update,
};
use crate::cpu::{flat::Flat, tasks};
use crate::device::{CpuKernel, Needs};
use crate::optimizer::rules::Factors;
use crate::raw::{Raw, exactly};
use std::array::from_fn;

/// The blocks of one task.
const BLOCKS: usize = 32;

/// MurmurHash3's final mix.
fn mix(value: u32) -> u32 {
    let first = (value ^ (value >> 16)).wrapping_mul(0x85eb_ca6b);
    let second = (first ^ (first >> 13)).wrapping_mul(0xc2b2_ae35);
    second ^ (second >> 16)
}

impl Update {
    /// `start` is the block's place in the weight, and `shares` has each level's share of the largest root.
    fn block(
        &self,
        start: usize,
        shares: &[f32; 256],
        weight: &mut [f32],
        state: &mut [f32],
        gradient: &[f32],
    ) {
        let Factors { moments, shrink, rate, epsilon, .. } = self.factors;
        let [[old_first, new_first], [old_second, new_second]] =
            moments.map(|pair| pair.map(|factor| factor as f32));
        let (top, codes) = state.split_first_mut().expect("a block has its scale");
        let codes: &mut [[u8; 2]] = bytemuck::cast_slice_mut(codes);
        let largest = if self.step == 1 { 0.0 } else { (*top / LEVELS_PER_DOUBLING).exp2() };
        let (mut firsts, mut roots) = ([0.0; BLOCK], [0.0; BLOCK]);
        for (at, (weight, gradient)) in weight.iter_mut().zip(gradient).enumerate() {
            let (root, ratio) = (
                largest * shares[usize::from(codes[at][0])],
                f32::from(codes[at][1] as i8) / RATIO_LEVELS,
            );
            firsts[at] =
                old_first * ratio * ratio.abs() * self.most_ratio * root + new_first * gradient;
            roots[at] = (old_second * root * root + new_second * gradient * gradient).sqrt();
            *weight =
                shrink as f32 * *weight - rate as f32 * firsts[at] / (roots[at] + epsilon as f32);
        }
        *top =
            (roots.iter().copied().fold(LEAST_ROOT, f32::max).log2() * LEVELS_PER_DOUBLING).ceil();
        let (largest, key) = ((*top / LEVELS_PER_DOUBLING).exp2(), mix(self.step));
        for at in 0..weight.len() {
            let random = mix((start + at) as u32 ^ key);
            let chances = [random & 0xffff, random >> 16].map(|bits| bits as f32 / 65536.0);
            let below = *top - roots[at].max(LEAST_ROOT).log2() * LEVELS_PER_DOUBLING;
            let level = (below + chances[0]).min(LOWEST_LEVEL) as u8;
            let ratio = firsts[at] / (largest * shares[usize::from(level)] * self.most_ratio);
            let size = (ratio.abs().sqrt() * RATIO_LEVELS + chances[1]).min(RATIO_LEVELS).floor();
            codes[at] = [level, size.copysign(ratio) as i8 as u8];
        }
    }
}

impl CpuKernel for Update {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Self::needs(inputs)
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [mut weight, mut state, gradient] = exactly(inputs).map(Flat::row_major);
        let (shares, len) =
            (from_fn(|level| (level as f32 / -LEVELS_PER_DOUBLING).exp2()), gradient.len());
        let slots = weight.slots();
        let pieces = (0..len)
            .step_by(BLOCKS * BLOCK)
            .zip(state.values_mut().chunks_mut(BLOCKS * BLOCK_WORDS));
        tasks::each(len, pieces, |(start, state)| {
            let count = (len - start).min(BLOCKS * BLOCK);
            gradient.read(start, count, |gradient| {
                let update = |weight: &mut [f32]| {
                    let blocks = weight
                        .chunks_mut(BLOCK)
                        .zip(state.chunks_mut(BLOCK_WORDS))
                        .zip(gradient.chunks(BLOCK));
                    for (at, ((weight, state), gradient)) in blocks.enumerate() {
                        self.block(start + at * BLOCK, &shares, weight, state, gradient);
                    }
                };
                // SAFETY: each task has its own piece of the weight, which is initialised.
                unsafe { slots.change(start, count, update) }
            });
        });
        vec![weight.into_raw(), state.into_raw()]
    }
}
