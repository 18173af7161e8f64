//! Replays a job's allocations on CubeCL's allocator, to find the least capacity that they need.

use super::allocator::Allocator;
use super::trace::{Event, Trace};
use burn_meter::Phase;
use burn_meter::ledger::{Buffer, Card, Moment, Pages};
use cubecl_server::memory_management::ManagedMemoryHandle;
use rustc_hash::FxHashMap;

/// CubeCL keeps buffers up to this size in pages of their own, and they are too many to play one by one.
const SMALL_BUFFER: u64 = 64 << 10;
const SMALL_PAGE: u64 = 8 << 20;
/// No size in a prediction is exact beyond this, and sums of it do not overflow.
const HUGE: u64 = 1 << 52;
/// Of what the rounds that were left out have kept, so many buffers are played and the rest is scaled.
const MOST_KEPT_BUFFERS: usize = 1000;
/// The error names the first, and a few more show whether it is the only one.
const MOST_OVERSIZED: usize = 16;

#[derive(Clone, Copy)]
pub struct Conditions {
    pub card: Card,
    /// No smaller capacity is enough.
    pub peak: u64,
    /// Whether the steps run in `burn_lean::allocator::with_exact_sizes`.
    pub has_exact_sizes: bool,
    pub is_tuned: bool,
}

#[derive(Default)]
pub struct Outcome {
    /// The least capacity in which the allocator gets through.
    pub reserved: u64,
    pub pages: Pages,
    /// The largest buffer that the card's limit applies to.
    pub largest: Buffer,
    /// The buffers above that limit, one of each size.
    pub oversized: Vec<Buffer>,
}

struct Player {
    conditions: Conditions,
    allocator: Allocator,
    /// The size of each live block, and its place unless it is small.
    live: FxHashMap<u64, (u64, Option<ManagedMemoryHandle>)>,
    kept: Vec<ManagedMemoryHandle>,
    live_bytes: u64,
    small_bytes: u64,
    most_small_bytes: u64,
    /// What was kept and not played.
    unplayed_bytes: u64,
    /// For each candidate's scratch, whether it fitted when its op was tuned.
    could_win: FxHashMap<Vec<u64>, bool>,
    outcome: Outcome,
}

pub fn play(trace: &Trace, conditions: Conditions) -> Outcome {
    let card = conditions.card;
    let in_pages = |event: &(&Event, &Moment)| !conditions.is_exact(event.1);
    let sizes = trace.with_moments().filter(in_pages).filter_map(|(event, _)| match event {
        Event::Allocate { bytes, is_weight: false, .. } => Some((*bytes).min(HUGE)),
        _ => None,
    });
    let page_limit = card.buffer_limit().max(sizes.max().unwrap_or(0).next_multiple_of(1 << 20));
    let mut player = Player {
        conditions,
        allocator: Allocator::new(&card, conditions.peak.min(HUGE), page_limit.max(SMALL_PAGE)),
        live: FxHashMap::default(),
        kept: Vec::new(),
        live_bytes: 0,
        small_bytes: 0,
        most_small_bytes: 0,
        unplayed_bytes: 0,
        could_win: FxHashMap::default(),
        outcome: Outcome::default(),
    };
    // A run trains twice, and the timed pass starts with the page size that the first one has left.
    for _ in 0..2 {
        player.restart();
        trace.with_moments().for_each(|(event, at)| player.apply(event, at));
    }
    // Each launch has a few small buffers of its own, for shapes and scalars.
    let small = (player.most_small_bytes + (1 << 20)).next_multiple_of(SMALL_PAGE);
    let reserved = player.allocator.capacity().saturating_add(small + player.unplayed_bytes);
    Outcome { reserved, ..player.outcome }
}

impl Conditions {
    fn is_exact(&self, at: &Moment) -> bool {
        self.has_exact_sizes && at.phase != Phase::Setup
    }
}

impl Player {
    fn restart(&mut self) {
        self.live.clear();
        self.kept.clear();
        self.allocator.clean_up();
        (self.live_bytes, self.small_bytes, self.unplayed_bytes) = (0, 0, 0);
    }

