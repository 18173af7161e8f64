//! Writes a net as a person would: a module for each block, loops for repeats, and the file's names.
//!
//! Text from a user's file reaches the source only as identifiers made of its letters and digits.

mod body;
mod language;
mod modules;
mod names;
mod numbers;
mod python;
mod rust;
mod steps;

pub use modules::Written;
pub use numbers::name_sizes;
pub use python::python_modules;
pub use rust::rust_modules;
