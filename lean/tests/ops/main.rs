//! Every op against Burn's own. One program, so that a GPU build links and travels once.
//!
//! `BURN_TEST_BACKEND` (`flex`, `wgpu`, `cuda`) and `BURN_TEST_DTYPE` (`f32`, `f16`, `bf16`) choose
//! where they run. The default is f32 on flex, and on wgpu if it is built in.

mod adapters;
mod attention;
mod clipping;
mod common;
mod conv;
mod eight_bit;
mod fused;
#[cfg(feature = "cubecl")]
mod gpu;
mod half_precision;
mod layers;
mod layouts;
mod losses;
mod modules;
mod optimizer;
mod optimizer_sequences;
mod recompute;
mod refusals;
mod rms_norm;
