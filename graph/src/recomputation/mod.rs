//! Chooses the stretches of a net to run again, for the least work within a bound on what is kept.
//!
//! It is the problem that Checkmate and Rockmate solve (arXiv 1910.02653, 2307.01236), on the nodes
//! in their order and with each run at most twice. A dynamic programme goes along them, and keeps at
//! each place a spread of the best trades between what has been kept and what is to be recomputed.
//! The choice is then moved to the borders of the net's blocks, and a bound below its reach is met by nesting segments.

mod aligning;
mod nesting;

use crate::costs::Unit;
use crate::graph::Graph;
use crate::net::Net;
use crate::outline::Outline;
use crate::segments::Segment;
use std::collections::HashSet;

/// What is tried for `keep_percent`, the quickest first. 0 is the least that there is.
pub const KEEP_PERCENTS: [u64; 10] = [100, 70, 50, 35, 25, 18, 12, 8, 5, 0];
/// The multiply-adds that take as long as a segment's bookkeeping.
const PER_SEGMENT: f64 = 5e6;
/// Up to this many units, every segment is a candidate.
const SHORT: usize = 12;

/// A way from one unit to a later one: as it is, or as a recomputed segment.
#[derive(Clone, Copy)]
struct Stretch {
    end: usize,
    is_recomputed: bool,
    /// Whether it is a segment that reaches into a block without covering it.
    cuts_a_block: bool,
    kept: f64,
    /// While the backward pass is in it, with what it keeps.
    needs: f64,
    work: f64,
}

/// A way up to some unit.
#[derive(Clone, Copy, Default)]
struct Path {
    kept: f64,
    work: f64,
    peak: f64,
    /// The unit where its last stretch starts, and which of that unit's paths it continues.
    from: (usize, usize),
    is_recomputed: bool,
}

#[derive(Default)]
pub struct Choice {
    /// In order.
    pub segments: Vec<Segment>,
    /// Over the work of a step without recomputation.
    pub extra_work: f64,
    peak: f64,
}

impl Choice {
    /// Segments that were not chosen by their work, which stays unknown.
    pub fn of(segments: Vec<Segment>) -> Self {
        Self { segments, ..Self::default() }
    }
}

pub struct Recomputation<'a> {
    graph: &'a Graph,
    outline: &'a Outline,
    units: Vec<Unit>,
    /// By the unit that they start at.
    stretches: Vec<Vec<Stretch>>,
    /// The weights with two moments.
    lasting: f64,
}

impl<'a> Recomputation<'a> {
    pub fn new(Net { graph, outline, .. }: &'a Net) -> Self {
        let borders = aligning::Borders::of(outline);
        let (units, crossing) = (graph.units(), graph.crossing());
        let longest = 24 + 3 * units.len().isqrt();
        let from = |start: usize| {
            let Unit { kept, passing, .. } = units[start];
            let mut all = vec![Stretch {
                end: start + 1,
                is_recomputed: false,
                cuts_a_block: false,
                kept,
                needs: kept + passing,
                work: 0.0,
            }];
            let (first_own, mut read) =
                (graph.nodes[units[start].nodes.start].outputs.start, HashSet::new());
            let (mut inputs, mut inner, mut most, mut work) = (0.0, 0.0, 0.0f64, PER_SEGMENT);
            for (end, unit) in (start + 1..)
                .zip(&units[start..])
                .take(longest)
                .take_while(|(_, unit)| !unit.must_stay)
            {
                let earlier = graph.nodes[unit.nodes.clone()].iter().flat_map(|node| &node.inputs);
                let new = earlier.filter(|value| **value < first_own && read.insert(**value));
                inputs += new.map(|value| graph.activation_size(*value)).sum::<f64>();
                (inner, work) = (inner + unit.kept, work + unit.work);
                most = most.max(inner + unit.passing);
                // Of the long ones, a few: those where little crosses to the next.
                let (last, across) =
                    (all[all.len() - 1].end, |end: usize| crossing[units[end].nodes.start]);
                let is_narrow = across(end) <= across(end - 1) && 5 * (end - last) >= last - start;
                let nodes = units[start].nodes.start..unit.nodes.end;
                if inner > inputs
                    && (end - start <= SHORT || is_narrow || borders.is_a_block(&nodes))
                {
                    let work = work - if unit.can_be_unread { unit.work } else { 0.0 };
                    all.push(Stretch {
                        end,
                        is_recomputed: true,
                        cuts_a_block: borders.are_crossed_by(&nodes),
                        kept: inputs,
                        needs: most + inputs - kept.min(inputs),
                        work,
                    });
                }
            }
            all
        };
        let weights = graph.weights.iter().map(|(shape, _)| shape.iter().product::<usize>() as f64);
        Self {
            graph,
            outline,
            stretches: (0..units.len()).map(from).collect(),
            units,
            lasting: 3.0 * weights.sum::<f64>(),
        }
    }

