//! Splits source into tokens, among them the placeholders of a [template](burn_repro_graph::source).

use burn_repro_graph::Size;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    /// An identifier or a keyword.
    Word(&'a str),
    /// A whole number, or a size with its formula.
    Number(Size, Cast),
    Input(usize),
    /// The op's own module, or with a number the weights at that place, which several nodes share.
    Module(Option<usize>),
    /// A setter is its start, its text, its middle, the text that would set the default, and its end.
    SetterStart,
    SetterMiddle,
    SetterEnd,
    /// One character, or a number that is not whole.
    Other(&'a str),
}

/// The type that Rust needs a size in. Constants are `usize`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cast {
    None,
    F64,
    I64,
}

/// Each token with its text.
pub fn tokens(source: &str) -> impl Iterator<Item = (Token<'_>, &str)> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let (before, rest) = source.split_at(start);
        let is_field = before.ends_with('.') && !before.ends_with("..");
        let (token, len) = first_token(rest, is_field)?;
        start += len;
        Some((token, &rest[..len]))
    })
}

fn word_len(text: &str) -> usize {
    text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len())
}

/// After a dot, digits are a tuple's field and no number.
fn first_token(text: &str, is_field: bool) -> Option<(Token<'_>, usize)> {
    let first = text.chars().next()?;
    if let Some(found) = placeholder(text).or_else(|| size(text)) {
        return Some(found);
    }
    let mut len = word_len(text);
    if len == 0 {
        return Some((Token::Other(&text[..first.len_utf8()]), first.len_utf8()));
    }
    if !first.is_ascii_digit() {
        return Some((Token::Word(&text[..len]), len));
    }
    // Its decimals, and then a negative exponent.
    for (mark, may_follow) in [(".", ""), ("-", "e")] {
        let more = text[len..]
            .strip_prefix(mark)
            .filter(|more| more.starts_with(|c: char| c.is_ascii_digit()));
        len +=
            more.filter(|_| text[..len].ends_with(may_follow)).map_or(0, |more| 1 + word_len(more));
    }
    Some(match text[..len].parse() {
        Ok(number) if !is_field => (Token::Number(Size::constant(number), Cast::None), len),
        _ => (Token::Other(&text[..len]), len),
    })
}

fn placeholder(text: &str) -> Option<(Token<'_>, usize)> {
    let rest = text.strip_prefix('$')?;
    let word = &rest[..word_len(rest)];
    let token = match rest.chars().next()? {
        '<' => Token::SetterStart,
        '=' => Token::SetterMiddle,
        '>' => Token::SetterEnd,
        'm' => Token::Module(word[1..].parse().ok()),
        _ => Token::Input(word.parse().ok()?),
    };
    Some((token, 1 + word.len().max(1)))
}

fn size(text: &str) -> Option<(Token<'_>, usize)> {
    let (fields, after) = text.strip_prefix("#{")?.split_once('}')?;
    let (cast, suffix) = match after.chars().next() {
        Some('f') => (Cast::F64, 1),
        Some('i') => (Cast::I64, 1),
        _ => (Cast::None, 0),
    };
    Some((Token::Number(Size::from_template(fields)?, cast), text.len() - after.len() + suffix))
}

/// The source with each token replaced for which `replacement` gives a text.
pub fn filled(source: &str, mut replacement: impl FnMut(Token) -> Option<String>) -> String {
    let mut text = String::with_capacity(source.len());
    for (token, own) in tokens(source) {
        text += replacement(token).as_deref().unwrap_or(own);
    }
    text
}

/// Whether `word` occurs as a name of its own, and not only as a field or a method.
pub fn mentions(source: &str, word: &str) -> bool {
    let mut end = 0;
    source.contains(word)
        && tokens(source).any(|(token, text)| {
            let before = &source[..end];
            end += text.len();
            token == Token::Word(word) && (!before.ends_with('.') || before.ends_with(".."))
        })
}

/// Keeps only the setters that do not set their default.
pub fn without_default_setters(source: &str) -> String {
    let (mut text, mut start, mut middle) = (String::new(), 0, 0);
    for (token, own) in tokens(source) {
        match token {
            Token::SetterStart => start = text.len(),
            Token::SetterMiddle => middle = text.len(),
            Token::SetterEnd => {
                text.truncate(if text[start..middle] == text[middle..] { start } else { middle })
            }
            _ => text += own,
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_numbers_are_numbers() {
        let source = "f::<3>($0, [4, -1], 0..5, 3.0, x.3, x3, 1e-3, 2.5e-7, &$m12)";
        let marked = filled(source, |token| match token {
            Token::Number(..) => Some("N".to_owned()),
            Token::Input(0) | Token::Module(Some(12)) => Some("P".to_owned()),
            _ => None,
        });
        assert_eq!(marked, "f::<N>(P, [N, -N], N..N, 3.0, x.3, x3, 1e-3, 2.5e-7, &P)");
    }

    #[test]
    fn a_setter_goes_only_where_it_sets_its_own_default() {
        let source = "a$<.with(1)$=.with(1)$>, b$<.with(1)$=.with(2)$>, c.with(1)";
        assert_eq!(without_default_setters(source), "a, b.with(1), c.with(1)");
    }
}
