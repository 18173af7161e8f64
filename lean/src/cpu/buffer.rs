//! Storage for tensors and scratch: aligned for the widest vectors, and on huge pages where the
//! system grants them, because faulting in fresh memory 4 KiB at a time costs more than most kernels.
//!
//! Invariant: `start` is valid for `len` floats within `block`, which its owner alone has and which
//! came from the global allocator with `layout`. In a [`Buffer`] all of those floats are initialised.

use super::buffer_cache;
use super::tasks::{self, Shared};
use crate::device::Storage;
use crate::raw::Raw;
use crate::shape::strides;
use burn::backend::Flex;
use burn::backend::flex::{FlexTensor, Layout as Strides};
use burn::tensor::{DType, Tensor};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use std::alloc::{self, Layout};
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

const ALIGN: usize = 64;

/// UninitOutput for a kernel's output. It gives no way to read it.
pub(crate) struct Unwritten {
    block: *mut u8,
    layout: Layout,
    start: *mut f32,
    len: usize,
    is_initialised: bool,
}

pub(crate) struct Buffer(Unwritten);

// SAFETY: it owns its memory, like a `Vec<f32>`.
unsafe impl Send for Unwritten {}
unsafe impl Sync for Unwritten {}

impl Unwritten {
    pub fn new(len: usize) -> Self {
        Self::allocate(len, false)
    }

    fn allocate(len: usize, must_initialise: bool) -> Self {
        // Aligning by hand keeps the allocator on its fast path.
        let bytes = len.checked_mul(size_of::<f32>()).and_then(|bytes| bytes.checked_add(ALIGN));
        let layout = bytes.and_then(|bytes| Layout::from_size_align(bytes, align_of::<f32>()).ok());
        let layout = layout.expect("capacity overflow");
        let reused = buffer_cache::take(layout);
        // SAFETY: the size is not zero, and has room for the offset.
        unsafe {
            let block = reused.unwrap_or_else(|| {
                let block = if must_initialise {
                    alloc::alloc_zeroed(layout)
                } else {
                    alloc::alloc(layout)
                };
                if block.is_null() {
                    alloc::handle_alloc_error(layout);
                }
                advise_huge_pages(block, layout.size());
                block
            });
            let start = block.add(block.addr().wrapping_neg() % ALIGN).cast();
            Self { block, layout, start, len, is_initialised: must_initialise || reused.is_some() }
        }
    }

    pub fn slots(&mut self) -> &mut [MaybeUninit<f32>] {
        // Safe code may write `MaybeUninit::uninit()` into them, so the block must not be reused as
        // an initialised one until `written` has vouched for it.
        self.is_initialised = false;
        // SAFETY: by the invariant.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }

    pub fn shared(&mut self) -> Shared<'_> {
        Shared::unwritten(self.slots())
    }

    /// # Safety
    ///
    /// Every element must have been written.
    pub unsafe fn written(mut self) -> Buffer {
        self.is_initialised = true;
        Buffer(self)
    }
}

impl Buffer {
    /// Zeros, or what an earlier buffer left.
    pub fn scratch(len: usize) -> Self {
        Self(Unwritten::allocate(len, true))
    }

    pub fn zeroed(len: usize) -> Self {
        let mut workspace = Unwritten::new(len);
        tasks::each(len, workspace.slots().chunks_mut(1 << 19), |chunk| {
            chunk.fill(MaybeUninit::new(0.0))
        });
        // SAFETY: the chunks cover it.
        unsafe { workspace.written() }
    }

    pub fn vector(values: impl ExactSizeIterator<Item = f64>) -> Tensor<1> {
        let (len, mut buffer) = (values.len(), Self::zeroed(values.len()));
        buffer.iter_mut().zip(values).for_each(|(target, value)| *target = value as f32);
        buffer.into_row_major([len])
    }

    pub fn into_row_major<const D: usize>(self, dims: [usize; D]) -> Tensor<D> {
        Tensor::from_dispatch(self.into_raw(&dims, Storage::RowMajor))
    }

    pub fn into_channels_last<const D: usize>(self, dims: [usize; D]) -> Tensor<D> {
        Tensor::from_dispatch(self.into_raw(&dims, Storage::ChannelsLast))
    }

    pub fn into_raw(self, dims: &[usize], storage: Storage) -> Raw {
        Tensor::<1>::from_primitive::<Flex>(self.into_flex(dims, storage, DType::F32))
            .into_dispatch()
    }

    /// Its bytes are those of `dtype`.
    pub(super) fn into_flex(self, dims: &[usize], storage: Storage, dtype: DType) -> FlexTensor {
        let strides = strides(dims, storage).into_iter().map(|stride| stride as isize);
        let strides = Strides::new(dims.to_vec().into(), strides.collect(), 0);
        let bytes = strides.num_elements() * dtype.size();
        assert_eq!(bytes.div_ceil(size_of::<f32>()), self.0.len);
        // SAFETY: the controller owns that many initialised bytes.
        let bytes = unsafe { Bytes::from_controller(Box::new(self), bytes) };
        FlexTensor::new(bytes, strides, dtype)
    }
}

#[cfg(target_os = "linux")]
fn advise_huge_pages(block: *mut u8, bytes: usize) {
    const HUGE: usize = 2 << 20;
    let skipped = block.addr().wrapping_neg() % HUGE;
    if let Some(whole) =
        bytes.checked_sub(skipped).map(|rest| rest / HUGE * HUGE).filter(|whole| *whole > 0)
    {
        // SAFETY: the range lies in the block, and the advice changes no content.
        unsafe { libc::madvise(block.add(skipped).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn advise_huge_pages(_block: *mut u8, _bytes: usize) {}

impl Drop for Unwritten {
    fn drop(&mut self) {
        // SAFETY: by the invariant.
        unsafe {
            match self.is_initialised {
                true => buffer_cache::release(self.block, self.layout),
                false => alloc::dealloc(self.block, self.layout),
            }
        }
    }
}

impl From<Buffer> for Unwritten {
    fn from(buffer: Buffer) -> Self {
        buffer.0
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: by the invariant.
        unsafe { std::slice::from_raw_parts(self.0.start, self.0.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: by the invariant.
        unsafe { std::slice::from_raw_parts_mut(self.0.start, self.0.len) }
    }
}

impl AllocationController for Buffer {
    /// The most that Burn can match when it copies the bytes.
    fn alloc_align(&self) -> usize {
        align_of::<u128>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Native
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        // SAFETY: by the invariant.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.0.start.cast(), size_of_val(&**self)) })
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: by the invariant.
        Ok(unsafe { std::slice::from_raw_parts(self.0.start.cast(), size_of_val(&**self)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_whose_slots_were_handed_out_is_not_reused_as_initialised() {
        let (_reusing, len) = (buffer_cache::reusing(), 1 << 16);
        let mut workspace = Unwritten::from(Buffer::scratch(len));
        workspace.slots().fill(MaybeUninit::new(7.0));
        drop(workspace);
        assert!(Buffer::scratch(len).iter().all(|value| *value == 0.0));
    }
}
