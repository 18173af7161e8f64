//! A version of Burn, as `--burn` names it.

use crate::engine::process;
use anyhow::{Context, Result, bail};
use regex_lite::Regex;
use std::path::{Path, PathBuf};
use std::str::FromStr;

const REPOSITORY: &str = "https://github.com/tracel-ai/burn";
/// Earlier ones have a type parameter for the backend.
const OLDEST: [u64; 2] = [0, 22];

#[derive(Clone, Debug, PartialEq)]
pub enum Version {
    Release(String),
    Git(String),
    /// The folder of the crate `burn`.
    Checkout(PathBuf),
}

impl FromStr for Version {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let release = Regex::new(r"^v?((\d{1,9})\.(\d{1,9})\.\d{1,9}(-[\w.]{1,40})?)$")
            .expect("a valid pattern");
        let is_revision = |name: &str| {
            name.starts_with(char::is_alphanumeric)
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
        };
        match (text.trim().split_once(':'), release.captures(text.trim())) {
            (Some(("git", revision)), _) if is_revision(revision) => {
                Ok(Self::Git(revision.to_owned()))
            }
            (Some(("path", folder)), _) => {
                let mut places =
                    ["crates/burn", ""].into_iter().map(|within| Path::new(folder).join(within));
                let found = places
                    .find(|place| place.join("Cargo.toml").is_file())
                    .and_then(|place| std::path::absolute(place).ok());
                found
                    .map(Self::Checkout)
                    .with_context(|| format!("there is no checkout of Burn in `{folder}`"))
            }
            (_, Some(parts)) if [2, 3].map(|at| parts[at].parse().unwrap_or(0)) < OLDEST => {
                bail!("the exported program needs Burn 0.22 or later")
            }
            (_, Some(parts)) => Ok(Self::Release(parts[1].to_owned())),
            _ => bail!(
                "expected a whole release, such as 0.22.1 or 0.23.0-pre.1, or git:REV, or path:DIR"
            ),
        }
    }
}

impl Version {
    /// The keys of the manifest's dependency.
    pub fn source(&self) -> String {
        match self {
            Self::Release(number) => format!("version = \"={number}\""),
            Self::Git(revision) => format!("git = \"{REPOSITORY}\", {}", git_key(revision)),
            Self::Checkout(folder) => {
                format!("path = {}", toml::Value::from(folder.to_string_lossy().as_ref()))
            }
        }
    }

    /// The name of the folder that it is built in.
    pub fn folder(&self) -> String {
        match self {
            Self::Release(number) => number.clone(),
            Self::Git(_) => format!("git-{:08x}", crc32fast::hash(self.source().as_bytes())),
            Self::Checkout(_) => format!("path-{:08x}", crc32fast::hash(self.source().as_bytes())),
        }
    }

    /// For a row. `locked` is Burn's entry in the lock file, once there is one.
    pub fn name(&self, locked: Option<&toml::Value>) -> String {
        let text = |key: &str| locked.and_then(|entry| entry.get(key)?.as_str());
        let number = text("version").map_or_else(String::new, |number| format!("{number} "));
        match self {
            Self::Release(number) => format!("burn {number}"),
            Self::Git(revision) => {
                let commit = text("source").and_then(|source| source.rsplit_once('#')?.1.get(..12));
                format!("burn {number}git:{}", commit.unwrap_or(revision))
            }
            Self::Checkout(folder) => {
                let mut git = std::process::Command::new("git");
                git.args(["describe", "--always", "--dirty", "--exclude=*"]).current_dir(folder);
                let commit = process::output_of(git).unwrap_or_default().trim().to_owned();
                format!(
                    "burn {number}checkout {}",
                    if commit.is_empty() { self.folder().replace("path-", "no. ") } else { commit }
                )
            }
        }
    }
}

/// Cargo has a key each for a commit or a full reference, a tag, and a branch. Burn's tags are its
/// versions, such as `v0.22.1`.
fn git_key(revision: &str) -> String {
    let is_commit = revision.len() >= 7 && revision.chars().all(|c| c.is_ascii_hexdigit());
    let is_tag = revision.strip_prefix('v').is_some_and(|rest| rest.starts_with(char::is_numeric));
    let key = match () {
        () if is_commit || revision.starts_with("refs/") => "rev",
        () if is_tag => "tag",
        () => "branch",
    };
    format!("{key} = \"{revision}\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_a_tag_and_a_commit_each_get_cargos_key() {
        for (revision, key) in [
            ("main", "branch"),
            ("fix/conv", "branch"),
            ("v0.22.1", "tag"),
            ("9a53dce", "rev"),
            ("refs/pull/7/head", "rev"),
        ] {
            let source = format!("git:{revision}").parse::<Version>().unwrap().source();
            assert!(source.ends_with(&format!("{key} = \"{revision}\"")), "{source}");
        }
    }
}
