//! Gathers a file's imports at its top.

use regex_lite::{Captures, Regex};
use std::collections::{BTreeMap, BTreeSet};

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// Turns each whole path into Burn into a `use`. `more` are further lines of imports.
pub fn of_rust(source: &str, more: &str) -> String {
    // A bound that has turned out to be no product.
    let source = pattern(r", \((\d+)\) as f64").replace_all(source, ", $1.0");
    let source = &pattern(r", \(([^*()]+)\) as f64").replace_all(&source, ", $1 as f64");
    let mut by_module = BTreeMap::<String, BTreeSet<String>>::new();
    let body = pattern(r"\bburn::((?:[a-z_]+::)+)(\w+)").replace_all(source, |found: &Captures| {
        by_module.entry(found[1].to_owned()).or_default().insert(found[2].to_owned());
        found[2].to_owned()
    });
    let (lone, several): (Vec<_>, Vec<_>) =
        by_module.into_iter().partition(|(_, names)| names.len() == 1);
    let list = |names: BTreeSet<String>| Vec::from_iter(names).join(", ");
    let lone = String::from_iter(
        lone.into_iter().map(|(module, names)| format!("{module}{}, ", list(names))),
    );
    let several = several
        .into_iter()
        .map(|(module, names)| format!("use burn::{module}{{{}}};\n", list(names)));
    format!("use burn::{{{lone}prelude::*}};\n{}{more}\n{body}", String::from_iter(several))
}

/// Joins Python files into one, without their docstrings, their imports of each other, and any unused import.
pub fn of_python(files: &[&str]) -> String {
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