    fn apply(&mut self, event: &Event, at: &Moment) {
        match event {
            &Event::Allocate { block, bytes, is_weight } => {
                let bytes = bytes.min(HUGE);
                let handle = self.allocate(bytes, is_weight, at, false);
                self.live.insert(block, (bytes, handle));
                self.live_bytes = self.live_bytes.saturating_add(bytes);
                self.small_bytes += if bytes <= SMALL_BUFFER { bytes } else { 0 };
                self.most_small_bytes = self.most_small_bytes.max(self.small_bytes);
            }
            Event::Free { block } => {
                if let Some((bytes, _)) = self.live.remove(block) {
                    self.live_bytes = self.live_bytes.saturating_sub(bytes);
                    self.small_bytes -= if bytes <= SMALL_BUFFER { bytes } else { 0 };
                }
            }
            Event::Candidate { buffers } if self.conditions.is_tuned => self.tune(buffers, at),
            Event::Kept { buffers, times } => self.keep(buffers, *times, at),
            Event::Candidate { .. } | Event::At(_) => {}
        }
    }

    /// Which kernel is the fastest depends on the card, so any that fits when it is tried may win.
    fn tune(&mut self, buffers: &[u64], at: &Moment) {
        let card = self.conditions.card;
        let is_allowed =
            |bytes: &u64| self.conditions.is_exact(at) || *bytes <= card.buffer_limit();
        let needed = buffers.iter().fold(self.live_bytes, |sum, bytes| sum.saturating_add(*bytes));
        // The live bytes are predicted, so a candidate that only just misses might fit.
        let fits = buffers.iter().all(is_allowed) && needed - self.live_bytes / 8 <= card.room();
        if *self.could_win.entry(buffers.to_vec()).or_insert(fits) {
            drop(Vec::from_iter(
                buffers.iter().map(|bytes| self.allocate(*bytes, false, at, true)),
            ));
        }
    }

    fn keep(&mut self, buffers: &[u64], times: f64, at: &Moment) {
        let played = (times.ceil() as usize).min(MOST_KEPT_BUFFERS / buffers.len().max(1));
        for &bytes in std::iter::repeat_n(buffers, played).flatten() {
            let handle = self.allocate(bytes.min(HUGE), false, at, false);
            self.kept.extend(handle);
        }
        // At worst, each lies in a page with others of its size alone.
        let page = if self.conditions.is_exact(at) { 0 } else { self.outcome.pages.page_bytes };
        let taken = |bytes: &u64| match *bytes {
            bytes if bytes <= SMALL_BUFFER || page < bytes => bytes as f64,
            bytes => page as f64 / (page / bytes) as f64,
        };
        let small = |bytes: &&u64| **bytes <= SMALL_BUFFER;
        let unplayed = buffers.iter().map(taken).sum::<f64>() * (times - played as f64).max(0.0)
            + buffers.iter().filter(small).map(taken).sum::<f64>() * played as f64;
        self.unplayed_bytes = (self.unplayed_bytes as f64 + unplayed).min(HUGE as f64) as u64;
    }

    fn allocate(
        &mut self,
        bytes: u64,
        is_weight: bool,
        at: &Moment,
        is_from_tuning: bool,
    ) -> Option<ManagedMemoryHandle> {
        if bytes <= SMALL_BUFFER {
            return None;
        }
        let (card, buffer) =
            (self.conditions.card, || Buffer { bytes, at: at.clone(), is_from_tuning });
        let is_persistent = is_weight || self.conditions.is_exact(at);
        let handle = self.allocator.allocate(bytes, is_persistent);
        let Outcome { pages, largest, oversized, .. } = &mut self.outcome;
        if !is_persistent && bytes > pages.page_bytes {
            *pages = Pages { page_bytes: self.allocator.page_bytes(), set_by: buffer() };
        }
        // An adapter's limit is on what a kernel may bind, wherever that lies.
        if !is_from_tuning && (!is_persistent || !card.is_cuda()) {
            if bytes > largest.bytes {
                *largest = buffer();
            }
            let is_new = || oversized.iter().all(|other| other.bytes != bytes);
            if bytes > card.buffer_limit() && oversized.len() < MOST_OVERSIZED && is_new() {
                oversized.push(buffer());
            }
        }
        handle
    }
}
