//! Spreads tasks over Rayon's threads.

use super::spin_pool;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};

/// Below this many elementary operations, a further thread costs more than it saves.
const PARALLEL_WORK: usize = 1 << 16;

/// How many threads this much work deserves.
pub(crate) fn workers(work: usize) -> usize {
    (work / PARALLEL_WORK).clamp(1, rayon::current_num_threads())
}

/// Runs every task, with one thread for each element of `scratch`. The caller is one of them.
pub(crate) fn with_scratch<S: Send, T>(
    scratch: &mut [S],
    tasks: impl Iterator<Item = T> + Send,
    run: impl Fn(&mut S, T) + Sync,
) {
    if let [only] = scratch {
        return tasks.for_each(|task| run(only, task));
    }
    let (helpers, queue, unused) =
        (scratch.len() - 1, Mutex::new(tasks), Mutex::new(scratch.iter_mut()));
    spin_pool::together(helpers, &|| {
        if let Some(own) = next(&unused) {
            std::iter::from_fn(|| next(&queue)).for_each(|task| run(own, task));
        }
    });
}

fn next<I: Iterator>(shared: &Mutex<I>) -> Option<I::Item> {
    shared.lock().unwrap_or_else(PoisonError::into_inner).next()
}

pub(crate) fn each<T>(work: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
    with_scratch(&mut vec![(); workers(work)], tasks, |(), task| run(task));
}

/// An output that several threads write at once, in interleaved places.
#[derive(Clone, Copy)]
pub(crate) struct Shared<'a, T = f32> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: access goes through `part`, whose callers keep to their own elements.
unsafe impl<T: Send> Send for Shared<'_, T> {}
unsafe impl<T: Send + Sync> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    pub fn unwritten(slots: &'a mut [MaybeUninit<T>]) -> Self {
        Self { start: slots.as_mut_ptr().cast(), len: slots.len(), borrow: PhantomData }
    }

    /// For kernels whose input may be their output. It must not be written through.
    pub fn read_only(values: &'a [T]) -> Self {
        Self { start: values.as_ptr().cast_mut(), len: values.len(), borrow: PhantomData }
    }

    /// A pointer to `len` elements from `start`, checked to lie inside.
    #[inline(always)]
    pub fn pointer(self, start: usize, len: usize) -> *mut T {
        assert!(start <= self.len && len <= self.len - start);
        self.start.wrapping_add(start)
    }

    /// # Safety
    ///
    /// Nothing else may touch these elements while the slice lives, and none may be left less
    /// initialised than it was.
    #[inline(always)]
    pub unsafe fn part(self, start: usize, len: usize) -> &'a mut [MaybeUninit<T>] {
        unsafe { std::slice::from_raw_parts_mut(self.pointer(start, len).cast(), len) }
    }
}
