//! Segments of about equal size, and the stretches that recomputed segments cut a net into.

use crate::graph::Graph;
use std::ops::Range;

impl Graph {
    /// At most `count` segments from the start, each of which keeps about as much as the rest after them.
    pub fn checkpoints(&self, count: usize) -> Vec<Range<usize>> {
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
        starts.windows(2).map(|ends| ends[0]..ends[1]).collect()
    }

    /// All the nodes in order, each stretch with whether it is one of the `recomputed`. The last is not.
    pub(crate) fn stretches(&self, recomputed: &[Range<usize>]) -> Vec<(Range<usize>, bool)> {
        let (mut all, mut start) = (Vec::new(), 0);
        for nodes in recomputed {
            all.extend([(start..nodes.start, false), (nodes.clone(), true)]);
            start = nodes.end;
        }
        all.push((start..self.nodes.len(), false));
        all
    }

    /// The names of the layers that run twice. A segment's last layer does not if it can be left unread.
    pub fn run_twice(&self, recomputed: &[Range<usize>], is_lean: bool) -> Vec<&str> {
        let unread = Vec::from_iter(
            self.units()
                .into_iter()
                .filter(|unit| is_lean && unit.can_be_unread)
                .map(|unit| unit.nodes.end),
        );
        let twice = |nodes: &Range<usize>| {
            nodes.start..nodes.end - usize::from(unread.binary_search(&nodes.end).is_ok())
        };
        recomputed.iter().flat_map(twice).map(|at| self.nodes[at].name.as_str()).collect()
    }
}
