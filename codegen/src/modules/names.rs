//! Identifiers from the names in a file.

use crate::template::{Token, tokens};
use std::collections::{BTreeSet, HashMap};

const MOST_CHARACTERS: usize = 48;

fn words(text: &str) -> Vec<String> {
    let parts = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    parts.map(str::to_ascii_lowercase).collect()
}

fn or_prefixed(mut name: String, prefix: &str) -> String {
    name.truncate(MOST_CHARACTERS);
    match name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        true => name.trim_end_matches('_').to_owned(),
        false => format!("{prefix}{name}"),
    }
}

pub fn snake(text: &str) -> String {
    or_prefixed(words(text).join("_"), "layer")
}

pub fn camel(text: &str) -> String {
    let capital = |word: String| word[..1].to_ascii_uppercase() + &word[1..];
    or_prefixed(words(text).into_iter().map(capital).collect(), "Block")
}

/// The functions that `source` calls by their bare names, and everything with a capital.
pub fn used_in(source: &str) -> BTreeSet<String> {
    let all = Vec::from_iter(
        [Token::Other(" ")]
            .into_iter()
            .chain(tokens(source).map(|(token, _)| token))
            .chain([Token::Other(" ")]),
    );
    let name = |around: &[Token]| match *around {
        [Token::Other("."), ..] => None,
        [_, Token::Word(word), next]
            if word.starts_with(char::is_uppercase) || next == Token::Other("(") =>
        {
            Some(word.to_owned())
        }
        _ => None,
    };
    all.windows(3).filter_map(name).collect()
}

/// Hands out names that differ from each other and from the reserved ones.
pub struct Names<'a> {
    reserved: &'a BTreeSet<String>,
    /// Added to a reserved name.
    suffix: &'static str,
    /// Each name, with the last number that was added to it.
    taken: HashMap<String, usize>,
}

impl<'a> Names<'a> {
    pub fn new(reserved: &'a BTreeSet<String>, suffix: &'static str) -> Self {
        Self { reserved, suffix, taken: HashMap::new() }
    }

    pub fn take(&mut self, wish: String) -> String {
        let wish = if self.reserved.contains(&wish) { wish + self.suffix } else { wish };
        let joint = if wish.starts_with(char::is_uppercase) { "" } else { "_" };
        let mut name = wish.clone();
        while self.taken.contains_key(&name) || self.reserved.contains(&name) {
            let number = self.taken.entry(wish.clone()).or_insert(1);
            *number += 1;
            name = format!("{wish}{joint}{number}");
        }
        self.taken.insert(name.clone(), 1);
        name
    }
}
