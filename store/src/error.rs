//! Why results could not be read or written.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Why results could not be read or written. The message names the file, the row and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct ResultsError {
    path: PathBuf,
    cause: Arc<Cause>,
}

impl ResultsError {
    pub(crate) fn new(path: &Path, cause: impl Into<Cause>) -> Self {
        Self { path: path.to_owned(), cause: Arc::new(cause.into()) }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Csv(#[from] csv::Error),
    #[error("cannot create the folder: {0}")]
    NoFolder(io::Error),
    #[error("cannot write: {0}")]
    NotWritable(io::Error),
    #[error(transparent)]
    NewerSchema(#[from] NewerSchema),
    #[error(
        "its columns are not this tool's (column {number} is `{found}`, expected `{expected}`); \
         it was left untouched, so choose another results folder"
    )]
    ForeignColumns { number: usize, found: String, expected: &'static str },
    #[error("no header with `{key}`; is this a {file} file?")]
    NoHeader { key: &'static str, file: &'static str },
    #[error("no column `{column}`; is this a {file} file?")]
    MissingColumn { column: &'static str, file: &'static str },
    #[error("the column `{0}` comes twice")]
    RepeatedColumn(&'static str),
    #[error("row {row} has {found} cells, the header {expected}")]
    CellCount { row: usize, found: usize, expected: usize },
    #[error("row {row}, {column}: `{cell}` {fault}")]
    Cell { row: usize, column: &'static str, cell: String, fault: CellFault },
    #[error("row {row}: {fault}")]
    Row { row: usize, fault: csv::DeserializeErrorKind },
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("schema {found} is newer than this version knows ({known}); upgrade to use the file")]
pub(crate) struct NewerSchema {
    pub found: u64,
    pub known: u32,
}

impl NewerSchema {
    pub fn check(found: u64, known: u32) -> Result<(), Self> {
        if found > known.into() { Err(Self { found, known }) } else { Ok(()) }
    }
}

/// What is wrong with one cell. Each message follows the cell's text.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum CellFault {
    #[error("is empty")]
    Empty,
    #[error("is not a whole number")]
    NotWhole,
    #[error("is not a number")]
    NotANumber,
    #[error("is not a duration")]
    NotADuration,
    #[error(
        "was rounded by a spreadsheet; use the original file, or format the column as a number and save it again"
    )]
    Rounded,
    #[error(
        "may have decimals or a thousands separator; write decimals with `{mark}`, as the other rows do, and no separator"
    )]
    Ambiguous { mark: char },
    #[error(transparent)]
    NewerSchema(#[from] NewerSchema),
}
