//! Writes a command's files whole or not at all, and never over a file of the user's.

use crate::Fallible;
use std::io::{self, Read, Write};
use std::path::Path;
use tempfile::NamedTempFile;

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The text in a file beside `path`, which vanishes unless it is persisted. So a full disk or an
/// interruption leaves nothing behind.
pub fn draft(path: &Path, text: &str) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let mut file = builder.tempfile_in(folder_of(path))?;
    file.write_all(text.as_bytes())?;
    Ok(file)
}

pub fn replace(path: &Path, text: &str) -> io::Result<()> {
    // A pipe or a terminal takes the text as it comes, and a link stays a link.
    match std::fs::metadata(path) {
        Ok(found) if !found.is_file() => std::fs::write(path, text),
        Ok(_) => persist(&std::fs::canonicalize(path)?, text),
        Err(_) => persist(path, text),
    }
}

fn persist(path: &Path, text: &str) -> io::Result<()> {
    draft(path, text)?.persist(path).map(drop).map_err(io::Error::from)
}

/// A file that a flag names, and that a later call with the same flag may overwrite.
pub struct Rewritable<'a> {
    path: &'a Path,
    flag: &'static str,
}

impl<'a> Rewritable<'a> {
    /// Finds out beforehand whether it can be written. An existing file must start with `opening`,
    /// as the flag's own files do.
    pub fn check(path: &'a Path, flag: &'static str, opening: &str) -> Fallible<Self> {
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
            Err(_) => draft(path, "").map(drop),
        };
        read.map_err(|error| file.refusal(error))?;
        match start.is_empty() || start == opening.as_bytes() {
            true => Ok(file),
            false => Err(file.refusal(
                "it exists, and this flag did not write it; remove it or name another file",
            )),
        }
    }

    pub fn write(&self, text: &str) -> Fallible<()> {
        replace(self.path, text).map_err(|error| self.refusal(error))
    }

    fn refusal(&self, cause: impl std::fmt::Display) -> String {
        format!("{} {}: {cause}", self.flag, self.path.display())
    }
}
