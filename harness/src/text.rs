//! Figures and suggestions as people read them.

/// `1234567` as `1,234,567`.
pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// In MiB from 1 MiB up, so that figures compare at a glance.
pub fn bytes(bytes: u64) -> String {
    let mebibytes = bytes as f64 / f64::from(1 << 20);
    match bytes {
        0..1024 => format!("{bytes} B"),
        1024..0x10_0000 => format!("{:.0} KiB", bytes as f64 / 1024.0),
        _ if mebibytes < 99.95 => format!("{mebibytes:.1} MiB"),
        _ => format!("{} MiB", count(mebibytes.round() as u64)),
    }
}

pub fn milliseconds(ms: f64) -> String {
    match ms {
        ..10.0 => format!("{ms:.2} ms"),
        ..1000.0 => format!("{ms:.0} ms"),
        _ => format!("{:.2} s", ms / 1e3),
    }
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// The message for a name that is not among `choices`.
pub fn unknown(what: &str, name: &str, choices: &[impl AsRef<str>]) -> String {
    let choices: Vec<&str> = choices.iter().map(AsRef::as_ref).collect();
    let typed: String = name.chars().take(80).collect();
    let likeness = |choice: &str| strsim::jaro_winkler(&typed.to_lowercase(), choice);
    match choices.iter().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => format!(
            "unknown {what} `{typed}`; did you mean `{nearest}`? The choices are {}",
            choices.join(", ")
        ),
        None => format!("unknown {what} `{typed}`; there are none"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_and_suggestions() {
        assert_eq!(
            [999, 1 << 15, 3 << 19, 13_351 << 20].map(bytes),
            ["999 B", "32 KiB", "1.5 MiB", "13,351 MiB"]
        );
        assert!(unknown("key", "widht", &["batch", "width"]).contains("did you mean `width`"));
    }
}
