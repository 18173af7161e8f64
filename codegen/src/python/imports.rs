//! Joins Python files into one script.

use std::collections::{BTreeMap, BTreeSet};

/// Joins Python files into one, without their docstrings, their imports of each other, and any unused import.
pub fn joined(files: &[&str]) -> String {
    let (mut imports, mut bodies) = (BTreeMap::<&str, BTreeSet<&str>>::new(), Vec::new());
    for file in files {
        let mut body = Vec::new();
        for line in file.lines().filter(|line| !line.starts_with("\"\"\"")) {
            match line.split_once("import ") {
                Some(("from session " | "from measure ", _)) => {}
                Some((from, names)) if from.is_empty() || from.starts_with("from ") => {
                    imports.entry(from).or_default().extend(names.split(", "));
                }
                _ => body.push(line),
            }
        }
        bodies.push(body.join("\n").trim().to_owned());
    }
    bodies.retain(|body| !body.is_empty());
    let body = bodies.join("\n\n\n");
    let words = BTreeSet::from_iter(body.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let mut lines = Vec::new();
    for (from, names) in imports {
        let used = Vec::from_iter(
            names
                .into_iter()
                .filter(|name| name.rsplit(' ').next().is_some_and(|own| words.contains(own))),
        );
        match from {
            "" => lines.extend(used.iter().map(|name| format!("import {name}\n"))),
            _ => lines
                .extend((!used.is_empty()).then(|| format!("{from}import {}\n", used.join(", ")))),
        }
    }
    let (torch, standard): (Vec<_>, Vec<_>) =
        lines.into_iter().partition(|line| line.contains(" torch"));
    format!("{}\n{}\n{body}\n", standard.concat(), torch.concat())
}
