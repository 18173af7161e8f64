//! Derives a file's columns from the fields of its row, so that the two cannot disagree.

use serde::{Serialize, de::DeserializeOwned};

/// How the cells of a column are read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// Text, without the spaces around it.
    Text,
    /// Text, exactly as it was typed.
    FreeText,
    /// The identifier of a run.
    Id,
    /// One of a fixed set of words, in any case.
    Word,
    WholeNumber,
    /// The version of the format, which may not be newer than this number.
    Schema(u32),
    Decimal,
    /// A decimal that is finite and not negative.
    Duration,
}

/// A type that a row's field may have.
pub(crate) trait Cell {
    const KIND: Kind;
}

impl Cell for String {
    const KIND: Kind = Kind::Text;
}

impl Cell for u32 {
    const KIND: Kind = Kind::WholeNumber;
}

impl Cell for u64 {
    const KIND: Kind = Kind::WholeNumber;
}

impl Cell for f64 {
    const KIND: Kind = Kind::Decimal;
}

impl<T: Cell> Cell for Option<T> {
    const KIND: Kind = T::KIND;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Column {
    pub name: &'static str,
    pub kind: Kind,
    /// The first schema that has it.
    pub since: u32,
    /// Whether a row means nothing without it.
    pub is_required: bool,
}

impl Column {
    pub const fn new<T: Cell>(name: &'static str) -> Self {
        Self { name, kind: T::KIND, since: 1, is_required: false }
    }

    pub const fn since(self, schema: u32) -> Self {
        Self { since: schema, ..self }
    }

    pub const fn required(self) -> Self {
        Self { is_required: true, ..self }
    }

    /// For a column that is read more narrowly than its type says.
    pub const fn read_as(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }
}

/// The row of one of the files.
pub(crate) trait Row: Serialize + DeserializeOwned {
    const FILE: &str;
    const COLUMNS: &[Column];

    /// The file's columns in each schema, today's first.
    fn headers() -> Vec<Vec<Column>> {
        let latest = Self::COLUMNS.iter().map(|column| column.since).max().unwrap_or(1);
        let header = |schema| {
            Self::COLUMNS.iter().filter(|column| column.since <= schema).copied().collect()
        };
        (1..=latest).rev().map(header).collect()
    }
}

/// Declares a row's struct and its columns. After `=>`, a field may call methods of [`Column`].
macro_rules! row {
    (
        $(#[$about:meta])*
        $name:ident in $file:literal {
            $($(#[$about_field:meta])* $field:ident: $type:ty $(=> $($method:ident($($argument:expr)?)).+)?,)*
        }
    ) => {
        $(#[$about])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$about_field])* pub $field: $type,)*
        }

        impl $crate::columns::Row for $name {
            const FILE: &str = $file;
            const COLUMNS: &[$crate::columns::Column] = &[
                $($crate::columns::Column::new::<$type>(stringify!($field))$($(.$method($($argument)?))+)?,)*
            ];
        }
    };
}
pub(crate) use row;
