//! Average pools and resizing as one CPU kernel, in the order that the input is stored in.
//! For burn-repro's own walk, and not part of the stable interface.

mod cpu;
mod table;

pub use table::Map;

use crate::cpu::halves::{self, Planes, assembled, wide_part};
use crate::device::{self, Storage};
use crate::graph;
use crate::shape::{three, volume};
use burn::tensor::Tensor;
use cpu::Pass;

/// Maps each spatial axis of `x`, to give the shape `output`. `Err` gives back what the CPU kernels
/// do not take, and a tensor that is small beside the tables or the `f32` planes that it would need.
#[expect(clippy::result_large_err, reason = "both are a tensor")]
pub fn resample(x: Tensor<1>, maps: &[Map], output: &[usize]) -> Result<Tensor<1>, Tensor<1>> {
    let input = x.shape().to_vec();
    assert!(input[..2] == output[..2] && [input.len(), output.len()] == [maps.len() + 2; 2]);
    let pass =
        Pass { maps: three(maps, Map::Nearest), input: volume(&input), output: volume(output) };
    if input == output && maps.iter().all(|map| map.keeps_its_size_as_is()) && device::takes(&x) {
        return Ok(x);
    }
    if !device::takes(&x) || !pass.pays(x.dtype()) {
        return Err(x);
    }
    let (x, source) = graph::split(x);
    Ok(graph::attach(vec![source], run(pass, x, output, false), move |gradient| {
        vec![Some(run(pass, gradient, &input, true).into_dispatch())]
    }))
}

/// Gives a tensor of the sizes `dims`.
fn run(pass: Pass, x: Tensor<1>, dims: &[usize], is_backward: bool) -> Tensor<1> {
    if !halves::takes(&x) {
        return pass.run(x, dims, is_backward);
    }
    let given = x.shape();
    let planes = Planes::new(&given, dims, pass.scratch(is_backward) / size_of::<f32>());
    let parts = device::rounds(&x.device(), planes.of([&given, dims]));
    let results = parts.map(|[own, of_result]| {
        let (mut pass, dims) = (pass, Vec::from_iter(of_result.iter().map(ExactSizeIterator::len)));
        pass.input[..2].copy_from_slice(&dims[..2]);
        pass.output[..2].copy_from_slice(&dims[..2]);
        (of_result, pass.run(wide_part(&x, &own, Storage::AsFirst), &dims, is_backward))
    });
    let y = assembled(&x, (dims, Storage::AsFirst), results);
    device::release(x.into_dispatch());
    y
}
