//! Whole-number arithmetic over a file's sizes, such as `3*width` or `(side+1)/2`.

use crate::size::{Size, Sizes};

const MOST_CHARACTERS: usize = 400;

/// `/` rounds down. `None` for a mistake, an unknown name or an overflow.
pub fn evaluate(text: &str, sizes: &Sizes) -> Option<Size> {
    let mut reader = Reader { rest: text, sizes };
    (text.len() <= MOST_CHARACTERS).then(|| reader.sum())?.filter(|_| reader.rest.trim().is_empty())
}

fn in_range(size: Size) -> Option<Size> {
    i64::try_from(size.value()).ok().map(|_| size)
}

struct Reader<'a> {
    rest: &'a str,
    sizes: &'a Sizes,
}

impl Reader<'_> {
    fn sign(&mut self, among: &str) -> Option<char> {
        let sign = self.rest.trim_start().chars().next().filter(|sign| among.contains(*sign))?;
        self.rest = &self.rest.trim_start()[1..];
        Some(sign)
    }

    fn sum(&mut self) -> Option<Size> {
        let mut sum = self.product()?;
        while let Some(sign) = self.sign("+-") {
            let next = self.product()?;
            sum = in_range(if sign == '+' { sum + next } else { sum - next })?;
        }
        Some(sum)
    }

    fn product(&mut self) -> Option<Size> {
        let mut product = self.factor()?;
        while let Some(sign) = self.sign("*/%") {
            let next = self.factor()?;
            product = in_range(match sign {
                '*' => product * next,
                _ if next.value() == 0 => return None,
                '/' => product / next,
                _ => Size::derived(product.value().rem_euclid(next.value()), &[product, next]),
            })?;
        }
        Some(product)
    }

    fn factor(&mut self) -> Option<Size> {
        match self.sign("-(") {
            Some('-') => return in_range(self.factor()? * -1),
            Some(_) => return self.sum().filter(|_| self.sign(")").is_some()),
            None => {}
        }
        let rest = self.rest.trim_start();
        let word;
        (word, self.rest) = rest.split_at(
            rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len()),
        );
        if ["min", "max"].contains(&word) && self.sign("(").is_some() {
            let (first, _, second, _) =
                (self.sum()?, self.sign(",")?, self.sum()?, self.sign(")")?);
            let pick = if word == "min" { i128::min } else { i128::max };
            return Some(Size::derived(pick(first.value(), second.value()), &[first, second]));
        }
        self.sizes.get(word).or_else(|| word.parse().ok().map(Size::constant)).and_then(in_range)
    }
}

#[test]
fn arithmetic_and_its_mistakes() {
    let of = |text| {
        evaluate(text, &Sizes::of(&burn_repro_model::Settings::parse("side=7 heads=2")))
            .map(Size::value)
    };
    assert_eq!(
        ["side", "(side + 1)/2*heads", "-side/2", "max(1, side%4) - 5"].map(of),
        [7, 8, -4, -2].map(Some)
    );
    assert_eq!(
        ["", "side/0", "sid", "(side", "side side", "9999999999*9999999999"].map(of),
        [None; 6]
    );
}
