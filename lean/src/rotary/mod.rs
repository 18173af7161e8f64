//! Rotary position embeddings.

mod gpu;
mod portable;

use crate::device::{F32_AND_HALF, GpuKernel, Implementation, Kernels, select};
use crate::graph;
use burn::tensor::{DType, Tensor};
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
    turned(x, half, -theta.ln() / half as f64, None)
}

/// [`rotary`] where the angle of pair `i` is `position · rates[i]`, as in models that rescale their frequencies for a
/// long context. A head is twice as wide as `rates` is long.
///
/// ```
/// use burn::prelude::*;
///
/// let x = Tensor::<3>::ones([1, 5, 8], &Device::flex());
/// let y = burn_lean::rotary_with_rates(x.clone(), &[1.0, 0.01]);
/// assert!(y.all_close(burn_lean::rotary(x, 2, 1e4), None, Some(1e-5)));
/// ```
///
/// # Panics
///
/// Unless twice the number of rates divides the last axis.
pub fn rotary_with_rates(x: Tensor<3>, rates: &[f64]) -> Tensor<3> {
    let [.., width] = x.dims();
    assert!(
        width > 0 && width.is_multiple_of(2 * rates.len()),
        "twice {} rates must divide the width {width}",
        rates.len()
    );
    let table =
        Tensor::from_data(rates, (&x.device().inner(), DType::from(portable::exact(x.dtype()))));
    turned(x, rates.len(), 0.0, Some(table))
}

/// Without `rates`, that of pair `i` is `exp(i · decay)`.
fn turned(x: Tensor<3>, half: usize, decay: f64, rates: Option<Tensor<1>>) -> Tensor<3> {
    if select(&KERNELS, &x) != Implementation::Gpu {
        return portable::rotary(x, half, decay, rates);
    }
    let (x, source) = graph::split(x);
    let turn = move |x: Tensor<3>, direction| {
        let inputs =
            [x.into_dispatch()].into_iter().chain(rates.clone().map(Tensor::into_dispatch));
        Turn { half, decay: decay as f32, direction }.launch_one(inputs)
    };
    graph::attach(vec![source], Tensor::from_dispatch(turn(x, 1.0)), move |gradient| {
        vec![Some(turn(gradient, -1.0))]
    })
}
