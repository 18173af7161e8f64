//! Commands that can be pasted into a shell as they are printed.

/// The words, each quoted if it needs to be.
pub fn line(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let quoted = |word: &str| {
        let is_plain = |c: char| c.is_alphanumeric() || "-_=,./%".contains(c);
        match !word.is_empty() && word.chars().all(is_plain) {
            true => word.to_owned(),
            false => shlex::try_quote(word).unwrap_or_default().into_owned(),
        }
    };
    Vec::from_iter(words.into_iter().map(|word| quoted(word.as_ref()))).join(" ")
}

/// `burn-repro run` of a scenario's name or path, with `flags` from [`line`].
pub fn run(scenario: &str, flags: &str) -> String {
    let in_this_folder = if scenario.starts_with('-') { "./" } else { "" };
    let scenario = line([format!("{in_this_folder}{scenario}")]);
    format!("burn-repro run {scenario} {flags}").trim_end().to_owned()
}
