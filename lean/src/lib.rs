//! Memory-saving, fast training ops with exact gradients for any Burn model.
//!
//! They take Burn's own modules and tensors, so a model keeps its definition and its weights.
//!
//! | the memory goes to | use |
//! | --- | --- |
//! | Burn's transformer, attention and recurrent modules | [`Lean`] |
//! | activations of a deep net | [`checkpoint`], [`Fused`], [`Norm`], [`Activation`], [`dropout()`] |
//! | the scores of attention | [`Attention`] |
//! | the logits over a large vocabulary | [`CrossEntropy::forward_with_head`] |
//! | the dense matrices of LoRA and QLoRA | [`linear()`], [`embedding()`] |
//! | activations of a net that sees a huge batch | [`chunked`] |
//! | the feed-forward blocks of a long sequence | [`chunked_tokens`] |
//! | a convolution's workspace | [`Conv`] |
//! | gradients and the optimizer's temporaries | [`backward`], [`Optimizer`], [`embedding()`] |
//! | half-empty pages on a CUDA card | [`allocator`] |
//!
//! Everything runs on every backend; enable this crate's `cuda` or `wgpu` feature with Burn's.
//! Each op runs a CPU kernel, a GPU kernel, or else a portable form made of Burn's own ops, and logs
//! the reason for that fallback at the `debug` level. The CPU kernels for images return the usual shape
//! but store it channels-last, which every Burn op accepts.
#![warn(missing_docs)]
// Without a GPU backend, nothing reads the settings of the GPU kernels. The build with one finds dead code.
#![cfg_attr(not(feature = "cubecl"), allow(dead_code))]
#![cfg_attr(
    feature = "cubecl",
    expect(clippy::len_zero, reason = "in a kernel, a `Sequence` has no `is_empty`")
)]

mod activation;
pub mod allocator;
mod attention;
#[doc(hidden)]
pub mod branches;
mod conv;
mod cpu;
mod cross_entropy;
mod deferral;
mod device;
mod dropout;
mod embedding;
mod footprint;
mod formula;
mod fused;
mod graph;
pub mod layout;
mod linear;
mod modules;
mod norm;
mod optimizer;
mod pointwise;
mod pool;
mod raw;
mod recompute;
mod recurrent;
#[doc(hidden)]
pub mod resample;
mod rotary;
mod row_major;
mod shape;
mod weight;

pub use activation::Activation;
pub use attention::{Attention, DropoutRate};
pub use conv::{Conv, ConvLayer, conv};
/// For burn-repro's rows, and not part of the stable interface.
#[doc(hidden)]
pub use cpu::vector::instruction_set;
pub use cross_entropy::{CrossEntropy, cross_entropy};
/// For burn-repro's rows and `--memory-limit`, and not part of the stable interface.
#[doc(hidden)]
pub use device::{gpu_fallbacks, gpu_workspace, has_gpu_kernels, imitate_buffer_limit};
pub use dropout::dropout;
pub use embedding::embedding;
pub use footprint::Footprint;
pub use fused::Fused;
pub use linear::{Projection, linear};
pub use modules::{Lean, Masks};
pub use norm::Norm;
pub use optimizer::{Gradients, InPlace, Optimizer, backward};
pub use pointwise::{binary_cross_entropy, mean, mse};
pub use pool::{avg_pool3d, global_avg_pool, max_pool3d};
/// For burn-repro's own models, whose random ops are known, and not part of the stable interface.
#[doc(hidden)]
pub use recompute::Recompute;
pub use recompute::{Error, Tensors, checkpoint, chunked, chunked_tokens};
pub use rotary::{rotary, rotary_with_rates};
