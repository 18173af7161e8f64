//! Gives names to the whole numbers in source.

use burn_repro_model::Settings;
use regex_lite::Regex;
use std::sync::LazyLock;

/// Each costs one more writing of the program.
const MOST_SIZES: usize = 32;

/// A text, cut at its whole numbers.
#[derive(Clone, Default)]
pub struct Numbered {
    /// One more than there are numbers.
    pub between: Vec<String>,
    pub numbers: Vec<u64>,
}

impl Numbered {
    pub fn new(text: &str) -> Self {
        // Words and floats match too, so that no part of one is taken for a number.
        static TOKEN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\.\.|\.?\w+(\.\d+)?(e-\d+)?").expect("a valid pattern"));
        let (mut cut, mut end) = (Self::default(), 0);
        for token in TOKEN.find_iter(text) {
            if let Ok(number) = token.as_str().parse() {
                cut.between.push(text[end..token.start()].to_owned());
                cut.numbers.push(number);
                end = token.end();
            }
        }
        cut.between.push(text[end..].to_owned());
        cut
    }

    /// With `name` of each number's place, where it has one.
    pub fn filled(&self, mut name: impl FnMut(usize) -> Option<String>) -> String {
        let mut text = self.between[0].clone();
        for (at, (number, after)) in self.numbers.iter().zip(&self.between[1..]).enumerate() {
            text += &(name(at).unwrap_or_else(|| number.to_string()) + after);
        }
        text
    }

    /// Whether a number is in a list that has a negative one.
    fn is_among_signed(&self, at: usize) -> bool {
        let is_inside = |gap: &&String| gap.trim_end_matches('-') == ", ";
        let first = at - self.between[..=at].iter().rev().take_while(is_inside).count();
        let last = at + self.between[at + 1..].iter().take_while(is_inside).count();
        self.between[first..=last].iter().any(|gap| gap.ends_with('-'))
    }
}

pub fn times(factor: u64, names: &[&str]) -> String {
    let factor = (factor > 1).then(|| factor.to_string());
    Vec::from_iter(factor.as_deref().into_iter().chain(names.iter().copied())).join(" * ")
}

/// The text with constants in place of the numbers that follow a size, and those constants.
///
/// `write` is asked again with each size doubled. A size gets a constant only if every number that
/// then changes is a multiple of it, so that the constant can be edited. `cast` follows a constant
/// in a list of signed numbers.
pub fn name_sizes(
    sizes: &Settings,
    cast: &str,
    write: impl Fn(&Settings) -> Option<String>,
) -> Option<(String, Vec<(String, u64)>)> {
    let text = Numbered::new(&write(sizes)?);
    let doubled = |(key, size): (&String, &u64)| {
        let mut other = sizes.clone();
        other.0.insert(key.clone(), 2 * size);
        let again = Numbered::new(&write(&other)?);
        let pairs = || text.numbers.iter().zip(&again.numbers);
        let is_linear =
            again.between == text.between && pairs().all(|(a, b)| a == b || 2 * a == *b);
        let follows = Vec::from_iter(pairs().map(|(a, b)| a != b));
        let name = key.to_ascii_uppercase();
        let is_free = name.len() > 1
            && name.starts_with(char::is_alphabetic)
            && *key == key.to_ascii_lowercase();
        (is_linear && is_free && follows.contains(&true)).then_some((name, *size, follows))
    };
    let mut named = Vec::from_iter(sizes.0.iter().take(MOST_SIZES).filter_map(doubled));
    let product = |named: &[(String, u64, Vec<bool>)], at: usize| {
        named
            .iter()
            .filter(|(.., follows)| follows[at])
            .fold(1, |all: u64, (_, size, _)| all.saturating_mul(*size))
    };
    for (at, number) in text.numbers.iter().enumerate() {
        if !number.is_multiple_of(product(&named, at)) {
            named.retain(|(.., follows)| !follows[at]);
        }
    }
    let filled = text.filled(|at| {
        let factors = named.iter().filter(|(.., follows)| follows[at]);
        let cast = if text.is_among_signed(at) { cast } else { "" };
        let names = Vec::from_iter(factors.map(|(name, ..)| format!("{name}{cast}")));
        let names = Vec::from_iter(names.iter().map(String::as_str));
        (!names.is_empty()).then(|| times(text.numbers[at] / product(&named, at), &names))
    });
    Some((filled, named.into_iter().map(|(name, size, _)| (name, size)).collect()))
}

#[test]
fn only_a_size_that_every_number_follows_gets_a_name() {
    let write = |sizes: &Settings| {
        let [a, b, c] = ["rows", "width", "side"].map(|key| sizes.get(key));
        Some(format!(
            "f::<3>([{a}, -1], {}, 0..{b}, {c}, {}, 3.0, x.3, x3, 1e-3)",
            2 * a * b,
            c + 1
        ))
    };
    let (text, constants) =
        name_sizes(&Settings::parse("rows=3 width=3 side=3"), " as i64", write).unwrap();
    assert_eq!(
        text,
        "f::<3>([ROWS as i64, -1], 2 * ROWS * WIDTH, 0..WIDTH, 3, 4, 3.0, x.3, x3, 1e-3)"
    );
    assert_eq!(constants, [("ROWS".to_owned(), 3), ("WIDTH".to_owned(), 3)]);
}
