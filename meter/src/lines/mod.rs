//! Which of the user's source lines allocated what is alive, from sampled backtraces.

pub(crate) mod sampler;
pub(crate) mod samples;
pub(crate) mod symbols;
