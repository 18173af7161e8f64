//! Rotary position embeddings.

mod gpu;
mod portable;

use crate::device::{F32_AND_HALF, GpuKernel, Implementation, Kernels, select};
use crate::graph;
use burn::tensor::Tensor;
use gpu::Turn;

const KERNELS: Kernels = Kernels { op: "rotary positions", cpu: &[], gpu: F32_AND_HALF };

/// Turns each head by its token's position, as Llama does. Element `i` of a head's first half and element `i` of its
/// second half are a pair, whose angle is `position · theta^(−i / half)`. Burn's `RotaryEncoding` pairs neighbours instead.
///
/// On a GPU it is one kernel in each pass, and saves nothing.
///
/// # Shapes
///
/// `[batch, tokens, heads × width]`; the output has the same.
///
/// ```
/// use burn::prelude::*;
///
/// let x = Tensor::<3>::from_floats([[[1.0, 0.0], [1.0, 0.0]]], &Device::flex());
/// let y = burn_lean::rotary(x, 1, 1e4).try_into_vec_as::<f32>().unwrap();
/// assert!((y[0] - 1.0).abs() < 1e-6 && (y[3] - 1f32.sin()).abs() < 1e-6);
/// ```
///
/// # Panics
///
/// Unless twice `heads` divides the last axis.
pub fn rotary(x: Tensor<3>, heads: usize, theta: f64) -> Tensor<3> {
    let [.., width] = x.dims();
    assert!(
        width > 0 && width.is_multiple_of(2 * heads),
        "twice {heads} heads must divide the width {width}"
    );
    let half = width / heads / 2;
    let decay = -theta.ln() / half as f64;
    if select(&KERNELS, &x) != Implementation::Gpu {
        return portable::rotary(x, half, decay);
    }
    let (x, source) = graph::split(x);
    let turn = move |x: Tensor<3>, direction| {
        Turn { half, decay: decay as f32, direction }.launch_one([x.into_dispatch()])
    };
    graph::attach(vec![source], Tensor::from_dispatch(turn(x, 1.0)), move |gradient| {
        vec![Some(turn(gradient, -1.0))]
    })
}
