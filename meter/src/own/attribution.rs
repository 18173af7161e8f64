//! Sums samples by source line, and tells from them what kind of thing is piling up.

use crate::diagnosis::{Growth, Kept, Line};
use crate::lines::samples::Sample;
use crate::lines::symbols::{Maker, Origin, Symbols};
use std::cmp::Reverse;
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

    /// [`Self::bytes`] less two standard errors. A few lucky samples that each stand for many prove little.
    fn sure_bytes(&self, is_counted: impl Fn(&Sample, &Origin) -> bool) -> f64 {
        let counted = self.0.iter().filter(|(sample, origin)| is_counted(sample, origin));
        let variance: f64 =
            counted.map(|(sample, _)| sample.bytes().powi(2) * (1.0 - sample.count.recip())).sum();
        (self.bytes(is_counted) - 2.0 * variance.sqrt()).max(0.0)
    }

    /// By what is sure, and where nothing is, by the estimates.
    fn weight(&self, is_counted: impl Fn(&Sample, &Origin) -> bool) -> [u64; 2] {
        [self.sure_bytes(&is_counted) as u64, self.bytes(&is_counted) as u64]
    }

    fn is_between_steps(&self, is_counted: impl Fn(&Origin) -> bool) -> bool {
        let [between, inside] = [false, true].map(|is_in_step| {
            self.weight(|sample, origin| sample.is_in_step == is_in_step && is_counted(origin))
        });
        between > inside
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
        lines.sort_by_key(|line| Reverse(line.bytes));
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
        growth.is_between_steps = Some(self.is_between_steps(|_| true));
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
        let is_graph = |origin: &Origin| origin.maker == Maker::Graph;
        let least = self.sure_bytes(|_, origin| is_graph(origin)) / 100.0;
        growth.is_between_steps = Some(self.is_between_steps(is_graph));
        growth.lines.sort_by_cached_key(|line| {
            let is_own = |origin: &Origin| origin.places.first() == line.places.first();
            let of_graph = self.bytes(|_, origin| is_own(origin) && is_graph(origin));
            (of_graph <= least, Reverse(self.weight(|_, origin| is_own(origin))))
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

#[test]
fn one_lucky_sample_does_not_outweigh_many() {
    let sample = |count: f64, is_in_step| Sample {
        stack: [].into(),
        size: 100,
        count,
        least_chance: count.recip(),
        step: 9,
        is_in_step,
        is_pooled: false,
    };
    let origin = || Origin { places: Vec::new(), has_lines: true, maker: Maker::Graph };
    let (lucky, certain) = (sample(5000.0, true), sample(1.0, false));
    let traced = |lucky_ones: usize| {
        let all = std::iter::repeat_n(&lucky, lucky_ones).chain([&certain; 200]);
        Traced(all.map(|sample| (sample, origin())).collect())
    };
    assert!(traced(2).is_between_steps(|_| true));
    assert!(!traced(20).is_between_steps(|_| true));
}
