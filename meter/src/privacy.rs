//! Keeps a machine's paths out of text that ends up in public reports.

use std::path::Path;

const SEPARATORS: [char; 2] = ['/', '\\'];
const QUOTES: [char; 3] = ['"', '\'', '`'];
/// A path may follow one of these or a space, as in `--flag=/a/b` or `hf:/a/b`.
const BEFORE_PATH: &str = "\"'`([{<=,;:@#";
const AFTER_PATH: &str = "\"'`()[]{}<>=,;";
/// Prose between two paths has these, and the name of a folder seldom does.
const JOINING_WORDS: [&str; 16] = [
    "and", "or", "not", "is", "was", "to", "in", "into", "at", "on", "of", "for", "from", "with",
    "then", "vs",
];

/// Shortens every path that starts at the root, a drive or a home folder. One into a package starts
/// at the package, a home folder becomes `~`, and any other keeps its last component. The rest of
/// the text stays as it is.
pub fn scrub(text: &str) -> String {
    let home = std::env::home_dir().map(|home| home.display().to_string());
    let home = home.as_deref().filter(|home| home.len() > 1);
    let (mut scrubbed, mut rest, mut before) = (String::new(), text, ' ');
    while let Some(next) = rest.chars().next() {
        let may_start = before.is_whitespace() || BEFORE_PATH.contains(before);
        let is_url = before == ':' && rest.starts_with("//") && !scrubbed.ends_with("file:");
        let quote = QUOTES.contains(&before).then_some(before);
        let path = (may_start && !is_url).then(|| path_at(rest, quote, home)).flatten();
        let taken = path.map_or(next.len_utf8(), str::len);
        scrubbed += &path.map_or_else(|| next.to_string(), |path| shortened(path, home));
        (rest, before) = (&rest[taken..], next);
    }
    scrubbed
}

/// The path that `text` starts with. `quote` is the mark just before it, if there is one.
fn path_at<'a>(text: &'a str, quote: Option<char>, home: Option<&str>) -> Option<&'a str> {
    let ends_word = |c: char| c.is_whitespace() || AFTER_PATH.contains(c);
    let word_end = |from: usize| text[from..].find(ends_word).map_or(text.len(), |at| from + at);
    let first_word = &text[..word_end(0)];
    let (root, _) = first_word.split_once(SEPARATORS)?;
    let is_drive = matches!(root.as_bytes(), [letter, b':'] if letter.is_ascii_alphabetic());
    let is_home = root.strip_prefix('~').is_some_and(|user| !user.starts_with(char::is_numeric));
    let is_rooted = text.starts_with('/') || text.starts_with(r"\\");
    if !(is_drive || is_home || is_rooted) {
        return None;
    }
    let mut end = word_end(home.filter(|home| text.starts_with(home)).map_or(0, str::len));
    let closing = quote.and_then(|quote| text.find(quote));
    while let Some(words) = folder_with_spaces(&text[..end], &text[end..], closing > Some(end)) {
        end = word_end(end + words);
    }
    let path = text[..end].trim_end_matches(['.', ':', '!', '?']);
    let has_folder = components(path).len() > 1 || Some(path) == home;
    has_folder.then_some(path)
}

/// If the last component of `path` goes on after a space, the length of `rest` up to that folder's end.
fn folder_with_spaces(path: &str, rest: &str, is_quoted: bool) -> Option<usize> {
    const MOST_WORDS: usize = 4;
    const LONGEST_NAME: usize = 255;
    let words = rest.strip_prefix(' ')?;
    let words = &words[..words.floor_char_boundary(LONGEST_NAME)];
    let (name, after) = words.split_once(SEPARATORS)?;
    if name.is_empty() || name.ends_with([' ', '~', ':']) || name.contains(QUOTES) {
        return None;
    }
    let is_prose = name.split(' ').any(|word| JOINING_WORDS.contains(&word))
        || name.split(' ').count() > MOST_WORDS
        || name.contains(['\n', ',', ';', '=', ':'])
        || path.rsplit(SEPARATORS).next()?.contains('.');
    // `forward/backward` is no path, and `Jane Doe/notes` and `acme corp/net.toml` are.
    let after = after.split(char::is_whitespace).next()?.trim_end_matches('.');
    let looks_like_path = is_quoted
        || name.starts_with(|c: char| c.is_uppercase() || c == '(')
        || after.contains(['/', '\\', '.']);
    let exists = || Path::new(&format!("{path} {name}")).is_dir();
    (looks_like_path && !is_prose || exists()).then_some(1 + name.len())
}

fn components(path: &str) -> Vec<&str> {
    path.split(SEPARATORS).filter(|part| !part.is_empty()).collect()
}

fn shortened(path: &str, home: Option<&str>) -> String {
    let parts = components(path);
    let in_registry = parts.windows(2).position(|pair| pair == ["registry", "src"]);
    let in_python = parts.iter().position(|part| *part == "site-packages");
    match (in_registry.map(|at| at + 3).or(in_python.map(|at| at + 1)), &parts[..]) {
        (Some(package), _) if package < parts.len() => parts[package..].join("/"),
        (_, ["home" | "Users", _] | [_, "Users", _] | []) => "~".to_owned(),
        _ if home.is_some_and(|home| components(home) == parts) => "~".to_owned(),
        (_, [.., last]) => (*last).to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::scrub;

    #[test]
    fn paths_lose_what_identifies_the_machine() {
        for (text, scrubbed) in [
            (
                "at /home/a/.cargo/registry/src/index-1/burn-0.22.1/src/lib.rs:3: a / b",
                "at burn-0.22.1/src/lib.rs:3: a / b",
            ),
            (r#"open "C:\Users\a\net.toml" 3/4"#, r#"open "net.toml" 3/4"#),
            ("see ~/acme/x, and ~ann/acme/y.", "see x, and y."),
            ("from /home/Jane Doe/acme corp/net.toml today", "from net.toml today"),
            (r"C:\Program Files (x86)\acme\net.toml", "net.toml"),
            ("run '/data/acme corp/secret' --quick", "run 'secret' --quick"),
            ("hf:/home/ann/llama/config.json", "hf:config.json"),
            ("file:///home/ann/x.html in /home/ann", "file:x.html in ~"),
            (
                "/data/a and /data/b, /data/c times forward/backward",
                "a and b, c times forward/backward",
            ),
        ] {
            assert_eq!(scrub(text), scrubbed);
        }
    }

    #[test]
    fn other_text_stays() {
        for text in [
            "https://example.org/root/a/b",
            "3 MiB /step, ~3/4 of it, a/b/c and/or // this",
            "hf:facebook/detr-resnet-50",
            r#"'it'"'"'s.toml' \n"#,
        ] {
            assert_eq!(scrub(text), text);
        }
    }
}