    fn forward_work(&self) -> f64 {
        self.units.iter().map(|unit| unit.work).sum::<f64>().max(1.0)
    }

    /// Without recomputation.
    fn whole(&self) -> Choice {
        let add = |(kept, peak): (f64, f64), unit: &Unit| {
            (kept + unit.kept, peak.max(kept + unit.kept + unit.passing))
        };
        Choice { peak: self.units.iter().fold((0.0, 0.0), add).1, ..Choice::default() }
    }

    fn within(&self, bound: f64, may_cut_blocks: bool) -> Option<Choice> {
        let (count, breadth) = (self.units.len(), (6000 / self.units.len().max(1)).clamp(4, 64));
        let mut paths = vec![Vec::new(); count + 1];
        paths[0].push(Path::default());
        for start in 0..count {
            paths[start] = best_trades(std::mem::take(&mut paths[start]), breadth);
            let (here, later) = paths[start..].split_first_mut()?;
            for (number, path) in here.iter().enumerate() {
                for stretch in self.stretches[start].iter().filter(|stretch| {
                    path.kept + stretch.needs <= bound && (may_cut_blocks || !stretch.cuts_a_block)
                }) {
                    later[stretch.end - start - 1].push(Path {
                        kept: path.kept + stretch.kept,
                        work: path.work + stretch.work,
                        peak: path.peak.max(path.kept + stretch.needs),
                        from: (start, number),
                        is_recomputed: stretch.is_recomputed,
                    });
                }
            }
        }
        let best = *paths[count].iter().min_by(|a, b| a.work.total_cmp(&b.work))?;
        let (mut segments, mut end, mut path) = (Vec::new(), count, best);
        while end > 0 {
            let (start, number) = path.from;
            segments.extend(path.is_recomputed.then(|| {
                Segment::from(self.units[start].nodes.start..self.units[end - 1].nodes.end)
            }));
            (end, path) = (start, paths[start][number]);
        }
        segments.reverse();
        // The backward pass is twice the forward pass.
        Some(Choice {
            segments,
            extra_work: best.work / (3.0 * self.forward_work()),
            peak: best.peak,
        })
    }

    /// The least work that holds at most this share of what the net otherwise would, or else comes nearest to it.
    pub fn keeping(&self, percent: usize) -> Choice {
        let (once, bound) =
            (self.recomputing_once(percent), self.whole().peak * percent as f64 / 100.0);
        let nested = (once.peak > bound).then(|| self.nested(bound)).flatten();
        nested
            .filter(|nested| nested.peak < nesting::WORTHWHILE * once.peak)
            .unwrap_or_else(|| self.aligned(once))
    }

    /// [`Self::keeping`], where no node runs more than twice and segments end anywhere.
    fn recomputing_once(&self, percent: usize) -> Choice {
        let whole = self.whole();
        let (mut failed, mut best) = (whole.peak * percent as f64 / 100.0, whole);
        if percent >= 100 {
            return best;
        }
        if let Some(choice) = self.within(failed, true) {
            return choice;
        }
        // From the same bounds for every share that is out of reach, so that they all get one answer.
        failed = 0.0;
        for _ in 0..9 {
            let bound = failed.midpoint(best.peak);
            match self.within(bound, true) {
                Some(choice) => best = choice,
                None => failed = bound,
            }
        }
        best
    }

    /// Recomputes more for as long as each further step saves a twenty-fifth of the memory. Of what
    /// runs on Burn's own ops it repeats little, so that `lean` is not the slower for it.
    pub fn worthwhile(&self) -> Choice {
        let allowed =
            self.units.iter().map(|unit| unit.work * if unit.is_tuned { 1.0 } else { 0.15 });
        let (allowed, whole) =
            (allowed.sum::<f64>() / (3.0 * self.forward_work()), self.whole().peak);
        let mut best = self.whole();
        for percent in KEEP_PERCENTS.into_iter().skip(1).filter(|_| whole > f64::from(1 << 18)) {
            let next = self.recomputing_once(percent as usize);
            if next.extra_work > allowed
                || next.peak < best.peak
                    && 25.0 * (best.peak - next.peak) < self.lasting + best.peak
            {
                break;
            }
            best = next;
            if best.peak > whole * percent as f64 / 100.0 {
                break;
            }
        }
        if 10.0 * (whole - best.peak) >= self.lasting + whole {
            self.aligned(best)
        } else {
            self.whole()
        }
    }
}

