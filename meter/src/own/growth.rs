//! Follows the bytes alive after each step, in bounded memory, and tells whether they grow.

use crate::diagnosis::Growth;
use std::collections::VecDeque;

const MOST_POINTS: usize = 8192;
/// Less than these is a list of losses, or bookkeeping that settles.
const LEAST_BYTES: u64 = 64 << 10;
const LEAST_BYTES_PER_STEP: u64 = 64;

/// A step, and the bytes alive after it.
type Point = (u32, u64);

#[derive(Default)]
pub(super) struct History {
    /// Of the whole run: the lowest level in each stretch of `1 << halvings` steps.
    thinned: Vec<Point>,
    halvings: u32,
    /// Every one of the latest steps, which shows a period that is shorter than a stretch.
    recent: VecDeque<Point>,
    latest: u64,
    /// All changes inside steps, and all between them.
    changes: [i128; 2],
}

impl History {
    pub fn begin_step(&mut self, step: u32, live: u64) {
        self.note_change(step, live, 1);
    }

    pub fn end_step(&mut self, step: u32, live: u64) {
        self.note_change(step, live, 0);
        self.recent.drain(..(self.recent.len() + 1).saturating_sub(MOST_POINTS));
        self.recent.push_back((step, live));
        self.add((step, live));
        if self.thinned.len() > MOST_POINTS {
            self.halvings += 1;
            std::mem::take(&mut self.thinned).into_iter().for_each(|point| self.add(point));
        }
    }

    fn note_change(&mut self, step: u32, live: u64, place: usize) {
        let before = std::mem::replace(&mut self.latest, live);
        // The first step builds the optimizer's state.
        if step > 1 {
            self.changes[place] += i128::from(live) - i128::from(before);
        }
    }

    fn add(&mut self, point: Point) {
        match self.thinned.last_mut() {
            Some(last) if last.0 >> self.halvings == point.0 >> self.halvings => {
                *last = if point.1 < last.1 { point } else { *last };
            }
            _ => self.thinned.push(point),
        }
    }

    pub fn after_latest_step(&self) -> Option<u64> {
        self.recent.back().map(|(_, live)| *live)
    }

    pub fn growth(&self) -> Option<Growth> {
        let whole = find(&self.thinned)?;
        let recent = (self.halvings > 0 && whole.period.is_none())
            .then(|| find(&Vec::from_iter(self.recent.iter().copied())));
        // Where one place allocates what the other frees, the sums cannot say which one leaks.
        let [inside, between] = self.changes;
        let is_plain = inside.min(between) >= -inside.max(between) / 10;
        Some(Growth {
            period: whole.period.or(recent.flatten().and_then(|recent| recent.period)),
            is_between_steps: is_plain.then_some(between > inside),
            to_bytes: self.recent.back()?.1,
            ..whole
        })
    }
}

/// A rise of the level that the run never falls below again.
struct Rise {
    /// The place of the point after it.
    at: usize,
    bytes: u64,
}

fn lasting_rises(points: &[Point]) -> Vec<Rise> {
    let mut floors: Vec<u64> = points.iter().map(|point| point.1).collect();
    for at in (1..floors.len()).rev() {
        floors[at - 1] = floors[at - 1].min(floors[at]);
    }
    let all = (1..floors.len()).map(|at| Rise { at, bytes: floors[at] - floors[at - 1] });
    let mut rises = Vec::from_iter(all.filter(|rise| rise.bytes > 0));
    // One or two that dwarf the rest are something that was built late, and once.
    let mut sizes = Vec::from_iter(rises.iter().map(|rise| rise.bytes));
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    let most = sizes.get(2).map_or(0, |third| third.saturating_mul(8));
    rises.retain(|rise| rise.bytes <= most);
    rises
}

