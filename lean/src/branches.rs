//! Where tensors part and meet. For burn-repro's own walk, and not part of the stable interface.

use crate::cpu::flat::{Flat, PIECE, nearest_storage, rewriting};
use crate::cpu::view::{any_primitive, in_rows};
use crate::cpu::{copy, halves, values::Room, vector::vectorized};
use crate::device::{self, Access, Output, Storage};
use crate::graph;
use crate::raw::{Flow, Raw, any_rank, part, reshaped};
use burn::backend::{Dispatch, TensorMetadata, ops::FloatTensorOps};
use burn::tensor::{DType, Tensor};
use std::ops::Range;

/// The same values twice. On the CPU their gradients are added in the order that they are stored in,
/// where Burn would go through channels-last ones by rows.
pub fn fork(x: Tensor<1>) -> [Tensor<1>; 2] {
    if !x.is_tracked() || !device::takes(&x) {
        return [x.clone(), x];
    }
    let (x, source) = graph::split(x);
    let backward = |flow: Flow| vec![flow.into_iter().flatten().reduce(sum)];
    let mut both = graph::attach_many(vec![source], vec![x.into_dispatch(); 2], backward);
    [(); 2].map(|()| any_rank(both.remove(0)))
}

/// Whether [`join`] has a kernel for it.
pub fn joins(x: &Tensor<1>) -> bool {
    device::takes(x)
}

/// The sum of two tensors of one shape, in the order that the first is stored in.
pub fn join(first: Tensor<1>, second: Tensor<1>) -> Tensor<1> {
    if !device::takes(&first) {
        return first + second;
    }
    let [(first, of_first), (second, of_second)] = [first, second].map(graph::split);
    let y = any_rank(sum(first.into_dispatch(), second.into_dispatch()));
    graph::attach(vec![of_first, of_second], y, |gradient| vec![Some(gradient.into_dispatch()); 2])
}

vectorized! {
    fn add<'a, S>(_simd, sums: &'a mut [f32], values: &'a [f32]) {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value;
        }
    }
}

fn sum(first: Raw, second: Raw) -> Raw {
    let (shape, dtype) = (first.shape(), first.dtype());
    let needs = || {
        let mut needs = rewriting(0, &shape, &[Access::Packed, Access::AsFirst], dtype);
        needs.outputs[0].overwrites.push(1);
        needs
    };
    device::launch_one([first, second], needs, |[first, second]| {
        let first = Flat::packed(first);
        let second = first.alike(second);
        let (own, other) = if first.is_unique() { (first, second) } else { (second, first) };
        own.rewrite(PIECE, |start, sums| other.read(start, sums.len(), |values| add(sums, values)))
    })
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

/// On the CPU it is stored as the first part is.
fn whole(parts: Vec<Raw>, axis: usize) -> Raw {
    if parts.len() == 1 || !parts.iter().all(|part| device::takes(&any_rank(part.clone()))) {
        return Dispatch::float_cat(parts, axis);
    }
    let mut dims = parts[0].shape();
    dims[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    let fits = |own: &[usize]| {
        own.len() == dims.len() && (0..own.len()).all(|at| at == axis || own[at] == dims[at])
    };
    assert!(parts.iter().all(|part| fits(&part.shape())), "the parts differ in another axis");
    assert!(parts.iter().all(|part| part.dtype() == parts[0].dtype()), "the parts differ in type");
    let kernel = |parts: Vec<Raw>| {
        let (storage, mut room) =
            (nearest_storage(&parts[0]), Room::new(dims.num_elements(), parts[0].dtype()));
        let mut corner = vec![0; dims.len()];
        for part in parts.into_iter().map(any_primitive) {
            copy::place(&part, room.slots(), (&dims, storage), &corner);
            corner[axis] += part.layout().shape()[axis];
        }
        // SAFETY: the parts cover it.
        vec![unsafe { room.into_raw(&dims, storage) }]
    };
    device::launch_many(parts, || Output::new(&dims, Storage::AsFirst).into(), kernel).remove(0)
}

/// Parts of these sizes along an axis. Their gradients are joined, where Burn pads each with zeros.
pub fn split(x: Tensor<1>, sizes: Vec<usize>, axis: usize) -> Vec<Tensor<1>> {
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

/// `Tensor::cat` with no copy but the result. `Err` gives back what the CPU kernels do not take.
pub fn concat(all: Vec<Tensor<1>>, axis: usize) -> Result<Tensor<1>, Vec<Tensor<1>>> {
    if !all.iter().all(device::takes) {
        return Err(all);
    }
    let sizes = Vec::from_iter(all.iter().map(|part| part.shape()[axis]));
    let (all, sources): (Vec<_>, Vec<_>) = all.into_iter().map(graph::split).unzip();
    let y = any_rank(whole(all.into_iter().map(Tensor::into_dispatch).collect(), axis));
    Ok(graph::attach(sources, y, move |gradient| {
        parts(gradient.into_dispatch(), &sizes, axis).into_iter().map(Some).collect()
    }))
}

/// Burn's `reshape`, with all threads at any copy that it needs.
pub fn reshape(x: Tensor<1>, dims: &[usize]) -> Tensor<1> {
    if x.shape()[..] == *dims || !device::takes(&x) {
        return reshaped(x.into_dispatch(), dims);
    }
    let (x, source) = graph::split(x);
    let own = x.shape();
    graph::attach(vec![source], reshaped(in_rows(x).into_dispatch(), dims), move |gradient| {
        vec![Some(reshaped::<1>(in_rows(gradient).into_dispatch(), &own).into_dispatch())]
    })
}

/// Burn's `cast`, which on the CPU keeps the order of storage.
pub fn cast(x: Tensor<1>, dtype: DType) -> Tensor<1> {
    if device::takes(&x) { halves::cast(x, dtype) } else { x.cast(dtype) }
}

/// A slice whose gradient keeps its order of storage. `Err` gives back what the CPU kernels do not take.
#[expect(clippy::result_large_err, reason = "both are a tensor")]
pub fn crop(x: Tensor<1>, ranges: &[Range<usize>]) -> Result<Tensor<1>, Tensor<1>> {
    if !device::takes(&x) {
        return Err(x);
    }
    let (x, source) = graph::split(x);
    let (dims, corner) = (x.shape(), Vec::from_iter(ranges.iter().map(|range| range.start)));
    let y = any_rank(part(&x.into_dispatch(), ranges.iter().cloned()));
    Ok(graph::attach(vec![source], y, move |gradient| {
        let needs = || Output::new(&dims, Storage::AsFirst).into();
        vec![Some(device::launch_one([gradient.into_dispatch()], needs, |[gradient]| {
            let storage = nearest_storage(&gradient);
            let mut all = Room::zeroed(dims.num_elements(), gradient.dtype());
            copy::place(&any_primitive(gradient), all.slots(), (&dims, storage), &corner);
            // SAFETY: it began as zeros.
            unsafe { all.into_raw(&dims, storage) }
        }))]
    }))
}
