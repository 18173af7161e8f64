//! Average pools and resizing as one CPU kernel, in the order that the input is stored in.
//! For burn-repro's own walk, and not part of the stable interface.

mod cpu;
mod table;

pub use table::Map;

use crate::shape::{three, volume};
use crate::{device, graph};
use burn::tensor::Tensor;
use cpu::Pass;

/// Maps each spatial axis of `x`, to give the shape `output`. `Err` gives back what the CPU kernels
/// do not take, and a tensor that is small beside the tables that it would need.
#[expect(clippy::result_large_err, reason = "both are a tensor")]
pub fn resample(x: Tensor<1>, maps: &[Map], output: &[usize]) -> Result<Tensor<1>, Tensor<1>> {
    let input = x.shape().to_vec();
    assert!(input[..2] == output[..2] && [input.len(), output.len()] == [maps.len() + 2; 2]);
    let pass =
        Pass { maps: three(maps, Map::Nearest), input: volume(&input), output: volume(output) };
    if input == output && maps.iter().all(|map| map.keeps_its_size_as_is()) && device::takes(&x) {
        return Ok(x);
    }
    if !device::takes(&x) || !pass.pays() {
        return Err(x);
    }
    let (x, source) = graph::split(x);
    Ok(graph::attach(vec![source], pass.run(x, output, false), move |gradient| {
        vec![Some(pass.run(gradient, &input, true).into_dispatch())]
    }))
}
