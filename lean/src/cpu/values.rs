//! Memory in `f32` or half precision, which a kernel reads and writes as `f32`, a piece at a time.

use super::buffer::{Buffer, Unwritten};
use super::convert::Half;
use super::tasks::{self, Shared};
use crate::device::Storage;
use crate::raw::Raw;
use burn::backend::{Flex, flex::FlexTensor};
use burn::tensor::{DType, Tensor};
use std::mem::MaybeUninit;
use std::ops::Range;

/// The bytes that the threads borrow to see `len` values as `f32`, a `piece` each.
pub(crate) fn widening(dtype: DType, len: usize, piece: usize) -> u64 {
    let floats = (tasks::workers(len) * piece).min(len);
    Half::of(dtype).map_or(0, |_| (floats * size_of::<f32>()) as u64)
}

pub(super) fn with_scratch<R>(len: usize, run: impl FnOnce(&mut [MaybeUninit<f32>]) -> R) -> R {
    run(&mut Box::new_uninit_slice(len))
}

#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    Full(&'a [f32]),
    Half(Half, &'a [u16]),
}

impl<'a> Values<'a> {
    /// From the first element to the end of the storage.
    pub fn of(tensor: &'a FlexTensor) -> Self {
        let start = tensor.layout().start_offset();
        match Half::of(tensor.dtype()) {
            Some(half) => Self::Half(half, &bytemuck::cast_slice(tensor.bytes())[start..]),
            None => Self::Full(&tensor.storage()[start..]),
        }
    }

    pub fn len(self) -> usize {
        match self {
            Self::Full(values) => values.len(),
            Self::Half(_, bits) => bits.len(),
        }
    }

    pub fn at(self, range: Range<usize>) -> Self {
        match self {
            Self::Full(values) => Self::Full(&values[range]),
            Self::Half(half, bits) => Self::Half(half, &bits[range]),
        }
    }

    /// Writes all of `scratch`, which is as long.
    pub fn copy_to(self, scratch: &mut [MaybeUninit<f32>]) -> &mut [f32] {
        match self {
            Self::Full(values) => scratch.write_copy_of_slice(values),
            Self::Half(half, bits) => half.widen(bits, scratch),
        }
    }

    /// As they are, or widened at the start of `scratch`.
    #[inline(always)]
    pub fn wide(self, scratch: &'a mut [MaybeUninit<f32>]) -> &'a [f32] {
        match self {
            Self::Full(values) => values,
            Self::Half(half, bits) => half.widen(bits, &mut scratch[..bits.len()]),
        }
    }

    /// Half-precision values are copied for it, so the range should be short.
    pub fn read<R>(self, range: Range<usize>, with: impl FnOnce(&[f32]) -> R) -> R {
        match self.at(range) {
            Self::Full(values) => with(values),
            halves => with_scratch(halves.len(), |scratch| with(halves.copy_to(scratch))),
        }
    }

    pub fn to_vec(self) -> Vec<f32> {
        let mut wide = Vec::with_capacity(self.len());
        self.copy_to(&mut wide.spare_capacity_mut()[..self.len()]);
        // SAFETY: they have just been written.
        unsafe { wide.set_len(self.len()) };
        wide
    }
}

/// An output that several threads write at once.
#[derive(Clone, Copy)]
pub(crate) enum Slots<'a> {
    Full(Shared<'a, f32>),
    Half(Half, Shared<'a, u16>),
}

impl Slots<'_> {
    /// # Safety
    ///
    /// No other thread may touch these places.
    pub unsafe fn write(self, start: usize, values: &[f32]) {
        match self {
            Self::Full(all) => {
                unsafe { all.part(start, values.len()) }.write_copy_of_slice(values);
            }
            Self::Half(half, all) => half.narrow(values, unsafe { all.part(start, values.len()) }),
        }
    }

    /// Lets `change` rewrite so many values from `start` on.
    ///
    /// # Safety
    ///
    /// They must have been written, and no other thread may touch them.
    pub unsafe fn change(self, start: usize, len: usize, change: impl FnOnce(&mut [f32])) {
        match self {
            Self::Full(all) => change(unsafe { all.part(start, len).assume_init_mut() }),
            Self::Half(half, all) => with_scratch(len, |scratch| {
                let wide = half.widen(unsafe { all.part(start, len).assume_init_ref() }, scratch);
                change(wide);
                unsafe { self.write(start, wide) }
            }),
        }
    }

    /// Writes `values` from `start` on, as `change` leaves them.
    ///
    /// # Safety
    ///
    /// No other thread may touch these places.
    pub unsafe fn write_changed(
        self,
        start: usize,
        values: Values,
        change: impl FnOnce(&mut [f32]),
    ) {
        match self {
            Self::Full(all) => change(values.copy_to(unsafe { all.part(start, values.len()) })),
            Self::Half(..) => with_scratch(values.len(), |scratch| {
                let wide = values.copy_to(scratch);
                change(wide);
                unsafe { self.write(start, wide) }
            }),
        }
    }
}

/// For a kernel's output of any of the three types.
pub(crate) struct UninitOutput {
    floats: Unwritten,
    len: usize,
    dtype: DType,
}

impl UninitOutput {
    fn floats(len: usize, dtype: DType) -> usize {
        len.div_ceil(size_of::<f32>() / dtype.size())
    }

    pub fn new(len: usize, dtype: DType) -> Self {
        let mut floats = Unwritten::new(Self::floats(len, dtype));
        // An odd count of half-precision values leaves part of it unwritten.
        floats.slots().last_mut().map(|last| last.write(0.0));
        Self { floats, len, dtype }
    }

    pub fn zeroed(len: usize, dtype: DType) -> Self {
        Self { floats: Buffer::zeroed(Self::floats(len, dtype)).into(), len, dtype }
    }

    pub fn slots(&mut self) -> Slots<'_> {
        let floats = self.floats.slots();
        let Some(half) = Half::of(self.dtype) else {
            return Slots::Full(Shared::unwritten(floats));
        };
        // SAFETY: the floats have room for as many half-precision values, and the stricter alignment.
        let bits = unsafe { std::slice::from_raw_parts_mut(floats.as_mut_ptr().cast(), self.len) };
        Slots::Half(half, Shared::unwritten(bits))
    }

    /// # Safety
    ///
    /// Every element must have been written, unless it began as zeros.
    pub unsafe fn into_flex(self, dims: &[usize], storage: Storage) -> FlexTensor {
        assert_eq!(dims.iter().product::<usize>(), self.len);
        unsafe { self.floats.written() }.into_flex(dims, storage, self.dtype)
    }

    /// # Safety
    ///
    /// That of [`Self::into_flex`].
    pub unsafe fn into_raw(self, dims: &[usize], storage: Storage) -> Raw {
        Tensor::<1>::from_primitive::<Flex>(unsafe { self.into_flex(dims, storage) })
            .into_dispatch()
    }
}
