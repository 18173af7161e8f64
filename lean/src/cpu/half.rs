//! Lets an `f32` kernel compute on a tensor in half precision, a part at a time.

use super::convert::Half;
use super::copy;
use super::flat::{Flat, nearest_storage};
use super::values::UninitOutput;
use super::vector::LANES;
use super::view::any_primitive;
use crate::device::{
    Access, Call, CpuKernel, F32_AND_HALF, Implementation, Kernels, Needs, Output, Storage, select,
};
use crate::graph;
use crate::raw::{DynTensor, Raw, any_rank, exactly, part};
use crate::shape::pieces;
use burn::backend::TensorMetadata;
use burn::tensor::{DType, Tensor};
use std::ops::Range;

/// Floats of a part that the last cache still holds, with its result.
const CACHED: usize = 1 << 19;

/// A box in a tensor.
pub(crate) type Ranges = Vec<Range<usize>>;

const CAST: Kernels = Kernels::cpu_only("a cast");

/// Whether a tensor is in half precision, and the CPU kernels can widen it.
pub(crate) fn is_on_cpu<const D: usize>(x: &Tensor<D>) -> bool {
    Half::of(x.dtype()).is_some() && select(&CAST, x) == Implementation::Cpu
}

fn everything(dims: &[usize]) -> Ranges {
    dims.iter().map(|len| 0..*len).collect()
}

fn settled(storage: Storage, first: &Raw) -> Storage {
    if storage == Storage::AsFirst { nearest_storage(first) } else { storage }
}

/// Copies a box of its input into a new tensor, and converts the type on the way.
struct CopyBox {
    ranges: Ranges,
    storage: Storage,
    dtype: DType,
}

impl CopyBox {
    fn dims(&self) -> Vec<usize> {
        self.ranges.iter().map(Range::len).collect()
    }
}

impl CpuKernel for CopyBox {
    fn needs(&self, _: &[Raw]) -> Needs {
        Output { dtype: Some(self.dtype), ..Output::new(&self.dims(), self.storage) }.into()
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let (dims, storage) = (self.dims(), settled(self.storage, &inputs[0]));
        let mut output = UninitOutput::new(dims.iter().product(), self.dtype);
        let source = any_primitive(part(&inputs[0], self.ranges.into_iter()));
        copy::place(&source, output.slots(), (&dims, storage), &vec![0; dims.len()]);
        // SAFETY: the box covers the whole output.
        vec![unsafe { output.into_raw(&dims, storage) }]
    }
}

/// Writes its second input over a box of its first.
struct WriteBox {
    corner: Vec<usize>,
}

impl CpuKernel for WriteBox {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        Needs::rewriting(0, &inputs[0].shape(), &[Access::Packed])
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [whole, part] = exactly(inputs);
        vec![Flat::packed(whole).place(&any_primitive(part), &self.corner)]
    }
}

/// Makes zeros of its input's type in one allocation, where Burn's `zeros` takes two.
pub(crate) struct Zeros {
    pub dims: Vec<usize>,
    pub storage: Storage,
}

impl CpuKernel for Zeros {
    fn needs(&self, _: &[Raw]) -> Needs {
        Output::new(&self.dims, self.storage).into()
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let zeros = UninitOutput::zeroed(self.dims.iter().product(), inputs[0].dtype());
        // SAFETY: the memory was allocated as zeros.
        vec![unsafe { zeros.into_raw(&self.dims, settled(self.storage, &inputs[0])) }]
    }
}

fn converted(x: DynTensor, dtype: DType) -> DynTensor {
    match select(&CAST, Call::from(&x).unless(!F32_AND_HALF.contains(&dtype), "that target type")) {
        Implementation::Cpu => {
            let copy = CopyBox { ranges: everything(&x.shape()), storage: Storage::AsFirst, dtype };
            any_rank(copy.launch_one([x.into_dispatch()]))
        }
        _ => x.cast(dtype),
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
    let copy = CopyBox { ranges: ranges.to_vec(), storage, dtype: DType::F32 };
    Tensor::from_dispatch(copy.launch_one([x.clone().into_dispatch()]))
}

/// Writes `part` over a box of `whole`, which is in place unless something else holds that.
pub(crate) fn put<const D: usize>(
    whole: Tensor<D>,
    ranges: &[Range<usize>],
    part: Tensor<D>,
) -> Tensor<D> {
    let corner = ranges.iter().map(|range| range.start).collect();
    Tensor::from_dispatch(WriteBox { corner }.launch_one([whole, part].map(Tensor::into_dispatch)))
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
    let zeros = Zeros { dims: dims.to_vec(), storage }.launch_one([like.clone().into_dispatch()]);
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