/// Of the paths that no other beats in both ways, about `breadth` that are spread over what they keep.
fn best_trades(mut paths: Vec<Path>, breadth: usize) -> Vec<Path> {
    paths.sort_unstable_by(|a, b| a.kept.total_cmp(&b.kept).then(a.work.total_cmp(&b.work)));
    let mut least = f64::INFINITY;
    paths.retain(|path| {
        path.work < least && {
            least = path.work;
            true
        }
    });
    let Some((first, last)) = paths.first().zip(paths.last()).filter(|_| paths.len() > breadth)
    else {
        return paths.to_vec();
    };
    let band =
        |path: &Path| ((path.kept - first.kept) / (last.kept - first.kept) * breadth as f64).ceil();
    paths.chunk_by(|a, b| band(a) == band(b)).map(|band| band[band.len() - 1]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NET: &str = "input = [64, 256, 256]\nlayers = [{ op = 'block', repeat = 8 }, { op = 'linear', out = 2 }]\n\
        [blocks.block]\nlayers = [{ op = 'layer_norm' }, { op = 'linear', out = 1024 }, { op = 'gelu' }, \
        { op = 'linear', out = 256 }, { op = 'add', with = 'input' }]";

    fn net() -> crate::Net {
        crate::File::parse(NET).unwrap().resolve(&Default::default()).unwrap()
    }

    #[test]
    fn cheap_ops_go_first_and_each_lower_bound_costs_more() {
        let net = net();
        let all = Recomputation::new(&net);
        let choices = [100, 70, 50, 35, 0].map(|percent| all.recomputing_once(percent));
        assert!(choices[0].segments.is_empty() && choices[1].extra_work < 0.02);
        assert!(choices[1].segments.iter().all(|segment| segment.nodes.len() == 2));
        assert!(choices[3].peak <= 0.35 * choices[0].peak && choices[4].extra_work < 0.34);
        assert!(choices.is_sorted_by(|a, b| a.peak >= b.peak && a.extra_work <= b.extra_work));
    }

    #[test]
    fn segments_follow_the_blocks_where_that_costs_little() {
        let net = net();
        let all = Recomputation::new(&net);
        for percent in [70, 50, 35] {
            let (free, chosen) = (all.recomputing_once(percent), all.keeping(percent));
            let is_cut = |block: &&Outline| {
                chosen.segments.iter().any(|segment| block.is_cut_by(&segment.nodes))
            };
            assert!(!net.outline.blocks().iter().any(is_cut), "{percent}");
            assert!(all.lasting + chosen.peak <= 1.05 * (all.lasting + free.peak), "{percent}");
        }
    }

    #[test]
    fn a_deep_net_nests_its_segments_and_takes_tokens_in_chunks() {
        let net = crate::File::parse(&NET.replace("repeat = 8", "repeat = 32"))
            .unwrap()
            .resolve(&Default::default())
            .unwrap();
        let all = Recomputation::new(&net);
        let (once, nested) = (all.recomputing_once(0), all.keeping(0));
        assert!(nested.peak < 0.5 * once.peak && nested.extra_work > once.extra_work);
        assert_eq!(
            Segment::all(&nested.segments).iter().filter(|segment| segment.chunk.is_some()).count(),
            32
        );
    }

    /// Every way through the stretches of a short net.
    fn least_work(all: &Recomputation, start: usize, kept: f64, bound: f64) -> f64 {
        let Some(stretches) = all.stretches.get(start) else { return 0.0 };
        let fitting = stretches.iter().filter(|stretch| kept + stretch.needs <= bound);
        fitting
            .map(|own| own.work + least_work(all, own.end, kept + own.kept, bound))
            .fold(f64::INFINITY, f64::min)
    }

    #[test]
    fn it_finds_what_trying_everything_does() {
        let file = crate::File::parse(&NET.replace("repeat = 8", "repeat = 3")).unwrap();
        let net = file.resolve(&Default::default()).unwrap();
        let all = Recomputation::new(&net);
        for share in [0.9, 0.8, 0.7, 0.6] {
            let bound = share * all.whole().peak;
            let found = all.within(bound, true).unwrap().extra_work * 3.0 * all.forward_work();
            assert!((found / least_work(&all, 0, 0.0, bound) - 1.0).abs() < 1e-9, "{share}");
        }
    }
}
