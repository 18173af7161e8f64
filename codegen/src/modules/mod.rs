//! Lays a net out as a person would: a module for each block, loops for repeats, and the file's names.

mod body;
mod finder;
mod language;
mod names;
mod numbers;
mod open_sizes;
mod steps;

pub use finder::{Layout, find};
pub use language::{
    Body, Field, Language, Line, Member, Module, NodeSource, Recomputed, Repeat, Takes,
};
