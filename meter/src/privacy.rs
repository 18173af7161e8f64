//! Keeps a machine's paths out of text that ends up in public reports.

/// Shortens every absolute path: one into a package starts at the package, and any other
/// keeps its last component.
pub fn scrub(text: &str) -> String {
    let home = std::env::home_dir().map(|home| home.display().to_string());
    // A home folder may have a space in it, which would otherwise end the path early.
    let text = match home.filter(|home| home.len() > 1) {
        Some(home) => text.replace(&home, "/~"),
        None => text.to_owned(),
    };
    let ends_word = |c: char| c.is_whitespace() || "\"'`()[]=,".contains(c);
    text.split_inclusive(ends_word).map(shorten).collect()
}

fn shorten(word: &str) -> String {
    let path = word.replace('\\', "/");
    if !(path.starts_with('/') || path.get(1..3) == Some(":/")) {
        return word.to_owned();
    }
    let parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
    let in_registry = parts.windows(2).position(|pair| pair == ["registry", "src"]);
    let in_python = parts.iter().position(|part| *part == "site-packages");
    match (in_registry.map(|at| at + 3).or(in_python.map(|at| at + 1)), parts.last()) {
        (Some(package), _) if package < parts.len() => parts[package..].join("/"),
        (_, Some(last)) if !last.trim().is_empty() => (*last).to_owned(),
        _ => word.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::scrub;

    #[test]
    fn paths_lose_what_identifies_the_machine() {
        assert_eq!(
            scrub("at /home/a/.cargo/registry/src/index-1/burn-0.22.1/src/lib.rs:3: a / b"),
            "at burn-0.22.1/src/lib.rs:3: a / b"
        );
        assert_eq!(scrub(r#"open "C:\Users\a\net.toml" 3/4"#), r#"open "net.toml" 3/4"#);
    }
}
