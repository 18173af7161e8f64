//! A tensor as one stretch of memory, for kernels that go through it in the order that it is stored in.

use super::buffer::Unwritten;
use super::convert::Half;
use super::copy;
use super::tasks::{self, Shared};
use super::values::{Slots, UninitOutput, Values, widening};
use super::view::{any_primitive, by_channel, is_channels_last, row_major};
use crate::device::{Access, Needs, Storage};
use crate::raw::Raw;
use crate::shape::pieces;
use burn::backend::{Flex, flex::FlexTensor};
use burn::tensor::{DType, Tensor};
use burn_std::{bf16, f16};

/// Floats that a kernel rewrites at once, which a core's own cache holds.
pub(crate) const PIECE: usize = 1 << 13;

pub(crate) struct Flat {
    tensor: FlexTensor,
    storage: Storage,
}

impl Flat {
    /// Copies it unless it is stored so.
    pub fn stored(raw: Raw, storage: Storage) -> Self {
        let tensor = match storage {
            Storage::ChannelsLast => by_channel(any_primitive(raw)),
            _ => row_major(any_primitive(raw)),
        };
        Self { tensor, storage }
    }

    pub fn row_major(raw: Raw) -> Self {
        Self::stored(raw, Storage::RowMajor)
    }

    /// Channels-last if it is already, and else row-major.
    pub fn packed(raw: Raw) -> Self {
        let storage = nearest_storage(&raw);
        Self::stored(raw, storage)
    }

    /// Another tensor of this shape and type, in this order.
    pub fn alike(&self, raw: Raw) -> Self {
        let other = Self::stored(raw, self.storage);
        assert_eq!(other.tensor.layout().shape(), self.tensor.layout().shape());
        assert_eq!(other.dtype(), self.dtype(), "tensors of one op must share a type");
        other
    }

    pub fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    pub fn len(&self) -> usize {
        self.tensor.layout().num_elements()
    }

