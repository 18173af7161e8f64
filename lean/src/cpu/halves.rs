//! Lets an `f32` kernel compute on a tensor in half precision, a part at a time.

use super::convert::Half;
use super::copy;
use super::flat::{Flat, nearest_storage};
use super::values::Room;
use super::vector::LANES;
use super::view::any_primitive;
use crate::device::{self, Access, Needs, Output, Storage};
use crate::graph;
use crate::raw::{Raw, any_rank, part};
use crate::shape::pieces;
use burn::tensor::{DType, Tensor};
use std::ops::Range;

/// Floats of a part that the last cache still holds, with its result.
const CACHED: usize = 1 << 19;

/// A box in a tensor.
pub(crate) type Ranges = Vec<Range<usize>>;

/// Whether it is in half precision, and the CPU kernels take it.
pub(crate) fn takes<const D: usize>(x: &Tensor<D>) -> bool {
    Half::of(x.dtype()).is_some() && device::takes(x)
}

fn everything(dims: &[usize]) -> Ranges {
    dims.iter().map(|len| 0..*len).collect()
}

fn settled(storage: Storage, first: &Raw) -> Storage {
    if storage == Storage::AsFirst { nearest_storage(first) } else { storage }
}

fn copied(x: Tensor<1>, ranges: &[Range<usize>], storage: Storage, dtype: DType) -> Tensor<1> {
    let dims = Vec::from_iter(ranges.iter().map(Range::len));
    let needs = || Output { dtype: Some(dtype), ..Output::new(&dims, storage) }.into();
    any_rank(device::launch_one([x.into_dispatch()], needs, |[x]| {
        let storage = settled(storage, &x);
        let mut room = Room::new(dims.iter().product(), dtype);
        let own = any_primitive(part(&x, ranges.iter().cloned()));
        copy::place(&own, room.slots(), (&dims, storage), &vec![0; dims.len()]);
        // SAFETY: the box is all of it.
        unsafe { room.into_raw(&dims, storage) }
    }))
}

fn converted(x: Tensor<1>, dtype: DType) -> Tensor<1> {
    let ranges = everything(&x.shape());
    match device::takes(&x) && device::is_tuned(&x.device(), dtype) {
        true => copied(x, &ranges, Storage::AsFirst, dtype),
        false => x.cast(dtype),
    }
}

/// `x.cast(dtype)`, which on the CPU has vector instructions both ways and keeps the order of storage.
pub(crate) fn cast<const D: usize>(x: Tensor<D>, dtype: DType) -> Tensor<D> {
    let own = x.dtype();
    if own == dtype {
        return x;
    }
    let (x, source) = graph::split(any_rank(x.into_dispatch()));
    let y = graph::attach(vec![source], converted(x, dtype), move |gradient| {
        vec![Some(converted(gradient, own).into_dispatch())]
    });
    Tensor::from_dispatch(y.into_dispatch())
}

pub(crate) fn widened<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    cast(x, DType::F32)
}

/// A box of `x` in `f32`.
pub(crate) fn wide_part<const D: usize>(
    x: &Tensor<D>,
    ranges: &[Range<usize>],
    storage: Storage,
) -> Tensor<D> {
    let x = any_rank(x.clone().into_dispatch());
    Tensor::from_dispatch(copied(x, ranges, storage, DType::F32).into_dispatch())
}

/// Writes `part` over a box of `whole`, which is in place unless something else holds that.
pub(crate) fn put<const D: usize>(
    whole: Tensor<D>,
    ranges: &[Range<usize>],
    part: Tensor<D>,
) -> Tensor<D> {
    let (dims, corner) = (whole.shape(), Vec::from_iter(ranges.iter().map(|range| range.start)));
    let needs = || Needs::rewriting(0, &dims, &[Access::Packed]);
    let inputs = [whole, part].map(Tensor::into_dispatch);
    Tensor::from_dispatch(device::launch_one(inputs, needs, |[whole, part]| {
        Flat::packed(whole).place(&any_primitive(part), &corner)
    }))
}

/// A tensor of these sizes and the type of `like`, from the `f32` results for boxes that cover it.
pub(crate) fn assembled<const D: usize>(
    like: &Tensor<D>,
    (dims, storage): (&[usize], Storage),
    mut parts: impl Iterator<Item = (Ranges, Tensor<D>)>,
) -> Tensor<D> {
    let (ranges, first) = parts.next().expect("there is a part");
    if ranges == everything(dims) {
        return cast(first, like.dtype());
    }
    let needs = || Output::new(dims, storage).into();
    let zeros = device::launch_one([like.clone().into_dispatch()], needs, |[own]| {
        // SAFETY: it began as zeros.
        unsafe {
            Room::zeroed(dims.iter().product(), like.dtype()).into_raw(dims, settled(storage, &own))
        }
    });
    let all = [(ranges, first)].into_iter().chain(parts);
    all.fold(Tensor::from_dispatch(zeros), |whole, (ranges, part)| put(whole, &ranges, part))
}

/// The most elements of so many that a part should have.
pub(crate) fn largest_part(len: usize) -> usize {
    (len / 8).max(1 << 15)
}

/// Parts of the input and the output of an op that treats each channel of each sample on its own.
#[derive(Clone, Copy)]
pub(crate) struct Planes {
    pub samples: usize,
    pub channels: usize,
}

impl Planes {
    /// `setup` is what the op spends on each part whatever its size, in floats.
    pub fn new(input: &[usize], output: &[usize], setup: usize) -> Self {
        let plane = |dims: &[usize]| dims[2..].iter().product::<usize>();
        let (plane, batch, channels) = (plane(input).max(plane(output)), input[0], input[1]);
        let most = largest_part(batch * channels * plane) / plane;
        let whole_samples = most.min(CACHED.max(16 * setup) / plane) / channels;
        // Some kernels give each thread a sample, and each lane a channel.
        let for_threads = rayon::current_num_threads().min(most / channels.min(LANES));
        let samples = whole_samples.max(for_threads).clamp(1, batch);
        let channels = match (most / samples).clamp(1, channels) {
            some if (LANES..channels).contains(&some) => some / LANES * LANES,
            few_or_all => few_or_all,
        };
        Self { samples, channels }
    }

    /// The boxes in both tensors.
    pub fn of(self, both: [&[usize]; 2]) -> impl Iterator<Item = [Ranges; 2]> {
        pieces(both[0][0], self.samples).flat_map(move |samples| {
            pieces(both[0][1], self.channels).map(move |channels| {
                both.map(|dims| {
                    [vec![samples.clone(), channels.clone()], everything(&dims[2..])].concat()
                })
            })
        })
    }
}
