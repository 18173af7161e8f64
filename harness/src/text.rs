//! Figures and suggestions as people read them.

pub use burn_meter::rows::{bytes, count};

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
    let lower = typed.to_lowercase();
    let likeness = |choice: &str| match choice.starts_with(&lower) || lower.starts_with(choice) {
        true if lower.len() > 2 => {
            0.5 + strsim::normalized_damerau_levenshtein(&lower, choice) / 2.0
        }
        _ => strsim::normalized_damerau_levenshtein(&lower, choice),
    };
    let nearest = choices.iter().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let all = choices.join(", ");
    match nearest {
        Some(nearest) if likeness(nearest) >= 0.6 => {
            format!("unknown {what} `{typed}`; did you mean `{nearest}`? The choices are {all}")
        }
        Some(_) => format!("unknown {what} `{typed}`; the choices are {all}"),
        None => format!("unknown {what} `{typed}`; there are none"),
    }
}

/// The first few of a list.
pub fn some_of(items: &[impl AsRef<str>]) -> String {
    const MOST: usize = 6;
    let shown = Vec::from_iter(items.iter().take(MOST).map(AsRef::as_ref)).join(", ");
    if items.len() > MOST { format!("{shown} and {} more", items.len() - MOST) } else { shown }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_and_suggestions() {
        assert_eq!(
            [999, 1 << 15, 3 << 19, 13_351 << 20].map(bytes),
            ["999 B", "32 KiB", "1.5 MiB", "13.04 GiB"]
        );
        assert!(unknown("key", "widht", &["batch", "width"]).contains("did you mean `width`"));
        assert!(!unknown("op", "attention", &["flatten", "linear"]).contains("did you mean"));
    }
}
