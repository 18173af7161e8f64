//! Makes a scenario smaller for as long as a condition holds.
//!
//! Small passes propose edits, each trial keeps or drops one, and the passes repeat until none helps.

mod draft;
mod judge;
mod numbers;
mod passes;
mod search;

pub use draft::Draft;
pub use judge::Judge;
pub use passes::run;
pub use search::{Search, Stop, parsed};
