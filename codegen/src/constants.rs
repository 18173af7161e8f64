//! Turns a file's sizes into a program's constants.

use crate::template::{Cast, Token, filled, tokens};
use burn_repro_graph::{Names, Net, Size};

pub struct Constants<'a> {
    sizes: &'a [(String, u64)],
    named: Names,
}

impl<'a> Constants<'a> {
    /// A size becomes a constant only if every number that depends on it has a formula, so that the
    /// constant can be edited. `fixed` are further sizes that the source does not follow.
    pub fn new(net: &'a Net, fixed: Names, templates: &[&str]) -> Self {
        let (mut used, mut fixed) = (0, net.fixed_sizes | fixed);
        for (token, _) in templates.iter().flat_map(|template| tokens(template)) {
            if let Token::Number(size, _) = token {
                used |= size.names();
                // Rust's constants are unsigned.
                fixed |=
                    if size.linear().is_some_and(|(factor, _)| factor >= 0) && size.value() >= 0 {
                        0
                    } else {
                        size.names()
                    };
            }
        }
        Self { sizes: &net.named_sizes, named: used & !fixed }
    }

    /// For source that nobody edits: every size is written as its value.
    pub fn none() -> Self {
        Self { sizes: &[], named: 0 }
    }

    fn among(&self, names: Names) -> impl Iterator<Item = (String, u64)> {
        let chosen = self.sizes.iter().enumerate().filter(move |(bit, _)| names & (1 << bit) != 0);
        chosen.map(|(_, (name, value))| (name.to_ascii_uppercase(), *value))
    }

    /// Each constant's name and value.
    pub fn all(&self) -> impl Iterator<Item = (String, u64)> {
        self.among(self.named)
    }

    /// The template with each size written out.
    pub fn fill(&self, template: &str) -> String {
        filled(template, |token| {
            let Token::Number(size, cast) = token else { return None };
            Some(match (self.formula(size), cast) {
                (None, Cast::F64) => format!("{}.0", size.value()),
                (None, _) => size.value().to_string(),
                (Some(formula), Cast::None) => formula,
                (Some(formula), _) => {
                    let operand =
                        if formula.contains(' ') { format!("({formula})") } else { formula };
                    format!("{operand} as {}", if cast == Cast::F64 { "f64" } else { "i64" })
                }
            })
        })
    }

    /// `None` if no constant is in it.
    fn formula(&self, size: Size) -> Option<String> {
        let (factor, offset) = size.linear().filter(|_| size.names() & self.named != 0)?;
        let unnamed = self.among(size.names() & !self.named);
        let factor = unnamed.fold(factor, |factor, (_, value)| factor * i128::from(value));
        let names = self.among(size.names() & self.named).map(|(name, _)| name);
        let product =
            Vec::from_iter((factor != 1).then(|| factor.to_string()).into_iter().chain(names))
                .join(" * ");
        Some(match offset {
            0 => product,
            1.. => format!("{product} + {offset}"),
            _ => format!("{product} - {}", -offset),
        })
    }
}
