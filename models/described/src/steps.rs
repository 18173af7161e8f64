//! Which steps tell the most about a loop's memory.

use burn_repro_graph::{Net, Type};
use burn_repro_model::{Keep, Mode};
use std::cmp::Reverse;

/// Elements, for each of the net's input shapes.
pub struct Sizes {
    all_values: Vec<usize>,
    largest_value: Vec<usize>,
    /// `None` if no step leaves anything behind.
    kept: Option<Vec<usize>>,
}

impl Sizes {
    pub fn new(net: &Net, is_tracked: bool) -> Self {
        let for_each =
            |size: &dyn Fn(&Vec<Type>) -> usize| Vec::from_iter(net.graph.types.iter().map(size));
        let all_values =
            for_each(&|types| types.iter().map(Type::elements).fold(0, usize::saturating_add));
        let kept = match net.keep {
            _ if is_tracked && (net.mode != Mode::Train || !net.graph.stranded().is_empty()) => {
                Some(all_values.clone())
            }
            Keep::Outputs => Some(for_each(&|types| types[net.graph.output].elements())),
            Keep::Losses => Some(for_each(&|_| 1)),
            Keep::Nothing => None,
        };
        let largest_value = for_each(&|types| types.iter().map(Type::elements).max().unwrap_or(0));
        Self { all_values, largest_value, kept }
    }

    pub fn kept(&self, step: usize) -> f64 {
        self.kept.as_ref().map_or(1, |kept| kept[step % kept.len()]) as f64
    }

    /// The last steps with the largest shapes and, where memory piles up, the last of all.
    pub fn telling_steps(&self, count: usize) -> Vec<usize> {
        let shapes = self.all_values.len();
        if self.kept.is_none() && shapes == 1 {
            return Vec::new();
        }
        let last_round = || count.saturating_sub(shapes)..count;
        let largest = |sizes: &[usize], most: usize| {
            let mut steps = Vec::from_iter(last_round());
            steps.sort_by_key(|step| Reverse((sizes[step % shapes], *step)));
            steps.truncate(most);
            steps
        };
        let last = last_round().rev().take(if self.kept.is_some() { 3 } else { 0 }).collect();
        [largest(&self.all_values, 3), largest(&self.largest_value, 2), last].concat()
    }
}
