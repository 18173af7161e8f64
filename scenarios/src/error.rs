//! What can be wrong with a scenario, or with the flags that set its keys.

use burn_repro_model::{MAX_ELEMENTS, text};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}, or the path of a TOML file", text::unknown("scenario", name, choices))]
    UnknownScenario { name: String, choices: Vec<&'static str> },
    #[error("{}", text::unknown(what, name, choices))]
    Unknown { what: &'static str, name: String, choices: Vec<String> },
    #[error(transparent)]
    Unreadable(#[from] std::io::Error),
    #[error("a scenario file may be at most {}", text::bytes(*.0))]
    FileTooLarge(u64),
    #[error(transparent)]
    Net(#[from] burn_repro_graph::Error),
    #[error("in [sizes], the name `{0}` may hold only letters, digits and `_`")]
    SizeName(String),
    #[error("`{0}` is not KEY=VALUE")]
    NotAnAssignment(String),
    #[error("`{0}` must be a number, or the name of a key that is one")]
    NotANumber(String),
    #[error("{key}={text} is not a whole number, such as {key}=8")]
    NotWhole { key: String, text: String },
    #[error("{key}={text} is too small; the least is {key}=1")]
    TooSmall { key: String, text: String },
    #[error("{key}={text} is too large; the most is {key}={MAX_ELEMENTS}")]
    TooLarge { key: String, text: String },
    #[error("{0} is a model crate, which has no `{1}` to set")]
    NoOption(String, String),
    /// The model's own reason for refusing its sizes.
    #[error("{0}")]
    Refused(String),
    /// `place` is a file or a table in one.
    #[error("{place}: {cause}")]
    In { place: String, cause: Box<Error> },
}

impl Error {
    pub(crate) fn unknown(what: &'static str, name: &str, choices: &[&str]) -> Self {
        Self::Unknown {
            what,
            name: name.to_owned(),
            choices: choices.iter().map(|choice| (*choice).to_owned()).collect(),
        }
    }

    pub(crate) fn within(self, place: &str) -> Self {
        Self::In { place: place.to_owned(), cause: Box::new(self) }
    }
}
