//! Finds the largest value of a size that fits, from as few predictions as possible.

/// How far to look on each side for a size that can be built, besides multiples of powers of two.
const NEIGHBOURHOOD: u64 = 64;
/// After so many guesses from the curve, the rest is bisection.
const MOST_GUESSES: usize = 8;

pub struct Sizes<'a> {
    /// A net may need a multiple of its strides or heads, or have limits. This is cheap to ask.
    pub can_be_built: &'a dyn Fn(u64) -> bool,
    /// The bytes that a size needs, or `None` if no memory is enough.
    pub need: &'a dyn Fn(u64) -> Option<u64>,
    pub budget: u64,
    /// By how many bytes a larger size may need less than a smaller one.
    pub dip: u64,
    /// Whether a size within 1% of the largest will do.
    pub is_rough: bool,
}

/// Where the curve through the latest sizes and their needs reaches `level`. A peak is nearly a line
/// in the batch, and a parabola in a side or a sequence's length.
fn crossing(tried: &[(f64, f64)], level: f64) -> Option<f64> {
    let slope = |a: &(f64, f64), b: &(f64, f64)| (b.1 - a.1) / (b.0 - a.0);
    let [earlier @ .., b, c] = tried else { return None };
    let bend = earlier.last().map_or(0.0, |a| ((slope(b, c) - slope(a, b)) / (c.0 - a.0)).max(0.0));
    let (tangent, room) = ((slope(b, c) + bend * (c.0 - b.0)).max(1.0), level - c.1);
    Some(c.0 + 2.0 * room / (tangent + (tangent * tangent + 4.0 * bend * room).max(0.0).sqrt()))
}

impl Sizes<'_> {
    /// The size nearest to `wanted` that can be built, strictly between `low` and `high`.
    pub fn buildable_near(&self, wanted: u64, low: u64, high: u64) -> Option<u64> {
        let near = wanted.saturating_sub(NEIGHBOURHOOD)..=wanted.saturating_add(NEIGHBOURHOOD);
        // The size at `low` is a multiple of whatever the net needs, and so are its own multiples.
        let steps = (0..48).map(|power| 1 << power).chain([low.max(1)]);
        let round =
            steps.flat_map(|step: u64| [wanted / step * step, wanted.div_ceil(step) * step]);
        let mut sizes =
            Vec::from_iter(near.chain(round).filter(|size| low < *size && *size < high));
        sizes.sort_by_key(|size| (size.abs_diff(wanted), *size));
        sizes.dedup();
        sizes.into_iter().find(|size| (self.can_be_built)(*size))
    }

    /// The largest size from `least` on that fits. `first` is tried first.
    pub fn largest_from(&self, least: u64, first: u64) -> Option<u64> {
        let mut largest = self.last_before_too_large(least, first);
        while let Some(size) = self.in_a_dip_from(largest.map_or(least, |size| size + 1)) {
            largest = self.last_before_too_large(size, size);
        }
        largest
    }

    /// A size that fits, among those from `start` on that are at most [`Self::dip`] above the budget.
    fn in_a_dip_from(&self, start: u64) -> Option<u64> {
        let mut size =
            self.buildable_near(start, start - 1, u64::MAX).filter(|_| !self.is_rough)?;
        loop {
            let excess = (self.need)(size)?.saturating_sub(self.budget);
            if excess == 0 || excess > self.dip {
                return (excess == 0).then_some(size);
            }
            size = self.buildable_near(size + (size / 20).max(1), size, u64::MAX)?;
        }
    }

    /// `None` unless `first` or `least` fits.
    fn last_before_too_large(&self, least: u64, first: u64) -> Option<u64> {
        let (mut tried, mut too_large, mut fits) = (Vec::new(), None::<u64>, None);
        for size in [first].into_iter().chain((least < first).then_some(least)) {
            let need = (self.need)(size);
            tried.extend(need.map(|need| (size as f64, need as f64)));
            if need.is_some_and(|need| need <= self.budget) {
                fits = Some(size);
                break;
            }
            too_large = Some(size);
        }
        let (mut fits, mut is_bisecting) = (fits?, false);
        let slack = |size: u64| if self.is_rough { size / 100 } else { 0 };
        while too_large.is_none_or(|limit| limit > fits + 1 + slack(fits)) {
            let guess = crossing(&tried, self.budget as f64).map_or(fits * 2, |size| size as u64);
            // Aiming just beside the crossing closes the gap from both sides.
            let guess = match guess - slack(guess) / 2 {
                below if below > fits + slack(fits) / 2 => below,
                _ => fits + 1 + slack(fits),
            };
            is_bisecting |= tried.len() > MOST_GUESSES;
            let wanted = match too_large {
                Some(limit) if is_bisecting => fits.midpoint(limit),
                Some(limit) => guess.clamp(fits + 1, limit - 1),
                None if is_bisecting => fits * 2,
                None => guess.clamp(fits + 1, fits.saturating_mul(1 << 10)),
            };
            let size = self.buildable_near(wanted, fits, too_large.unwrap_or(u64::MAX));
            match size.map(|size| (size, (self.need)(size))) {
                Some((size, Some(need))) => {
                    tried.push((size as f64, need as f64));
                    if need <= self.budget { fits = size } else { too_large = Some(size) }
                }
                Some((size, None)) => (too_large, is_bisecting) = (Some(size), true),
                // Nothing can be built there, so it is beyond a limit.
                None => (too_large, is_bisecting) = (Some(wanted), true),
            }
        }
        Some(fits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_looks_beyond_sizes_that_need_a_little_more_than_larger_ones() {
        let need = |size: u64| Some(1000 + size + if size < 12 { 50 } else { 0 });
        for (budget, expected) in [(1030, 30), (1055, 55)] {
            let sizes =
                Sizes { can_be_built: &|_| true, need: &need, budget, dip: 50, is_rough: false };
            assert_eq!(sizes.largest_from(1, 1), Some(expected));
        }
    }

    #[test]
    fn it_agrees_with_trying_every_size() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let multiple = rng.choice([1, 1, 3, 14, 16, 100, 256]).unwrap();
            let most = rng.choice([1024, 3000, 100_000]).unwrap();
            let (fixed, linear, square) = (rng.u64(..1000), rng.u64(1..50), rng.u64(..2));
            let can_be_built = |size: u64| size.is_multiple_of(multiple) && size <= most;
            let need = |size: u64| Some(fixed + linear * size + square * size * size);
            let budget = 1 << rng.u64(8..26);
            let expected =
                (1..=most).rfind(|size| can_be_built(*size) && need(*size) <= Some(budget));
            let sizes =
                Sizes { can_be_built: &can_be_built, need: &need, budget, dip: 0, is_rough: false };
            let rough = Sizes { is_rough: true, ..sizes }.largest_from(multiple, 4 * multiple);
            assert!(
                rough <= expected && rough >= expected.map(|size| size - size / 100),
                "{rough:?}"
            );
            assert_eq!(
                sizes.largest_from(multiple, multiple),
                expected,
                "multiples of {multiple} to {most}"
            );
        }
    }
}
