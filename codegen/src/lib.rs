//! Writes a net and its training loop as source: one description of the loop, and one printer for each language.
//!
//! Text from a user's file reaches the source only as identifiers made of its letters and digits.

mod constants;
mod modules;
pub mod python;
pub mod rust;
mod template;
mod training;

/// The variable for one of a graph's inputs.
fn input_name(input: usize) -> String {
    if input == 0 { "input".to_owned() } else { format!("data{input}") }
}
