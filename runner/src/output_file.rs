//! Writes the file that a flag names, and never over a file of the user's.

use anyhow::{Error, Result, anyhow};
use burn_repro_results::atomic_file;
use std::io::Read;
use std::path::Path;

/// A file that a flag names, and that a later call with the same flag may overwrite.
pub struct Rewritable<'a> {
    path: &'a Path,
    flag: &'static str,
}

impl<'a> Rewritable<'a> {
    /// Finds out beforehand whether it can be written. An existing file must start with `opening`,
    /// as the flag's own files do.
    pub fn check(path: &'a Path, flag: &'static str, opening: &str) -> Result<Self> {
        let file = Self { path, flag };
        let has_extension =
            |kind: &str| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(kind));
        if has_extension("csv") || has_extension("toml") {
            return Err(file.refusal("it could overwrite results or a scenario; name another file"));
        }
        let mut start = Vec::new();
        let read = match std::fs::metadata(path) {
            Ok(found) if !found.is_file() && !found.is_dir() => Ok(()),
            Ok(_) => std::fs::File::open(path)
                .and_then(|found| found.take(opening.len() as u64).read_to_end(&mut start))
                .map(drop),
            Err(_) => atomic_file::check_creatable(path),
        };
        read.map_err(|error| file.refusal(error))?;
        match start.is_empty() || start == opening.as_bytes() {
            true => Ok(file),
            false => Err(file.refusal(
                "it exists, and this flag did not write it; remove it or name another file",
            )),
        }
    }

    pub fn write(&self, text: &str) -> Result<()> {
        atomic_file::write(self.path, text).map_err(|error| self.refusal(error))
    }

    fn refusal(&self, cause: impl std::fmt::Display) -> Error {
        anyhow!("{} {}: {cause}", self.flag, self.path.display())
    }
}
