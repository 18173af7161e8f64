//! Gathers a file's imports at its top.

use crate::template::{Token, tokens};
use std::collections::{BTreeMap, BTreeSet};

/// Turns each whole path into Burn or `burn-lean` into a `use`. `more` are further lines of imports.
pub fn gathered(source: &str, more: &str) -> String {
    let (mut by_module, mut body) = (BTreeMap::<String, BTreeSet<&str>>::new(), String::new());
    let (all, mut of_lean) = (Vec::from_iter(tokens(source)), BTreeSet::new());
    let mut rest = &all[..];
    while let Some(((token, text), after)) = rest.split_first() {
        let (mut segments, mut after_path) = (Vec::new(), after);
        // A path's modules are in lower case, and it ends with the first item.
        while let [
            (Token::Other(":"), _),
            (Token::Other(":"), _),
            (Token::Word(segment), _),
            later @ ..,
        ] = after_path
            && matches!(token, Token::Word("burn" | "burn_lean"))
            && segments.last().is_none_or(|last: &&str| last.starts_with(char::is_lowercase))
        {
            segments.push(*segment);
            after_path = later;
        }
        match segments.split_last() {
            // Its functions keep their paths, since Burn has some of the same names.
            Some((item, modules))
                if text == &"burn_lean"
                    && (!modules.is_empty() || item.starts_with(char::is_uppercase)) =>
            {
                of_lean.insert(segments[0]);
                body += &segments.join("::");
                rest = after_path;
            }
            Some((item, modules @ [_, ..])) => {
                by_module.entry(modules.join("::")).or_default().insert(item);
                body += item;
                rest = after_path;
            }
            _ => {
                body += text;
                rest = after;
            }
        }
    }
    let (lone, several): (Vec<_>, Vec<_>) =
        by_module.into_iter().partition(|(_, names)| names.len() == 1);
    let list = |names: BTreeSet<&str>| Vec::from_iter(names).join(", ");
    let lone = String::from_iter(
        lone.into_iter().map(|(module, names)| format!("{module}::{}, ", list(names))),
    );
    let several = several
        .into_iter()
        .map(|(module, names)| format!("use burn::{module}::{{{}}};\n", list(names)));
    let of_lean = if of_lean.is_empty() {
        String::new()
    } else {
        format!("use burn_lean::{{{}}};\n", list(of_lean))
    };
    format!(
        "use burn::{{{lone}prelude::*}};\n{}{of_lean}{more}\n{body}",
        String::from_iter(several)
    )
}

#[test]
fn a_path_is_imported_up_to_its_first_item() {
    let source =
        gathered("burn::tensor::ops::PadMode::Edge; burn::nn::f::<2>(burn::nn::A::new())", "");
    assert_eq!(
        source,
        "use burn::{tensor::ops::PadMode, prelude::*};\nuse burn::nn::{A, f};\n\nPadMode::Edge; f::<2>(A::new())"
    );
}
