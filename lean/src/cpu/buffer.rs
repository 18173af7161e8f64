//! Storage for tensors and scratch: aligned for the widest vectors, and on huge pages where the
//! system grants them, because faulting in fresh memory 4 KiB at a time costs more than most kernels.
//!
//! Invariant: `start` is valid for `len` floats within `block`, which this buffer alone owns and
//! which came from the global allocator with `layout`.

use super::{spare, tasks};
use crate::pool::{of_rank, volume};
use burn::backend::Flex;
use burn::backend::flex::{FlexTensor, Layout as Strides};
use burn::tensor::{DType, Tensor};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use std::alloc::{self, Layout};
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

const ALIGN: usize = 64;

pub(super) struct Buffer {
    block: *mut u8,
    layout: Layout,
    start: *mut f32,
    len: usize,
}

// SAFETY: it owns its memory, like a `Vec<f32>`.
unsafe impl Send for Buffer {}
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    ///
    /// Each element must be written before it is read, and all of them before it becomes a tensor.
    pub unsafe fn uninit(len: usize) -> Self {
        // Aligning by hand keeps the allocator on its fast path.
        let bytes = len.checked_mul(size_of::<f32>()).and_then(|bytes| bytes.checked_add(ALIGN));
        let layout = bytes.and_then(|bytes| Layout::from_size_align(bytes, align_of::<f32>()).ok());
        let layout = layout.expect("capacity overflow");
        // SAFETY: the size is not zero, and has room for the offset.
        unsafe {
            let block = spare::take(layout).unwrap_or_else(|| {
                let block = alloc::alloc(layout);
                if block.is_null() {
                    alloc::handle_alloc_error(layout);
                }
                advise_huge_pages(block, layout.size());
                block
            });
            let start = block.add(block.addr().wrapping_neg() % ALIGN).cast();
            Self { block, layout, start, len }
        }
    }

    pub fn zeroed(len: usize) -> Self {
        // SAFETY: every element is written here.
        let mut buffer = unsafe { Self::uninit(len) };
        tasks::each(len, buffer.chunks_mut(1 << 19), |chunk| chunk.fill(0.0));
        buffer
    }

    pub fn into_row_major<const D: usize>(self, dims: [usize; D]) -> Tensor<D> {
        self.into_tensor(Strides::contiguous(dims.into()))
    }

    pub fn into_channels_last<const D: usize>(self, dims: [usize; D]) -> Tensor<D> {
        let strides = of_rank::<_, D>(super::view::channels_last_strides(volume(&dims)));
        self.into_tensor(Strides::new(
            dims.into(),
            strides.map(|stride| stride as isize).to_vec(),
            0,
        ))
    }

    fn into_tensor<const D: usize>(self, strides: Strides) -> Tensor<D> {
        assert_eq!(strides.num_elements(), self.len);
        let bytes = size_of_val(&*self);
        // SAFETY: the controller owns that many initialised bytes.
        let bytes = unsafe { Bytes::from_controller(Box::new(self), bytes) };
        Tensor::from_primitive::<Flex>(FlexTensor::new(bytes, strides, DType::F32))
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

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: by the invariant.
        unsafe { spare::release(self.block, self.layout) }
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: by the invariant.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: by the invariant.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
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
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start.cast(), size_of_val(&**self)) })
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: by the invariant.
        Ok(unsafe { std::slice::from_raw_parts(self.start.cast(), size_of_val(&**self)) })
    }
}
