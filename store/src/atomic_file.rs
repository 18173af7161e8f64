//! Writes a file whole or not at all, so that a full disk or a kill never leaves half of one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// A file's new content, in a temporary file beside it that vanishes unless it is committed.
pub struct Draft {
    file: NamedTempFile,
    path: PathBuf,
}

impl Draft {
    /// An existing file keeps its permissions, and a link to it stays a link.
    pub fn new(path: &Path, content: impl AsRef<[u8]>) -> io::Result<Self> {
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let mut file = builder.tempfile_in(folder.unwrap_or(Path::new(".")))?;
        if let Some(existing) = fs::metadata(&path).ok().filter(fs::Metadata::is_file) {
            file.as_file().set_permissions(existing.permissions())?;
        }
        file.write_all(content.as_ref())?;
        Ok(Self { file, path })
    }

    /// For locking or syncing the file before anyone else can open it.
    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Puts the draft in the file's place. The result is open for writing, at its end.
    pub fn commit(self) -> io::Result<File> {
        Ok(self.file.persist(self.path)?)
    }

    /// Like [`Self::commit`], but it fails if the file exists.
    pub fn commit_new(self) -> io::Result<File> {
        Ok(self.file.persist_noclobber(self.path)?)
    }
}

/// Replaces or creates a file. A pipe or a terminal is simply written to.
pub fn write(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(existing) if !existing.is_file() => fs::write(path, content),
        _ => Draft::new(path, content)?.commit().map(drop),
    }
}

/// Finds out whether a file could be created at `path`, and leaves nothing behind.
pub fn check_creatable(path: &Path) -> io::Result<()> {
    Draft::new(path, "").map(drop)
}
