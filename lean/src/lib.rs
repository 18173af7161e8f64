//! Memory-saving, fast training ops with exact gradients for any Burn model.
//!
//! They take Burn's own modules and tensors, so a model keeps its definition and its weights.
//!
//! | the memory goes to | use |
//! | --- | --- |
//! | activations of a deep net | [`checkpoint`], [`Fused`] |
//! | activations of a net that sees a huge batch | [`chunked`] |
//! | a convolution's scratch | [`Conv`] |
//! | gradients and the optimizer's temporaries | [`backward`], [`Optimizer`] |
//!
//! Everything runs on every backend; enable this crate's `cuda` or `wgpu` feature with Burn's.
//! In `f32` on the CPU, tuned kernels take over. Their outputs have the usual shape but are stored
//! channels-last, which every Burn op accepts.
#![warn(missing_docs)]

mod checkpoint;
mod chunked;
mod conv;
mod cpu;
#[doc(hidden)]
#[allow(missing_docs, reason = "for the burn-repro binary, and not part of the stable interface")]
pub mod dry;
mod footprint;
mod fused;
mod gradients;
mod graph;
mod optimizer;
mod pool;
mod replay;
mod segment;

pub use checkpoint::checkpoint;
pub use chunked::chunked;
pub use conv::{Conv, ConvLayer, conv};
pub use footprint::Footprint;
pub use fused::Fused;
pub use gradients::{Gradients, backward};
pub use optimizer::Optimizer;
pub use pool::{avg_pool3d, global_avg_pool, max_pool3d};
pub use segment::{Error, Tensors};
