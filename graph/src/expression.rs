//! Whole-number arithmetic over a file's sizes, such as `3*width` or `(side+1)/2`.

use burn_repro_model::Settings;

const MOST_CHARACTERS: usize = 400;

/// `/` rounds down. `None` for a mistake, an unknown name or an overflow.
pub fn evaluate(text: &str, sizes: &Settings) -> Option<i64> {
    let mut reader = Reader { rest: text, sizes };
    (text.len() <= MOST_CHARACTERS).then(|| reader.sum())?.filter(|_| reader.rest.trim().is_empty())
}

struct Reader<'a> {
    rest: &'a str,
    sizes: &'a Settings,
}

impl Reader<'_> {
    fn sign(&mut self, among: &str) -> Option<char> {
        let sign = self.rest.trim_start().chars().next().filter(|sign| among.contains(*sign))?;
        self.rest = &self.rest.trim_start()[1..];
        Some(sign)
    }

    fn sum(&mut self) -> Option<i64> {
        let mut sum = self.product()?;
        while let Some(sign) = self.sign("+-") {
            sum = if sign == '+' {
                sum.checked_add(self.product()?)
            } else {
                sum.checked_sub(self.product()?)
            }?;
        }
        Some(sum)
    }

    fn product(&mut self) -> Option<i64> {
        let mut product = self.factor()?;
        while let Some(sign) = self.sign("*/%") {
            let next = self.factor()?;
            product = match sign {
                '*' => product.checked_mul(next),
                '/' => product.checked_div_euclid(next),
                _ => product.checked_rem_euclid(next),
            }?;
        }
        Some(product)
    }

    fn factor(&mut self) -> Option<i64> {
        match self.sign("-(") {
            Some('-') => return self.factor()?.checked_neg(),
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
            return Some(if word == "min" { first.min(second) } else { first.max(second) });
        }
        self.sizes.0.get(word).map_or_else(|| word.parse().ok(), |size| i64::try_from(*size).ok())
    }
}

#[test]
fn arithmetic_and_its_mistakes() {
    let of = |text| evaluate(text, &Settings::parse("side=7 heads=2"));
    assert_eq!(
        ["side", "(side + 1)/2*heads", "-side/2", "max(1, side%4) - 5"].map(of),
        [7, 8, -4, -2].map(Some)
    );
    assert_eq!(
        ["", "side/0", "sid", "(side", "side side", "9999999999*9999999999"].map(of),
        [None; 6]
    );
}
