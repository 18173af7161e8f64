//! A first line by which a command knows a file for its own and unedited, and so may overwrite it.

use anyhow::{Error, Result, anyhow};
use burn_repro_results::atomic_file;
use std::path::Path;

/// What was done to the file: `Imported`, `Exported` or `Shrunk`.
#[derive(Clone, Copy)]
pub struct Stamp(pub &'static str);

pub fn refusal(path: &Path, cause: impl std::fmt::Display) -> Error {
    anyhow!("--output {}: {cause}", path.display())
}

impl Stamp {
    /// `beside` is the text of further files that the line vouches for.
    pub fn on(self, body: &str, beside: &str) -> String {
        let sum = crc32fast::hash([body, beside].concat().as_bytes());
        format!(
            "# {} by burn-repro, which overwrites it only while it is unedited: {sum:08x}\n{body}",
            self.0
        )
    }

    pub fn is_on(self, text: &str, beside: &str) -> bool {
        text.split_once('\n').is_some_and(|(_, body)| text == self.on(body, beside))
    }

    /// Finds out beforehand whether the file may and can be written.
    pub fn check_output(self, path: &Path) -> Result<()> {
        match std::fs::metadata(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                atomic_file::check_creatable(path).map_err(|error| refusal(path, error))
            }
            Err(error) => Err(refusal(path, error)),
            Ok(found) if found.is_file() && found.len() == 0 => Ok(()),
            Ok(found)
                if found.is_file()
                    && std::fs::read_to_string(path).is_ok_and(|text| self.is_on(&text, "")) =>
            {
                Ok(())
            }
            Ok(_) => Err(refusal(
                path,
                "it exists, and is not an unedited file of this command's; remove it or name another",
            )),
        }
    }

    /// All at once, so that an interruption leaves the earlier text.
    pub fn write(self, path: &Path, body: &str) -> Result<()> {
        atomic_file::write(path, self.on(body, "")).map_err(|error| refusal(path, error))
    }
}
