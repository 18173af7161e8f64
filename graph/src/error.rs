//! What can be wrong with a scenario file's net.

use burn_repro_model::MAX_ELEMENTS;

pub const MAX_RANK: usize = 6;

/// A shape as messages write it.
pub fn show(shape: &[impl std::fmt::Display]) -> String {
    format!("[{}]", Vec::from_iter(shape.iter().map(ToString::to_string)).join(","))
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.to_string().trim_end())]
    Syntax(Box<toml::de::Error>),
    /// A key's value or an op's inputs break a rule, which the message states.
    #[error("{0}")]
    Invalid(String),
    /// The value of `key` is none of its choices, which the message lists.
    #[error("{message}")]
    UnknownChoice { key: &'static str, message: String },
    #[error("{subject} {} {fault}", show(sizes))]
    Shape { subject: &'static str, sizes: Vec<i128>, fault: ShapeFault },
    #[error("line {line}: {cause}")]
    AtLine { line: usize, cause: Box<Error> },
    #[error("{place}: {cause}")]
    InLayer { place: Place, cause: Box<Error> },
    #[error("{cause}; in the block that line {line} uses")]
    InBlock { line: usize, cause: Box<Error> },
    #[error("in [data], `{name}`: {cause}")]
    InData { name: String, cause: Box<Error> },
}

#[derive(Debug, thiserror::Error)]
pub enum ShapeFault {
    #[error("must have 1 to {MAX_RANK} axes")]
    Rank,
    #[error("has an axis with nothing on it")]
    EmptyAxis,
    #[error("has more than {MAX_ELEMENTS} elements")]
    TooLarge,
}

/// Where a layer stands in the file.
#[derive(Clone, Debug, thiserror::Error)]
#[error("line {line}: layer {number} ({op})")]
pub struct Place {
    pub line: usize,
    pub number: usize,
    pub op: String,
}

impl Error {
    /// The mistake itself, for a caller whose text is not a file that the user has seen.
    pub fn without_place(self) -> Self {
        match self {
            Self::AtLine { cause, .. }
            | Self::InLayer { cause, .. }
            | Self::InBlock { cause, .. } => cause.without_place(),
            other => other,
        }
    }
}

impl From<String> for Error {
    fn from(message: String) -> Self {
        Self::Invalid(message)
    }
}

impl From<&str> for Error {
    fn from(message: &str) -> Self {
        Self::Invalid(message.to_owned())
    }
}

impl From<toml::de::Error> for Error {
    fn from(error: toml::de::Error) -> Self {
        Self::Syntax(Box::new(error))
    }
}
