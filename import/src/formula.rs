//! Finds how a number follows from the named sizes, given its value in several runs.

/// The sizes in each run. The first run is the base, and each size has runs in which it alone differs from that.
pub struct Samples<'a> {
    pub names: Vec<&'a str>,
    pub sizes: Vec<Vec<i128>>,
}

fn greatest_common_divisor(a: i128, b: i128) -> i128 {
    if b == 0 { a.abs() } else { greatest_common_divisor(b, a % b) }
}

fn plus(text: &str, number: i128) -> String {
    if number == 0 { text.to_owned() } else { format!("{text}{number:+}") }
}

/// `(size + offset)` to a power.
struct Factor {
    size: usize,
    offset: i128,
    power: u32,
}

impl Samples<'_> {
    fn runs_of(&self, size: usize) -> impl Iterator<Item = usize> {
        let differs = move |run: usize, at: usize| self.sizes[run][at] != self.sizes[0][at];
        (1..self.sizes.len())
            .filter(move |run| (0..self.names.len()).all(|at| differs(*run, at) == (at == size)))
    }

    /// The sizes that change the number, each with a run that shows it.
    pub fn causes<T: PartialEq>(&self, values: &[T]) -> Vec<(usize, usize)> {
        let shown = |size| Some((size, self.runs_of(size).find(|run| values[*run] != values[0])?));
        (0..self.names.len()).filter_map(shown).collect()
    }

    /// An expression that gives every one of the values.
    pub fn formula(&self, values: &[i128]) -> Option<String> {
        self.product(values).or_else(|| self.sum(values))
    }

    fn product(&self, values: &[i128]) -> Option<String> {
        let factor = |(size, run): (usize, usize)| {
            let [base, other] = [0, run].map(|run| self.sizes[run][size]);
            let (above, below) = (values[0] * other - values[run] * base, values[run] - values[0]);
            let fits = |own: &Factor| {
                let value = |run: usize| (self.sizes[run][size] + own.offset).pow(own.power);
                self.runs_of(size).all(|run| values[run] * value(0) == values[0] * value(run))
            };
            [(0, 1), (0, 2), (0, 3), (above / below, 1)]
                .map(|(offset, power)| Factor { size, offset, power })
                .into_iter()
                .find(fits)
        };
        let factors: Vec<Factor> =
            self.causes(values).into_iter().map(factor).collect::<Option<_>>()?;
        let product = |run: usize| -> i128 {
            factors
                .iter()
                .map(|own| (self.sizes[run][own.size] + own.offset).pow(own.power))
                .product()
        };
        let common = Some(greatest_common_divisor(values[0], product(0)))
            .filter(|_| product(0) > 0 && !factors.is_empty())?;
        let (times, divisor) = (values[0] / common, product(0) / common);
        (0..values.len()).all(|run| values[run] * divisor == times * product(run)).then(|| {
            let is_alone = factors.len() == 1 && (times, divisor) == (1, 1);
            let text = |own: &Factor| match plus(self.names[own.size], own.offset) {
                sum if own.offset != 0 && !is_alone => vec![format!("({sum})")],
                name => vec![name; own.power as usize],
            };
            let all = Vec::from_iter(
                (times != 1)
                    .then(|| times.to_string())
                    .into_iter()
                    .chain(factors.iter().flat_map(text)),
            );
            if divisor == 1 { all.join("*") } else { format!("{}/{divisor}", all.join("*")) }
        })
    }

    /// A sum of multiples of the sizes, or of one size's square or fraction, and of a number.
    fn sum(&self, values: &[i128]) -> Option<String> {
        let causes = self.causes(values);
        if let [(_, run)] = causes[..] {
            // As for the tokens of image patches with a class token.
            let shifted = |by: i128| {
                Some(plus(
                    &self.product(&Vec::from_iter(values.iter().map(|value| value - by)))?,
                    by,
                ))
            };
            return (1..=values[0].min(values[run]).min(64))
                .flat_map(|by| [by, -by])
                .find_map(shifted);
        }
        let slope = |(size, run): (usize, usize)| {
            (size, (values[run] - values[0]) / (self.sizes[run][size] - self.sizes[0][size]))
        };
        let terms = Vec::from_iter(causes.into_iter().map(slope));
        let rest = |run: usize| {
            values[run]
                - terms.iter().map(|(size, slope)| slope * self.sizes[run][*size]).sum::<i128>()
        };
        let text = |(size, slope): &(usize, i128)| {
            format!("{slope:+}*{}", self.names[*size]).replace("+1*", "+").replace("-1*", "-")
        };
        (0..values.len()).all(|run| rest(run) == rest(0)).then(|| {
            plus(String::from_iter(terms.iter().map(text)).trim_start_matches('+'), rest(0))
        })
    }
}

#[test]
fn the_usual_formulas_are_found_and_no_other() {
    let sizes = [[4, 32], [2, 32], [8, 32], [4, 64], [4, 96], [8, 96]].map(Vec::from).into();
    let samples = Samples { names: vec!["batch", "side"], sizes };
    let found = |of: fn(i128, i128) -> i128| {
        samples.formula(&Vec::from_iter(samples.sizes.iter().map(|own| of(own[0], own[1]))))
    };
    assert_eq!(found(|batch, _| batch).unwrap(), "batch");
    assert_eq!(found(|_, side| side - 1).unwrap(), "side-1");
    assert_eq!(found(|batch, side| 3 * batch * (side - 1)).unwrap(), "3*batch*(side-1)");
    assert_eq!(found(|_, side| side * side / 16).unwrap(), "side*side/16");
    assert_eq!(found(|_, side| side * side / 16 + 1).unwrap(), "side*side/16+1");
    assert_eq!(found(|batch, side| 2 * batch + side + 5).unwrap(), "2*batch+side+5");
    assert_eq!(found(|_, side| side.isqrt()), None);
}
