//! Moves segments to where a person would put them: within a block or around whole ones, and alike in all its repeats.

use super::{Choice, Recomputation};
use crate::outline::Outline;
use crate::segments::Segment;
use std::collections::HashSet;
use std::ops::Range;

/// What a tidier choice may add to the memory, and to a step's work, as a share of each.
const ALLOWANCE: f64 = 0.05;
/// Each way to recompute a block that is tried for all its repeats costs a walk through the net.
const MOST_PATTERNS: usize = 4;

/// Where the uses of blocks start and end.
pub(super) struct Borders {
    blocks: HashSet<Range<usize>>,
    /// For the place before each node, the innermost block that has nodes on both sides of it.
    around: Vec<Range<usize>>,
}

impl Borders {
    pub fn of(outline: &Outline) -> Self {
        let (blocks, mut around) =
            (outline.blocks(), vec![outline.nodes.clone(); outline.nodes.end + 1]);
        for Outline { nodes, .. } in &blocks {
            around[nodes.start + 1..nodes.end].fill(nodes.clone());
        }
        Self { blocks: blocks.iter().map(|block| block.nodes.clone()).collect(), around }
    }

    pub fn is_a_block(&self, nodes: &Range<usize>) -> bool {
        self.blocks.contains(nodes)
    }

    pub fn are_crossed_by(&self, nodes: &Range<usize>) -> bool {
        self.around[nodes.start].end < nodes.end || self.around[nodes.end].start > nodes.start
    }
}

impl Recomputation<'_> {
    /// The peak and the work with these segments. `None` unless the search knows each of them.
    fn assessed(&self, segments: Vec<Segment>) -> Option<Choice> {
        let (mut start, mut later) = (0, segments.iter().peekable());
        let (mut kept, mut work, mut peak) = (0.0, 0.0, 0.0f64);
        while let Some(stretches) = self.stretches.get(start) {
            let stretch = match later
                .next_if(|segment| segment.nodes.start == self.units[start].nodes.start)
            {
                Some(segment) => stretches[1..]
                    .iter()
                    .find(|own| self.units[own.end - 1].nodes.end == segment.nodes.end)?,
                None => &stretches[0],
            };
            (start, kept, work, peak) = (
                stretch.end,
                kept + stretch.kept,
                work + stretch.work,
                peak.max(kept + stretch.needs),
            );
        }
        let are_all_known = later.peek().is_none();
        are_all_known.then(|| Choice {
            segments,
            extra_work: work / (3.0 * self.forward_work()),
            peak,
        })
    }

    /// The choices in which every one of `repeats` is recomputed as one of them is in `choice`.
    fn alike_in(&self, repeats: &[Range<usize>], choice: &Choice) -> Vec<Choice> {
        let pattern = |block: &Range<usize>| {
            let own = choice
                .segments
                .iter()
                .map(|segment| &segment.nodes)
                .filter(|nodes| block.start <= nodes.start && nodes.end <= block.end);
            Vec::from_iter(own.map(|nodes| nodes.start - block.start..nodes.end - block.start))
        };
        let mut seen = HashSet::new();
        let patterns = repeats
            .iter()
            .map(pattern)
            .filter(|pattern| seen.insert(pattern.clone()))
            .take(MOST_PATTERNS);
        let (start, end) = (repeats[0].start, repeats[repeats.len() - 1].end);
        let applied = |pattern: Vec<Range<usize>>| {
            let outside = choice
                .segments
                .iter()
                .filter(|segment| segment.nodes.end <= start || end <= segment.nodes.start);
            let inside = repeats.iter().flat_map(|block| {
                pattern
                    .iter()
                    .map(|nodes| (block.start + nodes.start..block.start + nodes.end).into())
            });
            let mut all = Vec::from_iter(outside.cloned().chain(inside));
            all.sort_by_key(|segment: &Segment| segment.nodes.start);
            self.assessed(all)
        };
        patterns
            .chain([std::iter::once(0..repeats[0].len()).collect()])
            .filter_map(applied)
            .collect()
    }

    pub(super) fn aligned(&self, free: Choice) -> Choice {
        let (bound, most_work) =
            (free.peak + ALLOWANCE * (self.lasting + free.peak), free.extra_work + ALLOWANCE);
        let borders = Borders::of(self.outline);
        let is_aligned =
            !free.segments.iter().any(|segment| borders.are_crossed_by(&segment.nodes));
        // The room is for the borders, and is not to be traded for time. So the tightest bound comes first.
        let bounds = [0.0, 0.25, 0.5, 1.0].map(|share| free.peak + share * (bound - free.peak));
        let along_borders = (!is_aligned)
            .then(|| bounds.into_iter().find_map(|bound| self.within(bound, false)))
            .flatten();
        let mut best = along_borders.unwrap_or(free);
        for repeats in self.outline.repeats() {
            let fitting = self
                .alike_in(&repeats, &best)
                .into_iter()
                .filter(|own| own.peak <= bound && own.extra_work <= most_work);
            let rank = |own: &Choice| (own.peak > best.peak, own.extra_work);
            let found =
                fitting.min_by(|a, b| rank(a).partial_cmp(&rank(b)).expect("work is a number"));
            best = found.unwrap_or(best);
        }
        best
    }
}
