//! Memory that is only counted, and tensors in it that share and free their storage as real ones do.

use crate::card::trace::{Event, Trace};
use burn::backend::flex::Layout;
use burn::tensor::Shape;
use burn_meter::ledger::Level;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

pub struct Memory {
    alignment: u64,
    live: Cell<u64>,
    peak: Cell<u64>,
    pooled: Cell<u64>,
    blocks: Cell<u64>,
    /// On a GPU.
    trace: RefCell<Option<Trace>>,
}

pub struct Block {
    pub bytes: u64,
    /// How many blocks came before it.
    pub number: u64,
    memory: Rc<Memory>,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.memory.live.update(|live| live.saturating_sub(self.memory.aligned(self.bytes)));
        self.memory.record(|| Event::Free { block: self.number });
    }
}

impl Memory {
    pub fn new(alignment: u64, is_gpu: bool) -> Rc<Self> {
        Rc::new(Self {
            alignment,
            live: 0.into(),
            peak: 0.into(),
            pooled: 0.into(),
            blocks: 0.into(),
            trace: is_gpu.then(Trace::default).into(),
        })
    }

    pub fn record(&self, event: impl FnOnce() -> Event) {
        self.with_trace(|trace| trace.events.push(event()));
    }

    pub fn with_trace(&self, change: impl FnOnce(&mut Trace)) {
        self.trace.borrow_mut().as_mut().map(change);
    }

    /// Nothing is recorded afterwards.
    pub fn take_trace(&self) -> Trace {
        self.trace.take().unwrap_or_default()
    }

    pub fn next_number(&self) -> u64 {
        self.blocks.get()
    }

    fn aligned(&self, bytes: u64) -> u64 {
        bytes.checked_next_multiple_of(self.alignment).unwrap_or(bytes)
    }

    pub fn allocate(self: &Rc<Self>, bytes: u64) -> Block {
        let block = self.blocks.get();
        self.record(|| Event::Allocate { block, bytes: self.aligned(bytes), is_weight: false });
        self.count(bytes)
    }

    /// One block for many buffers, which the caller records.
    pub fn count(self: &Rc<Self>, bytes: u64) -> Block {
        self.live.update(|live| live.saturating_add(self.aligned(bytes)));
        self.peak.update(|peak| peak.max(self.live.get()));
        Block { bytes, number: self.blocks.replace(self.blocks.get() + 1), memory: self.clone() }
    }

    /// Grows the buffers that kernels keep for good to at least `bytes`.
    pub fn pool(self: &Rc<Self>, bytes: u64) {
        let more = bytes.saturating_sub(self.pooled.get());
        self.pooled.update(|pooled| pooled + more);
        self.allocate(more).bytes = 0;
    }

    /// The level now, and the peak since the last call.
    pub fn lap(&self) -> Level {
        let live = self.live.get();
        Level {
            live,
            peak: self.peak.replace(live),
            pooled: self.pooled.get(),
            is_gpu: self.trace.borrow().is_some(),
            ..Default::default()
        }
    }
}

#[derive(Clone)]
pub struct Tensor {
    pub storage: Rc<Block>,
    pub layout: Layout,
    pub element_size: u64,
}

impl Tensor {
    pub fn new(memory: &Rc<Memory>, dims: &[usize], element_size: u64) -> Self {
        let layout = Layout::contiguous(Shape::from(dims.to_vec()));
        let storage =
            Rc::new(memory.allocate((layout.num_elements() as u64).saturating_mul(element_size)));
        Self { storage, layout, element_size }
    }

    /// A new tensor of the same element type.
    pub fn like(&self, dims: &[usize]) -> Self {
        Self::new(&self.storage.memory, dims, self.element_size)
    }

    pub fn like_channels_last(&self, dims: &[usize]) -> Self {
        if dims.len() < 3 {
            return self.like(dims);
        }
        let stored = [&dims[..1], &dims[2..], &dims[1..2]].concat();
        let back: Vec<usize> = [0, dims.len() - 1].into_iter().chain(1..dims.len() - 1).collect();
        self.like(&stored).view(|layout| layout.permute(&back))
    }

    pub fn scratch(&self, elements: usize) -> Block {
        self.storage.memory.allocate((elements as u64).saturating_mul(self.element_size))
    }

    pub fn memory(&self) -> &Rc<Memory> {
        &self.storage.memory
    }

    pub fn dims(&self) -> Vec<usize> {
        self.layout.shape().to_vec()
    }

    pub fn rank(&self) -> usize {
        self.layout.num_dims()
    }

    pub fn len(&self) -> usize {
        self.layout.num_elements()
    }

    pub fn is_unique(&self) -> bool {
        Rc::strong_count(&self.storage) == 1
    }

    /// Whether its elements fill its storage, in any order.
    pub fn is_dense(&self) -> bool {
        self.layout.start_offset() == 0
            && self
                .layout
                .strides()
                .iter()
                .zip(self.layout.shape().iter())
                .all(|(stride, size)| *stride != 0 || *size == 1)
            && self.storage.bytes == self.len() as u64 * self.element_size
    }

    /// Whether it is row-major and fills its storage.
    pub fn is_packed(&self) -> bool {
        self.layout.is_contiguous() && self.is_dense()
    }

    pub fn is_channels_last(&self) -> bool {
        let rank = self.layout.num_dims();
        rank < 2
            || self
                .layout
                .permute(&[0].into_iter().chain(2..rank).chain([1]).collect::<Vec<_>>())
                .is_contiguous()
    }

    pub fn view(mut self, change: impl FnOnce(&Layout) -> Layout) -> Self {
        self.layout = change(&self.layout);
        self
    }

    pub fn swapped(&self) -> Self {
        self.clone().view(|layout| layout.transpose(0, 1))
    }

    /// Itself if it is packed, and else a copy.
    pub fn contiguous(&self) -> Self {
        if self.is_packed() { self.clone() } else { self.like(&self.dims()) }
    }

    pub fn reshaped(&self, dims: &[usize]) -> Self {
        match self.layout.reshape(Shape::from(dims.to_vec())) {
            Some(layout) => Self { layout, ..self.clone() },
            None => self.like(dims),
        }
    }
}
