//! Finds the numbers in which the uses of a block differ, which become its module's parameters.

use crate::template::{Cast, Token, tokens};
use burn_repro_graph::Size;

/// A template, cut at its whole numbers.
#[derive(Clone, Default)]
pub struct Numbered {
    /// One more than there are numbers.
    pub between: Vec<String>,
    pub numbers: Vec<Size>,
}

impl Numbered {
    pub fn new(template: &str) -> Self {
        let (mut cut, mut gap) = (Self::default(), String::new());
        for (token, text) in tokens(template) {
            match token {
                Token::Number(number, Cast::None) => {
                    cut.between.push(std::mem::take(&mut gap));
                    cut.numbers.push(number);
                }
                _ => gap += text,
            }
        }
        cut.between.push(gap);
        cut
    }

    /// The template again, with the `name` of each number's place where it has one.
    pub fn filled(&self, mut name: impl FnMut(usize) -> Option<String>) -> String {
        let mut text = self.between[0].clone();
        for (at, (number, after)) in self.numbers.iter().zip(&self.between[1..]).enumerate() {
            text += &(name(at).unwrap_or_else(|| number.to_string()) + after);
        }
        text
    }
}
