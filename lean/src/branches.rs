//! Where tensors part and meet. For burn-repro's own walk, and not part of the stable interface.

use crate::cpu::flat::{Flat, PIECE};
use crate::cpu::vector::vectorized;
use crate::device::{self, Access, Needs};
use crate::graph;
use crate::raw::{Flow, Raw, any_rank};
use burn::backend::{Dispatch, ops::FloatTensorOps};
use burn::tensor::{Slice, Tensor};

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
    let shape = any_rank(first.clone()).shape();
    let needs = || {
        let mut needs = Needs::rewriting(0, &shape, &[Access::Packed, Access::AsFirst]);
        needs.outputs[0].overwrites.push(1);
        needs
    };
    device::launch_one([first, second], needs, |[first, second]| {
        let first = Flat::packed(first);
        let second = first.alike(second);
        let (own, other) = if first.is_unique() { (first, second) } else { (second, first) };
        own.rewrite(PIECE, |start, sums| add(sums, &other.values()[start..]))
    })
}

/// Parts of these sizes along an axis. Their gradients are joined, where Burn pads each with zeros.
pub fn split(x: Tensor<1>, sizes: Vec<usize>, axis: usize) -> Vec<Tensor<1>> {
    let (x, source) = graph::split(x);
    let (shape, device, dtype, mut end) = (x.shape(), x.device(), x.dtype(), 0);
    let part = |size: &usize| {
        end += size;
        let mut slices = Vec::from_iter(shape.iter().map(|len| Slice::from(0..*len)));
        slices[axis] = (end - size..end).into();
        Dispatch::float_slice(x.clone().into_dispatch(), &slices)
    };
    let parts = sizes.iter().map(part).collect();
    let backward = move |flow: Flow| {
        let whole = flow.into_iter().zip(sizes).map(|(gradient, size)| {
            let mut dims = shape.clone();
            dims[axis] = size;
            gradient
                .unwrap_or_else(|| Dispatch::float_zeros(dims, device.as_dispatch(), dtype.into()))
        });
        vec![Some(Dispatch::float_cat(whole.collect(), axis))]
    };
    graph::attach_many(vec![source], parts, backward).into_iter().map(any_rank).collect()
}
