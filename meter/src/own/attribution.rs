//! Sums samples by source line, and tells from them what kind of thing is piling up.

use crate::diagnosis::{Growth, Kept, Line};
use crate::lines::samples::Sample;
use crate::lines::symbols::{Maker, Origin, Symbols};
use std::collections::BTreeMap;

const MOST_LINES: usize = 12;
/// Autodiff's blocks for each of a tensor's. A tensor that is merely kept on an autodiff device has under 2.
const GRAPH_BLOCKS: f64 = 2.6;
/// Beyond this, a block of autodiff's is one of its tables, which grow on whichever line fills them.
const LARGEST_NODE: u64 = 4 << 10;

pub(super) struct Traced<'a>(Vec<(&'a Sample, Origin)>);

impl<'a> Traced<'a> {
    /// `None` if much of it comes from addresses that `symbols` has not learnt.
    pub fn new(samples: &'a [Sample], symbols: &Symbols) -> Option<Self> {
        let known = Self(
            samples
                .iter()
                .filter_map(|sample| Some((sample, symbols.origin(&sample.stack)?)))
                .collect(),
        );
        (known.bytes(|_, _| true) >= 0.9 * samples.iter().map(Sample::bytes).sum::<f64>())
            .then_some(known)
    }

    fn bytes(&self, is_counted: impl Fn(&Sample, &Origin) -> bool) -> f64 {
        self.0
            .iter()
            .filter(|(sample, origin)| is_counted(sample, origin))
            .map(|(sample, _)| sample.bytes())
            .sum()
    }

    pub fn lacks_lines(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|(_, origin)| !origin.has_lines)
    }

    /// The largest first, each multiplied by `scale`. A line that is reached in several ways shows the heaviest.
    pub fn lines(&self, scale: f64) -> Vec<Line> {
        let mut by_path = BTreeMap::<&[String], f64>::new();
        self.0.iter().for_each(|(sample, origin)| {
            *by_path.entry(&origin.places).or_default() += sample.bytes()
        });
        let (paths, least) = (Vec::from_iter(by_path), self.bytes(|_, _| true) / 100.0);
        let line = |paths: &[(&[String], f64)]| {
            let (heaviest, bytes) = (
                paths.iter().max_by(|a, b| a.1.total_cmp(&b.1))?,
                paths.iter().map(|path| path.1).sum::<f64>(),
            );
            (bytes >= least)
                .then(|| Line { places: heaviest.0.to_vec(), bytes: (bytes * scale) as u64 })
        };
        let mut lines =
            Vec::from_iter(paths.chunk_by(|a, b| a.0.first() == b.0.first()).filter_map(line));
        lines.sort_by_key(|line| std::cmp::Reverse(line.bytes));
        lines.truncate(MOST_LINES);
        lines
    }

    /// For samples that have piled up.
    pub fn explain(mut self, growth: &mut Growth) {
        self.0
            .retain(|(sample, origin)| origin.maker != Maker::Graph || sample.size <= LARGEST_NODE);
        let all = self.bytes(|_, _| true);
        if all == 0.0 {
            return;
        }
        growth.lines = self.lines(growth.bytes_per_step as f64 / all);
        growth.is_between_steps = Some(self.bytes(|sample, _| !sample.is_in_step) > all / 2.0);
        // Only their ratios matter, so a time of thin sampling counts for as little as was seen of it.
        let blocks = |maker: Maker| {
            self.0
                .iter()
                .filter(|(_, origin)| origin.maker == maker)
                .map(|(sample, _)| sample.count * sample.least_chance)
                .sum::<f64>()
        };
        let [graph, tensor, other] = [Maker::Graph, Maker::Tensor, Maker::Other].map(blocks);
        growth.kept = Some(
            if self.bytes(|sample, origin| sample.is_pooled && origin.maker == Maker::MatrixKernel)
                > all / 2.0
            {
                Kept::ThreadPools
            } else if tensor < other
                && self.bytes(|_, origin| origin.maker == Maker::Other) > all / 2.0
            {
                // A tensor that is made of the user's own vector has a handle beside each block.
                Kept::NotTensors
            } else if graph > GRAPH_BLOCKS * tensor {
                Kept::Graph
            } else {
                Kept::Tensors
            },
        );
        if growth.kept == Some(Kept::Graph) {
            self.blame_the_graph(growth);
        }
    }

    /// A graph also holds weights that the optimizer has since replaced, and their line is not at fault.
    fn blame_the_graph(&self, growth: &mut Growth) {
        let of_graph = |is_counted: &dyn Fn(&Sample, &Origin) -> bool| {
            self.bytes(|sample, origin| origin.maker == Maker::Graph && is_counted(sample, origin))
        };
        let all = of_graph(&|_, _| true);
        growth.is_between_steps = Some(of_graph(&|sample, _| !sample.is_in_step) > all / 2.0);
        growth.lines.sort_by_cached_key(|line| {
            of_graph(&|_, origin| origin.places.first() == line.places.first()) < all / 100.0
        });
    }
}

/// Those that were allocated while the memory grew, and have outlived the step after theirs.
pub(super) fn piled_up(alive: &[Sample], growth: &Growth, latest_step: u32) -> Vec<Sample> {
    let steps = growth.since_step.saturating_sub(1).max(2)..latest_step.saturating_sub(1);
    // A vector that doubles is one block, which may be young.
    let is_huge = |sample: &Sample| {
        sample.step >= steps.start
            && sample.size > growth.to_bytes.saturating_sub(growth.from_bytes) * 3 / 4
    };
    alive
        .iter()
        .filter(|sample| steps.contains(&sample.step) || is_huge(sample) && latest_step > 16)
        .cloned()
        .collect()
}
