//! A tensor as one stretch of memory, for kernels that go through it in the order that it is stored in.

use super::buffer::Unwritten;
use super::tasks::{self, Shared};
use super::view::{View, primitive, rearranged, row_major};
use crate::device::Storage;
use crate::raw::{Raw, any_rank};
use burn::backend::{Flex, flex::FlexTensor};
use burn::tensor::Tensor;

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
            Storage::ChannelsLast => primitive(rearranged(any_rank(raw))),
            _ => row_major(primitive(any_rank(raw))),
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

    /// Another tensor of this shape, in this order.
    pub fn alike(&self, raw: Raw) -> Self {
        let other = Self::stored(raw, self.storage);
        assert_eq!(other.tensor.layout().shape(), self.tensor.layout().shape());
        other
    }

    pub fn values(&self) -> &[f32] {
        let layout = self.tensor.layout();
        &self.tensor.storage()[layout.start_offset()..][..layout.num_elements()]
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
            return Tensor::<1>::from_primitive::<Flex>(self.tensor).into_dispatch();
        }
        let mut room = Unwritten::new(len);
        write(Shared::read_only(self.values()), room.shared());
        unsafe { room.written() }.into_raw(self.tensor.layout().shape(), self.storage)
    }

    /// Lets `change` rewrite each `piece` floats, given where they start. That is in place unless
    /// something else holds the tensor.
    pub fn rewrite(mut self, piece: usize, change: impl Fn(usize, &mut [f32]) + Sync) -> Raw {
        let (start, len) = (self.tensor.layout().start_offset(), self.values().len());
        // Neighbouring pieces go to one thread, for the sake of the prefetcher.
        let share = piece * (len / (16 * tasks::workers(len) * piece)).clamp(1, 32);
        if self.is_unique() {
            let shares = self.tensor.storage_mut::<f32>()[start..][..len].chunks_mut(share);
            tasks::each(len, shares.enumerate(), |(number, values)| {
                for (at, values) in values.chunks_mut(piece).enumerate() {
                    change(number * share + at * piece, values);
                }
            });
            return Tensor::<1>::from_primitive::<Flex>(self.tensor).into_dispatch();
        }
        let (mut copy, values) = (Unwritten::new(len), self.values());
        tasks::each(len, copy.slots().chunks_mut(share).enumerate(), |(number, slots)| {
            for (at, slots) in slots.chunks_mut(piece).enumerate() {
                let (start, len) = (number * share + at * piece, slots.len());
                change(start, slots.write_copy_of_slice(&values[start..][..len]));
            }
        });
        // SAFETY: the pieces cover it.
        unsafe { copy.written() }.into_raw(self.tensor.layout().shape(), self.storage)
    }
}

/// What [`Storage::AsFirst`] means for a first input.
pub(crate) fn nearest_storage(raw: &Raw) -> Storage {
    let tensor = primitive(any_rank(raw.clone()));
    let is_by_channel = !tensor.is_contiguous()
        && (3..=5).contains(&tensor.layout().num_dims())
        && tensor.layout().has_positive_strides()
        && View::of(any_rank(raw.clone())).is_channels_last();
    if is_by_channel { Storage::ChannelsLast } else { Storage::RowMajor }
}
