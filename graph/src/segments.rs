//! Recomputed segments, and the stretches that they cut a net into.

use crate::graph::Graph;
use std::ops::Range;

/// Nodes that run again in the backward pass.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segment {
    pub nodes: Range<usize>,
    /// The segments within it, which then run a third time.
    pub inner: Vec<Segment>,
    /// Its nodes treat each token by itself, and run on so many at a time.
    pub chunk: Option<usize>,
}

impl From<Range<usize>> for Segment {
    fn from(nodes: Range<usize>) -> Self {
        Self { nodes, ..Self::default() }
    }
}

impl Segment {
    /// Those of a list and all within them, each before its own inner ones.
    pub fn all(segments: &[Self]) -> Vec<&Self> {
        segments.iter().flat_map(|own| [own].into_iter().chain(Self::all(&own.inner))).collect()
    }

    /// All of `nodes` in order, as the `segments` among them and the plain stretches between those.
    pub fn stretches(segments: &[Self], nodes: Range<usize>) -> Vec<(Range<usize>, Option<&Self>)> {
        let (mut all, mut start) = (Vec::new(), nodes.start);
        for segment in segments {
            all.extend([
                (start..segment.nodes.start, None),
                (segment.nodes.clone(), Some(segment)),
            ]);
            start = segment.nodes.end;
        }
        all.push((start..nodes.end, None));
        all.retain(|(nodes, _)| !nodes.is_empty());
        all
    }
}

impl Graph {
    /// At most `count` segments from the start, each of which keeps about as much as the rest after them.
    pub fn checkpoints(&self, count: usize) -> Vec<Segment> {
        let units = self.units();
        let share = units.iter().map(|unit| unit.kept).sum::<f64>() / (count as f64 + 1.0);
        let (mut starts, mut total) = (vec![0], 0.0);
        for unit in units.iter().filter(|unit| unit.kept > 0.0) {
            if unit.nodes.start > 0
                && starts.len() <= count
                && total + unit.kept / 2.0 > share * starts.len() as f64
            {
                starts.push(unit.nodes.start);
            }
            total += unit.kept;
        }
        starts.windows(2).map(|ends| (ends[0]..ends[1]).into()).collect()
    }

    /// A layer's name for each time that it runs again. A segment's last layer does not if it can be left unread.
    pub fn run_twice(&self, recomputed: &[Segment], is_lean: bool) -> Vec<&str> {
        let unread = Vec::from_iter(
            self.units()
                .into_iter()
                .filter(|unit| is_lean && unit.can_be_unread)
                .map(|unit| unit.nodes.end),
        );
        let twice = |Segment { nodes, inner, chunk }: &Segment| {
            let ends_unread =
                chunk.is_none() && inner.is_empty() && unread.binary_search(&nodes.end).is_ok();
            nodes.start..nodes.end - usize::from(ends_unread)
        };
        Segment::all(recomputed)
            .into_iter()
            .flat_map(twice)
            .map(|at| self.nodes[at].name.as_str())
            .collect()
    }
}
