//! Segments within segments, for a deep net whose blocks' inputs alone are too much to keep.
//!
//! Each of the repeated blocks is a segment, and groups of them are segments too, as in Griewank's binomial checkpointing.
//! The part of a block that treats each token by itself, which in a transformer is its feed-forward part, runs in chunks.

use super::{Choice, Recomputation};
use crate::costs::Unit;
use crate::op::Autocast;
use crate::segments::Segment;
use crate::types::Element;
use std::ops::Range;

/// Nesting has to bring the peak below this share of what one level of segments can.
pub(super) const WORTHWHILE: f64 = 0.85;
/// How often a block may run again. A further level would save one or two of the inputs.
const MOST_LEVELS: usize = 3;
const CHUNKS: usize = 16;
/// In tokens. A smaller chunk would make poor use of a matmul, and a larger one gains no speed.
const CHUNK_SIZES: Range<usize> = 256..4096;

/// How many blocks can be gone through backward with room for so many of their inputs, if each may run again so often.
fn reach(inputs: usize, levels: usize) -> usize {
    (1..=levels).fold(1, |count: usize, level| count.saturating_mul(inputs + level - 1) / level)
}

fn grouped(mut blocks: &[Segment], mut inputs: usize, levels: usize) -> Vec<Segment> {
    let mut all = Vec::new();
    while blocks.len() > inputs {
        // The group is as small as it can be, since what is in it runs once more.
        let beyond = (1..=levels)
            .map(|level| (level, reach(inputs, level)))
            .find(|(_, count)| *count >= blocks.len());
        let level = beyond.map_or(levels, |(level, _)| level);
        let count = reach(inputs, level - 1).min(blocks.len() + 1 - inputs);
        let (group, rest) = blocks.split_at(count);
        let nodes = group[0].nodes.start..group[count - 1].nodes.end;
        all.push(Segment { nodes, inner: grouped(group, inputs, level - 1), chunk: None });
        (blocks, inputs) = (rest, inputs - 1);
    }
    all.into_iter().chain(blocks.iter().cloned()).collect()
}

impl Recomputation<'_> {
    fn units_of(&self, nodes: &Range<usize>) -> &[Unit] {
        let [start, end] = [nodes.start, nodes.end]
            .map(|border| self.units.partition_point(|unit| unit.nodes.start < border));
        &self.units[start..end]
    }

    /// The longest end of a block that makes one sequence from another, token by token.
    fn in_chunks(&self, block: &Range<usize>, last_uses: &[Option<usize>]) -> Option<Segment> {
        let graph = self.graph;
        let has_batch_norm = graph.nodes[block.clone()]
            .iter()
            .any(|node| node.weights.is_some() && node.op.traits().differs_in_training);
        let is_per_token = |unit: &&Unit| {
            graph.nodes[unit.nodes.clone()].iter().all(|node| node.op.traits().is_per_token)
        };
        let starts = Vec::from_iter(
            self.units_of(block).iter().rev().take_while(is_per_token).map(|unit| unit.nodes.start),
        );
        starts.into_iter().rev().filter(|_| !has_batch_norm).find_map(|start| {
            let [read, written] = graph.border(&(start..block.end), last_uses);
            let (&[input], &[_]) = (&read[..], &written[..]) else { return None };
            let (&[batch, tokens, _], Element::Float) =
                (&graph.types[0][input].dims[..], graph.types[0][input].element)
            else {
                return None;
            };
            let chunk = (batch * tokens / CHUNKS).clamp(CHUNK_SIZES.start, CHUNK_SIZES.end);
            let has_matrix = graph.nodes[start..block.end]
                .iter()
                .any(|node| node.op.traits().autocast == Autocast::Half);
            (has_matrix && batch * tokens >= 4 * chunk).then(|| Segment {
                nodes: start..block.end,
                inner: Vec::new(),
                chunk: Some(chunk),
            })
        })
    }

    /// The fewest repetitions that hold at most `bound`, or else come nearest to it.
    pub(super) fn nested(&self, bound: f64) -> Option<Choice> {
        let repeats =
            self.outline.repeats().into_iter().max_by_key(|run| run.len() * run[0].len())?;
        let (graph, last_uses) = (self.graph, self.graph.last_uses());
        let whole = repeats[0].start..repeats[repeats.len() - 1].end;
        let is_whole = |block: &Range<usize>| {
            self.units_of(block).first().is_some_and(|unit| unit.nodes.start == block.start)
        };
        let is_followed = self.units.iter().any(|unit| unit.nodes.start == whole.end);
        if !repeats.iter().all(is_whole)
            || !is_followed
            || self.units_of(&whole).iter().any(|unit| unit.must_stay)
        {
            return None;
        }
        let block = |nodes: &Range<usize>| Segment {
            nodes: nodes.clone(),
            inner: Vec::from_iter(self.in_chunks(nodes, &last_uses)),
            chunk: None,
        };
        let blocks = Vec::from_iter(repeats.iter().map(block));

        let kept =
            |nodes: Range<usize>| self.units_of(&nodes).iter().map(|unit| unit.kept).sum::<f64>();
        let input_size = |block: &Segment| {
            graph.border(&block.nodes, &last_uses)[1]
                .iter()
                .map(|value| graph.activation_size(*value))
                .sum::<f64>()
        };
        let input = blocks.iter().map(input_size).fold(0.0, f64::max);
        let needs = |block: &Segment| {
            let plain = block.nodes.start
                ..block.inner.first().map_or(block.nodes.end, |chunked| chunked.nodes.start);
            let passing =
                self.units_of(&plain).iter().map(|unit| unit.passing).fold(2.0 * input, f64::max);
            kept(plain) + passing + input * block.inner.len() as f64
        };
        let most = blocks.iter().map(needs).fold(kept(whole.end..graph.nodes.len()), f64::max);
        let peak = |inputs: usize| kept(0..whole.start) + inputs as f64 * input + most;

        let least = (1..).find(|inputs| reach(*inputs, MOST_LEVELS) >= blocks.len())?;
        let inputs = (least..=blocks.len()).rfind(|inputs| peak(*inputs) <= bound).unwrap_or(least);
        let segments = grouped(&blocks, inputs, MOST_LEVELS);
        let work = Segment::all(&segments)
            .into_iter()
            .flat_map(|segment| self.units_of(&segment.nodes))
            .map(|unit| unit.work)
            .sum::<f64>();
        Some(Choice {
            segments,
            extra_work: work / (3.0 * self.forward_work()),
            peak: peak(inputs),
        })
    }
}

#[test]
fn groups_never_hold_more_inputs_than_they_may() {
    /// The most inputs that exist at once, and the most levels.
    fn needs(segments: &[Segment]) -> (usize, usize) {
        let each =
            segments.iter().enumerate().map(|(earlier, segment)| (earlier, needs(&segment.inner)));
        each.fold((0, 0), |(inputs, levels), (earlier, inner)| {
            (inputs.max(earlier + inner.0.max(1)), levels.max(1 + inner.1))
        })
    }
    for count in 2..80 {
        let blocks = Vec::from_iter((0..count).map(|at| Segment::from(at..at + 1)));
        for inputs in (2..=count).filter(|inputs| reach(*inputs, MOST_LEVELS) >= count) {
            let segments = grouped(&blocks, inputs, MOST_LEVELS);
            let (held, levels) = needs(&segments);
            assert!(
                held <= inputs && levels <= MOST_LEVELS,
                "{count} blocks in {inputs}: {held} and {levels}"
            );
            assert_eq!(
                Segment::all(&segments).iter().filter(|own| own.inner.is_empty()).count(),
                count
            );
        }
    }
}
