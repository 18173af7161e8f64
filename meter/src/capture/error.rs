//! Why a model could not be captured.

use std::path::PathBuf;

/// Why [`capture`](crate::capture()) wrote no trace.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum CaptureError {
    /// The model reads a computed tensor, as `into_scalar` does. The text says where.
    #[error(
        "the model reads a tensor's values{0}. A capture computes nothing, so it cannot follow a path that depends on \
         them; leave the read out while capturing, or fix its result"
    )]
    ReadsValues(String),
    /// The closure panicked.
    #[error("the model panicked on the recording device{place}: {message}")]
    Panicked {
        /// The line of the program, where that is known.
        place: String,
        /// The panic's message.
        message: String,
    },
    /// The closure's sizes, model or loss cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// The file could not be written.
    #[error("cannot write {}: {cause}", path.display())]
    NotWritten {
        /// The trace's path.
        path: PathBuf,
        /// The system's error.
        cause: std::io::Error,
    },
}

/// It is the message, since that is what `unwrap` and a `main` that returns the error print.
impl std::fmt::Debug for CaptureError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
