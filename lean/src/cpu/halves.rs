//! Half precision goes through the `f32` kernels, a part of a tensor at a time.

use super::buffer::Buffer;
use super::flat::PIECE;
use super::tasks;
use super::view::row_major;
use crate::device::{self, Access, Needs, Output, Storage};
use crate::graph;
use crate::raw::{Raw, any_rank};
use burn::backend::Flex;
use burn::backend::flex::{FlexTensor, Layout};
use burn::tensor::{DType, Element, Tensor};
use burn_std::{Bytes, bf16, f16};
use half::slice::HalfFloatSliceExt;

/// Whether it is in half precision, and the CPU kernels would take it in `f32`.
pub(crate) fn takes<const D: usize>(x: &Tensor<D>) -> bool {
    x.dtype().size() == 2 && device::is_tuned(&x.device(), DType::F32) && !x.shape().contains(&0)
}

fn primitive(x: Tensor<1>) -> FlexTensor {
    x.try_into_primitive::<Flex>().expect("tensors of one op must share a device")
}

/// Of a row-major tensor.
fn values<E: Element + bytemuck::Pod>(x: &FlexTensor) -> &[E] {
    assert_eq!(x.dtype(), E::dtype(), "tensors of one op must share a type");
    &x.storage()[x.layout().start_offset()..][..x.layout().num_elements()]
}

fn like<E: Element + bytemuck::Pod>(x: &FlexTensor, values: Vec<E>) -> FlexTensor {
    FlexTensor::new(
        Bytes::from_elems(values),
        Layout::contiguous(x.layout().shape().clone()),
        E::dtype(),
    )
}

/// From row-major `f32` to `E`, or the other way.
fn convert<E: Element + bytemuck::Pod>(x: FlexTensor) -> FlexTensor
where
    [E]: HalfFloatSliceExt,
{
    let (len, share) = (x.layout().num_elements(), 4 * PIECE);
    if x.dtype() == DType::F32 {
        let mut narrow = vec![E::zeroed(); len];
        let pairs = narrow.chunks_mut(share).zip(values(&x).chunks(share));
        tasks::each(len, pairs, |(narrow, wide)| narrow.convert_from_f32_slice(wide));
        return like(&x, narrow);
    }
    let (x, mut wide) = (row_major(x).to_contiguous(), Buffer::scratch(len));
    let pairs = values::<E>(&x).chunks(share).zip(wide.chunks_mut(share));
    tasks::each(len, pairs, |(narrow, wide)| narrow.convert_to_f32_slice(wide));
    wide.into_flex(x.layout().shape(), Storage::RowMajor)
}

/// The same tensor, in `f32` or halves, stored by rows. Burn would copy it on one thread. Elsewhere it stays as it is.
pub(crate) fn in_rows(x: Tensor<1>) -> Tensor<1> {
    if !device::takes(&x) && !takes(&x) {
        return x;
    }
    let shape = x.shape();
    let output = || Output { only_rearranges: true, ..Output::new(&shape, Storage::RowMajor) };
    device::launch(
        x,
        || output().into(),
        |x| Tensor::from_primitive::<Flex>(row_major(primitive(x))),
    )
}

fn converted(x: Tensor<1>, dtype: DType) -> Tensor<1> {
    // A step of its own, so that the other order is freed before the halves are allocated.
    let x = if device::takes(&x) && dtype.size() == 2 { in_rows(x) } else { x };
    Tensor::from_primitive::<Flex>(match (x.dtype(), dtype) {
        _ if !device::computes(&x.device()) => return x.cast(dtype),
        (DType::F16, DType::F32) | (DType::F32, DType::F16) => convert::<f16>(primitive(x)),
        (DType::BF16, DType::F32) | (DType::F32, DType::BF16) => convert::<bf16>(primitive(x)),
        _ => return x.cast(dtype),
    })
}

/// `x.cast(dtype)` on the CPU, with vector instructions both ways.
pub(crate) fn cast<const D: usize>(x: Tensor<D>, dtype: DType) -> Tensor<D> {
    let (x, source) = graph::split(any_rank(x.into_dispatch()));
    let own = x.dtype();
    let y = graph::attach(vec![source], converted(x, dtype), move |gradient| {
        vec![Some(converted(gradient, own).into_dispatch())]
    });
    Tensor::from_dispatch(y.into_dispatch())
}

pub(crate) fn widened<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    cast(x, DType::F32)
}

type Change<'a> = &'a (dyn Fn(usize, &mut [f32], &[f32]) + Sync);

fn rewrite_as<E: Element + bytemuck::Pod>(
    mut own: FlexTensor,
    other: Option<FlexTensor>,
    change: Change,
) -> FlexTensor
where
    [E]: HalfFloatSliceExt,
{
    if !own.is_unique() {
        own = like(&own, values::<E>(&own).to_vec());
    }
    let (start, len) = (own.layout().start_offset(), own.layout().num_elements());
    let pieces = own.storage_mut::<E>()[start..][..len].chunks_mut(PIECE).enumerate();
    tasks::each(2 * len, pieces, |(number, narrow)| {
        let mut room = [[0.0; PIECE]; 2];
        let [wide, of_other] = room.each_mut().map(|room| &mut room[..narrow.len()]);
        narrow.convert_to_f32_slice(wide);
        if let Some(other) = &other {
            values::<E>(other)[number * PIECE..][..narrow.len()].convert_to_f32_slice(of_other);
        }
        change(number, wide, of_other);
        narrow.convert_from_f32_slice(wide);
    });
    own
}

/// [`rewrite`] within a kernel, which has stated that it reads both by rows.
pub(crate) fn rewrite_now(inputs: Vec<Raw>, change: Change) -> Raw {
    let mut inputs = inputs.into_iter().map(|raw| row_major(primitive(any_rank(raw))));
    let (own, other) = (inputs.next().expect("it gets its own inputs"), inputs.next());
    let rewrite = if own.dtype() == DType::F16 { rewrite_as::<f16> } else { rewrite_as::<bf16> };
    Tensor::<1>::from_primitive::<Flex>(rewrite(own, other, change)).into_dispatch()
}

/// Lets `change` rewrite each piece of `own`, given its number and the same piece of `other`. That is
/// in place unless something else holds the tensor.
pub(crate) fn rewrite(own: Tensor<1>, other: Option<Tensor<1>>, change: Change) -> Tensor<1> {
    let shape = own.shape();
    let inputs = Vec::from_iter([own].into_iter().chain(other).map(Tensor::into_dispatch));
    let access = vec![Access::RowMajor; inputs.len()];
    let kernel = |inputs| vec![rewrite_now(inputs, change)];
    any_rank(device::launch_many(inputs, || Needs::rewriting(0, &shape, &access), kernel).remove(0))
}