fn find(points: &[Point]) -> Option<Growth> {
    let mut rises = lasting_rises(points);
    let sum = |rises: &[Rise]| rises.iter().map(|rise| rise.bytes).sum::<u64>();
    let (total, largest) = (sum(&rises), rises.iter().map(|rise| rise.bytes).max()?);
    let in_jumps: u64 =
        rises.iter().map(|rise| rise.bytes).filter(|bytes| *bytes >= largest / 4).sum();
    let is_flat = |pair: &&[Point]| pair[0].1.abs_diff(pair[1].1) < largest / 20;
    let from_first_jump = &points[rises.iter().find(|rise| rise.bytes >= largest / 4)?.at..];
    let has_jumps = in_jumps >= total / 5 * 4
        && 3 * from_first_jump.windows(2).filter(is_flat).count() >= from_first_jump.len();
    let typical = total / rises.len() as u64;
    let is_minor = |rise: &Rise| rise.bytes < if has_jumps { largest / 4 } else { typical / 8 };
    // A container that doubles now and then does not say when the growth began or ended.
    let [first, last] = [
        rises.iter().position(|rise| !is_minor(rise))?,
        rises.iter().rposition(|rise| !is_minor(rise))?,
    ];
    rises = rises.drain(first..=last).collect();

    let (first, last, end) = (rises.first()?, rises.last()?, points.last()?);
    let (since, until) = (points[first.at].0, points[last.at].0);
    let major = rises.iter().filter(|rise| !is_minor(rise)).count() as u32;
    let gap = (until - since) / major.checked_sub(1).filter(|gaps| *gaps > 0)?;
    let bytes_per_step = sum(&rises[1..]) / u64::from(until - since);
    // What only climbs back to an earlier level is a cycle, such as a list that each epoch empties.
    let earlier_high = points[..first.at].iter().map(|point| point.1).max()?;
    let swing = points.windows(2).map(|pair| pair[0].1.saturating_sub(pair[1].1)).max()?;
    let lowest_since = points[last.at..].iter().map(|point| point.1).min()?;
    let is_new = lowest_since > earlier_high && sum(&rises) > swing;
    // Chance alone makes the last few of any noisy levels rise.
    let (rising, quarter) = (&points[first.at..=last.at], (last.at - first.at) / 4 + 1);
    let early = rising[..quarter].iter().map(|point| point.1).sum::<u64>() / quarter as u64;
    let is_new = is_new && rising[rising.len() - quarter..].iter().all(|point| point.1 > early);
    let has_stopped = end.0 - until > (3 * gap).max((until - since) / 4);
    // A few steps that settle, as when a pool's threads start one by one, are no growth either.
    let is_brief = has_stopped && major < 16;
    (is_new && !is_brief && sum(&rises) >= LEAST_BYTES && bytes_per_step >= LEAST_BYTES_PER_STEP)
        .then(|| Growth {
            bytes_per_step,
            since_step: since,
            until_step: has_stopped.then_some(until),
            period: has_jumps
                .then(|| (f64::from(until - since) / f64::from(major - 1)).round() as u32),
            from_bytes: points[first.at - 1].1,
            to_bytes: end.1,
            ..Default::default()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(steps: u32, mut level: impl FnMut(u64) -> u64) -> Option<Growth> {
        let mut history = History::default();
        (1..=steps).for_each(|step| history.end_step(step, (50 << 20) + level(step.into())));
        assert!(history.thinned.len() + history.recent.len() <= 2 * MOST_POINTS);
        history.growth()
    }

    #[track_caller]
    fn assert_rate(growth: &Growth, rate: u64) {
        assert!(growth.bytes_per_step.abs_diff(rate) <= rate / 10, "{growth:?}");
    }

    #[test]
    fn steady_growth_is_found_through_noise_and_a_late_buffer() {
        let mut rng = fastrand::Rng::with_seed(0);
        for steps in [2000, 1_000_000] {
            let growth =
                of(steps, |step| 3000 * step + rng.u64(..100_000) + (u64::from(step > 70) << 25))
                    .unwrap();
            assert_rate(&growth, 3000);
            assert_eq!((growth.period, growth.until_step), (None, None));
        }
        let growth = of(1000, |step| 5000 * (step.clamp(300, 600) - 300)).unwrap();
        assert_eq!(
            (growth.bytes_per_step, growth.since_step, growth.until_step),
            (5000, 301, Some(600))
        );
    }

    #[test]
    fn jumps_have_their_period_in_a_run_of_any_length() {
        for steps in [160, 2000, 1_000_000] {
            let growth = of(steps, |step| (step / 50) << 20).unwrap();
            assert_rate(&growth, (1 << 20) / 50);
            assert_eq!((growth.period, growth.until_step), (Some(50), None), "{steps}");
        }
    }

    #[test]
    fn what_is_bounded_is_no_growth() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            assert_eq!(of(rng.u32(30..3000), |_| rng.u64(..10 << 20)), None, "seed {seed}");
        }
        assert_eq!(of(1900, |step| step % 1000 * 4096), None);
        assert_eq!(of(2003, |step| (step % 8) << 20), None);
        assert_eq!(of(500, |step| step.min(5) << 21), None);
        assert_eq!(of(100_000, |step| 4 * step.next_power_of_two()), None);
    }
}