    /// Its values, whatever their type.
    pub fn all(&self) -> Values<'_> {
        Values::of(&self.tensor).at(0..self.len())
    }

    /// Gives `with` so many values from `start` on.
    pub fn read<R>(&self, start: usize, len: usize, with: impl FnOnce(&[f32]) -> R) -> R {
        self.all().read(start..start + len, with)
    }

    /// Of a tensor in `f32`.
    pub fn values(&self) -> &[f32] {
        assert_eq!(self.dtype(), DType::F32, "tensors of one op must share a type");
        let layout = self.tensor.layout();
        &self.tensor.storage()[layout.start_offset()..][..layout.num_elements()]
    }

    /// Of a tensor in `f32`. It is copied first if something else holds it.
    pub fn values_mut(&mut self) -> &mut [f32] {
        if !self.is_unique() {
            self.tensor = copy::stored(&self.tensor, self.storage);
        }
        let (start, len) = (self.tensor.layout().start_offset(), self.values().len());
        &mut self.tensor.storage_mut()[start..][..len]
    }

    pub fn storage(&self) -> Storage {
        self.storage
    }

    pub fn is_unique(&self) -> bool {
        self.tensor.is_unique()
    }

    /// Lets `write` read it and write its successor, which is the same memory unless something else holds it.
    ///
    /// # Safety
    ///
    /// `write` must write every element of its second argument, and none through its first.
    pub unsafe fn replace(mut self, write: impl FnOnce(Shared, Shared)) -> Raw {
        let (start, len) = (self.tensor.layout().start_offset(), self.values().len());
        if self.is_unique() {
            let both = Shared::new(&mut self.tensor.storage_mut::<f32>()[start..][..len]);
            write(both, both);
            return self.into_raw();
        }
        let mut workspace = Unwritten::new(len);
        write(Shared::read_only(self.values()), workspace.shared());
        unsafe { workspace.written() }.into_raw(self.tensor.layout().shape(), self.storage)
    }

    /// Lets `change` rewrite each `piece` floats, given where they start. That is in place unless
    /// something else holds the tensor.
    pub fn rewrite(self, piece: usize, change: impl Fn(usize, &mut [f32]) + Sync) -> Raw {
        self.rewrite_by(piece, &change)
    }

    fn rewrite_by(mut self, piece: usize, change: &(dyn Fn(usize, &mut [f32]) + Sync)) -> Raw {
        let len = self.len();
        // Neighbouring pieces go to one thread, for the sake of the prefetcher.
        let share = piece * (len / (16 * tasks::workers(len) * piece)).clamp(1, 32);
        let each = |run: &(dyn Fn(usize, usize) + Sync)| {
            tasks::each(len, pieces(len, share), |own| {
                own.clone().step_by(piece).for_each(|start| run(start, piece.min(own.end - start)))
            })
        };
        if !self.is_unique() {
            let (mut copy, values) = (UninitOutput::new(len, self.dtype()), self.all());
            let slots = copy.slots();
            // SAFETY: each task has its own pieces, and they cover it.
            each(&|start, len| unsafe {
                slots.write_changed(start, values.at(start..start + len), |own| change(start, own))
            });
            return unsafe { copy.into_raw(self.tensor.layout().shape(), self.storage) };
        }
        let slots = self.slots();
        // SAFETY: each task has its own pieces of a tensor, which is initialised.
        each(&|start, len| unsafe { slots.change(start, len, |own| change(start, own)) });
        self.into_raw()
    }

    /// Writes `part` over the box that starts at `corner`. That is in place unless something else holds the tensor.
    pub fn place(mut self, part: &FlexTensor, corner: &[usize]) -> Raw {
        if !self.is_unique() {
            self.tensor = copy::stored(&self.tensor, self.storage);
        }
        let (dims, storage) = (self.tensor.layout().shape().clone(), self.storage);
        copy::place(part, self.slots(), (&dims, storage), corner);
        self.into_raw()
    }

    pub fn into_raw(self) -> Raw {
        Tensor::<1>::from_primitive::<Flex>(self.tensor).into_dispatch()
    }

    /// Copies it first if something else holds it.
    pub fn slots(&mut self) -> Slots<'_> {
        let start = self.tensor.layout().start_offset();
        let own = start..start + self.len();
        let (half, bits): (_, &mut [u16]) = match Half::of(self.dtype()) {
            None => return Slots::Full(Shared::new(&mut self.tensor.storage_mut()[own])),
            Some(half @ Half::F16) => {
                (half, bytemuck::cast_slice_mut(self.tensor.storage_mut::<f16>()))
            }
            Some(half @ Half::Bf16) => {
                (half, bytemuck::cast_slice_mut(self.tensor.storage_mut::<bf16>()))
            }
        };
        Slots::Half(half, Shared::new(&mut bits[own]))
    }
}

/// Of a kernel that rewrites the input `own` a [`PIECE`] at a time, and reads as much of each other one in `access`.
pub(crate) fn rewriting(own: usize, dims: &[usize], access: &[Access], dtype: DType) -> Needs {
    let scratch = access.len() as u64 * widening(dtype, dims.iter().product(), PIECE);
    Needs { scratch, ..Needs::rewriting(own, dims, access) }
}

/// A small tensor's values in `f32`.
pub(crate) fn floats(tensor: Raw) -> Vec<f32> {
    Flat::row_major(tensor).all().to_vec()
}

/// What [`Storage::AsFirst`] means for a first input.
pub(crate) fn nearest_storage(raw: &Raw) -> Storage {
    let tensor = any_primitive(raw.clone());
    let is_by_channel = !tensor.is_contiguous()
        && (3..=5).contains(&tensor.layout().num_dims())
        && is_channels_last(&tensor);
    if is_by_channel { Storage::ChannelsLast } else { Storage::RowMajor }
}
