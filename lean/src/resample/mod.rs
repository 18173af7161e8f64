//! Average pools and resizing as one CPU kernel, in the order that the input is stored in, and linear resizing that trains on a GPU.
//! For burn-repro's scenario files, which fall back to Burn's own op. It is not part of the stable interface.

mod cpu;
mod portable;
mod table;

pub use table::Map;

use crate::cpu::half::{self, Planes, assembled, wide_part};
use crate::device::{self, Call, Implementation, Kernels, Storage, select};
use crate::graph;
use crate::raw::DynTensor;
use crate::shape::{three, volume};
use cpu::Resampling;

const KERNELS: Kernels = Kernels::cpu_only("an average pool or a resize");

/// Maps each spatial axis of `x`, to give the shape `output`. `Err` returns the input where Burn's own op is to run:
/// there is no kernel for it, or it is small beside the workspace that the kernel would need.
#[expect(clippy::result_large_err, reason = "both are a tensor")]
pub fn resample(x: DynTensor, maps: &[Map], output: &[usize]) -> Result<DynTensor, DynTensor> {
    let input = x.shape().to_vec();
    assert!(input[..2] == output[..2] && [input.len(), output.len()] == [maps.len() + 2; 2]);
    let is_linear = maps.iter().all(|map| matches!(map, Map::Linear { .. }));
    if is_linear && x.is_tracked() && device::has_gpu_kernels(&x.device()) {
        return Ok(portable::interpolate(x, maps, output));
    }
    let pass = Resampling {
        maps: three(maps, Map::Nearest),
        input: volume(&input),
        output: volume(output),
    };
    let is_identity = input == output && maps.iter().all(|map| map.keeps_its_size_as_is());
    let is_too_small = !is_identity && !input.contains(&0) && !pass.pays(x.dtype());
    let call = Call::from(&x).unless(is_too_small, "a tensor that is small beside its workspace");
    if select(&KERNELS, call) != Implementation::Cpu {
        return Err(x);
    }
    if is_identity {
        return Ok(x);
    }
    let (x, source) = graph::split(x);
    Ok(graph::attach(vec![source], run(pass, x, output, false), move |gradient| {
        vec![Some(run(pass, gradient, &input, true).into_dispatch())]
    }))
}

/// Gives a tensor of the sizes `dims`.
fn run(pass: Resampling, x: DynTensor, dims: &[usize], is_backward: bool) -> DynTensor {
    if !half::is_on_cpu(&x) {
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
