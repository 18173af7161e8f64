//! The sampled blocks that are still alive, each with its stack.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

const MOST_BLOCKS: usize = 12_000;
const MOST_STACKS: usize = 4_000;

/// Return addresses, the innermost first.
pub(crate) type Stack = Arc<[usize]>;

#[derive(Clone)]
pub(crate) struct Sample {
    pub stack: Stack,
    pub size: u64,
    /// How many such blocks it stands for: the inverse of its chance.
    pub count: f64,
    /// The chance that the smallest block had then.
    pub least_chance: f64,
    pub step: u32,
    pub is_in_step: bool,
    pub is_pooled: bool,
}

impl Sample {
    pub fn bytes(&self) -> f64 {
        self.size as f64 * self.count
    }
}

#[derive(Default)]
pub(super) struct Samples {
    pub by_address: HashMap<usize, Sample>,
    stacks: HashSet<Stack>,
    /// The live bytes at the highest sampled moment, and the samples then.
    pub peak: (u64, Vec<Sample>),
}

impl Samples {
    pub fn stack(&mut self, frames: &[usize]) -> Stack {
        if let Some(known) = self.stacks.get(frames) {
            return known.clone();
        }
        let stack = Stack::from(frames);
        self.stacks.insert(stack.clone());
        stack
    }

    /// A copy is taken only for each hundredth of growth.
    pub fn note_level(&mut self, live: u64) {
        if live > self.peak.0 + self.peak.0 / 100 {
            self.peak = (live, self.by_address.values().cloned().collect());
        }
    }

    /// Makes room, and returns the addresses that it has dropped. Light samples go by lot and the
    /// others stand in for them, so that every sum keeps its expected value.
    pub fn thin(&mut self, rng: &mut fastrand::Rng) -> Vec<usize> {
        if self.stacks.len() > MOST_STACKS {
            self.stacks.retain(|stack| Arc::strong_count(stack) > 1);
        }
        if self.by_address.len() <= MOST_BLOCKS && self.stacks.len() <= MOST_STACKS {
            return Vec::new();
        }
        let mut weights = Vec::from_iter(self.by_address.values().map(Sample::bytes));
        weights.sort_by(f64::total_cmp);
        let least = 2.0 * weights.get(weights.len() * 3 / 4).unwrap_or(&0.0);
        let is_dropped = |_: &usize, sample: &mut Sample| {
            let chance = (sample.bytes() / least).min(1.0);
            sample.count /= chance;
            rng.f64() >= chance
        };
        let dropped = self.by_address.extract_if(is_dropped).map(|(address, _)| address).collect();
        // The peak's samples hold their stacks themselves.
        self.stacks = self.by_address.values().map(|sample| sample.stack.clone()).collect();
        dropped
    }
}
