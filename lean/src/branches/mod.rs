//! Ops at which tensors branch and merge. For burn-repro's scenario files, and not part of the stable interface.
//!
//! Their portable forms are single calls to Burn.

mod cpu;

use crate::cpu::{half, view::in_rows};
use crate::device::{CpuKernel, Implementation, Kernels, select};
use crate::graph;
use crate::raw::{DynTensor, Flow, Raw, any_rank, part, reshaped};
use burn::backend::{Dispatch, TensorMetadata, ops::FloatTensorOps};
use burn::tensor::{DType, Tensor};
use std::ops::Range;

/// The same values twice. On the CPU their gradients are added in the order that they are stored in,
/// where Burn would go through channels-last ones by rows.
pub fn fork(x: DynTensor) -> [DynTensor; 2] {
    if !x.is_tracked() || !has_cpu_kernel(&x) {
        return [x.clone(), x];
    }
    let (x, source) = graph::split(x);
    let backward = |flow: Flow| vec![flow.into_iter().flatten().reduce(sum)];
    let mut both = graph::attach_many(vec![source], vec![x.into_dispatch(); 2], backward);
    [(); 2].map(|()| any_rank(both.remove(0)))
}

/// The same values. In the backward pass, `see` is shown their gradient.
pub fn watch(x: DynTensor, see: impl FnOnce(DynTensor) + Send + 'static) -> DynTensor {
    let (x, source) = graph::split(x);
    graph::attach(vec![source], x, |gradient| {
        see(gradient.clone());
        vec![Some(gradient.into_dispatch())]
    })
}

/// Whether the ops of this module run their CPU kernels on this tensor.
pub fn has_cpu_kernel(x: &DynTensor) -> bool {
    select(&Kernels::cpu_only("adding, splitting or joining tensors"), x) == Implementation::Cpu
}

/// The sum of two tensors of one shape, in the order that the first is stored in.
pub fn join(first: DynTensor, second: DynTensor) -> DynTensor {
    if !has_cpu_kernel(&first) {
        return first + second;
    }
    let [(first, of_first), (second, of_second)] = [first, second].map(graph::split);
    let y = any_rank(sum(first.into_dispatch(), second.into_dispatch()));
    graph::attach(vec![of_first, of_second], y, |gradient| vec![Some(gradient.into_dispatch()); 2])
}

fn sum(first: Raw, second: Raw) -> Raw {
    cpu::Add.launch_one([first, second])
}

fn parts(x: Raw, sizes: &[usize], axis: usize) -> Vec<Raw> {
    let (shape, mut end) = (x.shape(), 0);
    let next = |size: &usize| {
        end += size;
        let range = |at: usize| if at == axis { end - size..end } else { 0..shape[at] };
        part(&x, (0..shape.len()).map(range))
    };
    sizes.iter().map(next).collect()
}

/// Concatenates the parts.
pub(crate) fn whole(parts: Vec<Raw>, axis: usize) -> Raw {
    if parts.len() == 1 || !parts.iter().all(|part| has_cpu_kernel(&any_rank(part.clone()))) {
        return Dispatch::float_cat(parts, axis);
    }
    cpu::Concat { axis }.launch_one(parts)
}

/// Parts of these sizes along an axis. Their gradients are joined, where Burn pads each with zeros.
pub fn split(x: DynTensor, sizes: Vec<usize>, axis: usize) -> Vec<DynTensor> {
    let (x, source) = graph::split(x);
    let (shape, device, dtype) = (x.shape(), x.device(), x.dtype());
    let parts = parts(x.into_dispatch(), &sizes, axis);
    let backward = move |flow: Flow| {
        let all = flow.into_iter().zip(sizes).map(|(gradient, size)| {
            let mut dims = shape.clone();
            dims[axis] = size;
            gradient
                .unwrap_or_else(|| Dispatch::float_zeros(dims, device.as_dispatch(), dtype.into()))
        });
        vec![Some(whole(all.collect(), axis))]
    };
    graph::attach_many(vec![source], parts, backward).into_iter().map(any_rank).collect()
}

/// `Tensor::cat` with no copy but the result. `Err` returns the input where there is no CPU kernel for it.
pub fn concat(all: Vec<DynTensor>, axis: usize) -> Result<DynTensor, Vec<DynTensor>> {
    if !all.iter().all(has_cpu_kernel) {
        return Err(all);
    }
    let sizes = Vec::from_iter(all.iter().map(|part| part.shape()[axis]));
    let (all, sources): (Vec<_>, Vec<_>) = all.into_iter().map(graph::split).unzip();
    let y = any_rank(whole(all.into_iter().map(Tensor::into_dispatch).collect(), axis));
    Ok(graph::attach(sources, y, move |gradient| {
        parts(gradient.into_dispatch(), &sizes, axis).into_iter().map(Some).collect()
    }))
}

/// Burn's `reshape`, which uses all threads if it has to copy.
pub fn reshape(x: DynTensor, dims: &[usize]) -> DynTensor {
    if x.shape()[..] == *dims || !has_cpu_kernel(&x) {
        return reshaped(x.into_dispatch(), dims);
    }
    let (x, source) = graph::split(x);
    let own = x.shape();
    graph::attach(vec![source], reshaped(in_rows(x).into_dispatch(), dims), move |gradient| {
        vec![Some(reshaped::<1>(in_rows(gradient).into_dispatch(), &own).into_dispatch())]
    })
}

/// Burn's `cast`, which on the CPU keeps the order of storage.
pub fn cast(x: DynTensor, dtype: DType) -> DynTensor {
    if has_cpu_kernel(&x) { half::cast(x, dtype) } else { x.cast(dtype) }
}

/// A slice whose gradient keeps its order of storage. `Err` returns the input where there is no CPU kernel for it.
#[expect(clippy::result_large_err, reason = "both are a tensor")]
pub fn crop(x: DynTensor, ranges: &[Range<usize>]) -> Result<DynTensor, DynTensor> {
    if !has_cpu_kernel(&x) {
        return Err(x);
    }
    let (x, source) = graph::split(x);
    let (dims, corner) = (x.shape(), Vec::from_iter(ranges.iter().map(|range| range.start)));
    let y = any_rank(part(&x.into_dispatch(), ranges.iter().cloned()));
    Ok(graph::attach(vec![source], y, move |gradient| {
        vec![Some(cpu::Pad { dims: dims.to_vec(), corner }.launch_one([gradient.into_dispatch()]))]
    }))
}
