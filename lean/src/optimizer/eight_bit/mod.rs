//! Adam with one byte for each value of each moment.
//!
//! The state is one tensor of 32-bit words, which has the type `f32` so that it is saved and moved like any moment. Each block of
//! the weight has a word for its scale, and then two bytes for each value:
//!
//! - The root of the second moment, as a number of levels below the block's largest. The levels are a fixed grid of logarithms,
//!   so a change of the largest value rounds none of the others.
//! - The first moment over that root. This ratio is bounded, so it needs no scale. Its square root is stored, with its sign.
//!
//! Both are rounded at random. A step changes a moment by less than a level, and rounding to the nearest would never let it move.

mod cpu;
mod gpu;

use super::KERNELS;
use super::rules::{Adam, Factors, Formula, Step};
use crate::device::{CpuKernel, GpuKernel, Implementation, Needs, Output, Storage, select};
use crate::raw::{Raw, exactly, flat};
use burn::backend::TensorMetadata;
use burn::tensor::{DType, Tensor};

/// The values that share a scale, and the words that hold them and that scale.
const BLOCK: usize = 256;
const BLOCK_WORDS: usize = 1 + BLOCK / 2;
/// A block's roots can span 16 doublings. Smaller ones are rounded up, which only shortens their steps.
const LEVELS_PER_DOUBLING: f32 = 16.0;
const LOWEST_LEVEL: f32 = 255.0;
/// The least root, whose square is still a normal number.
const LEAST_ROOT: f32 = 1e-18;
const RATIO_LEVELS: f32 = 127.0;

/// The length of the state of a weight with so many values.
pub(super) fn words(values: usize) -> usize {
    values.div_ceil(2) + values.div_ceil(BLOCK)
}

/// Whether the device has a kernel for this weight. Elsewhere it gets Adam's usual moments.
pub(super) fn has_kernel(weight: &Tensor<1>) -> bool {
    !matches!(select(&KERNELS, weight), Implementation::Portable(_))
}

/// Takes the flat weight, its state and the flat gradient, and gives the first two. In the first step the state is not read.
#[derive(Clone, Copy, Debug)]
struct Update {
    factors: Factors,
    /// No ratio of the first moment to the root of the second is larger.
    most_ratio: f32,
    step: u32,
}

impl Update {
    fn needs(inputs: &[Raw]) -> Needs {
        let in_place = |at: usize| Output {
            overwrites: vec![at],
            dtype: Some(inputs[at].dtype()),
            ..Output::new(&inputs[at].shape(), Storage::RowMajor)
        };
        Needs { outputs: vec![in_place(0), in_place(1)], ..Default::default() }
    }
}

/// Gives the new weight and state.
pub(super) fn update(
    adam: Adam,
    step: Step,
    weight: Tensor<1>,
    state: Tensor<1>,
    gradient: Tensor<1>,
) -> [Tensor<1>; 2] {
    /// For betas with which the ratio has no bound.
    const LARGEST_RATIO: f64 = 32.0;
    let [first, second] = adam.betas;
    // By the Cauchy-Schwarz inequality.
    let bound = (1.0 - first) / ((1.0 - second) * (1.0 - first * first / second)).sqrt();
    let factors = adam.on_gpu(step, DType::F32).expect("Adam has its factors");
    let kernel =
        Update { factors, most_ratio: bound.min(LARGEST_RATIO) as f32, step: step.number as u32 };
    let implementation = select(&KERNELS, &weight);
    let inputs = [weight, state, flat(gradient)].map(Tensor::into_dispatch);
    let outputs = match implementation {
        Implementation::Gpu => GpuKernel::launch(kernel, inputs),
        _ => CpuKernel::launch(kernel, inputs),
    };
    exactly(outputs).map(Tensor::from_dispatch)
}
