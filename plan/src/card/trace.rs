//! Every allocation of a played job, in order.

use burn_meter::Phase;
use burn_meter::ledger::Moment;
use rustc_hash::FxHashMap;

#[derive(Clone, Debug)]
pub enum Event {
    Allocate {
        block: u64,
        bytes: u64,
        is_weight: bool,
    },
    Free {
        block: u64,
    },
    /// The scratch of the kernel that needs most, of those that autotune tries for one op.
    Candidate {
        buffers: Vec<u64>,
    },
    /// Rounds of a loop were left out, which together keep `times` as much as these buffers.
    Kept {
        buffers: Vec<u64>,
        times: f64,
    },
    /// Where the events after it happen.
    At(Moment),
}

#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub events: Vec<Event>,
    /// Sizes by block.
    if_padded: FxHashMap<u64, u64>,
}

impl Trace {
    /// Burn initialises weights in persistent memory. They are what was allocated since the latest mark.
    pub fn mark_weights(&mut self) {
        let latest =
            self.events.iter_mut().rev().take_while(|event| !matches!(event, Event::At(_)));
        for event in latest {
            if let Event::Allocate { is_weight, .. } = event {
                *is_weight = true;
            }
        }
    }

    /// The latest allocation is a fused kernel's, and would be `factor` times as large without fusion.
    pub fn may_be_padded(&mut self, factor: f64) {
        if let Some(&Event::Allocate { block, bytes, .. }) =
            self.events.last().filter(|_| factor > 1.0)
        {
            self.if_padded.insert(block, (bytes as f64 * factor) as u64);
        }
    }

    /// As it would be if no kernel were fused that saves padding. `None` if that changes nothing.
    pub fn all_padded(&self) -> Option<Self> {
        let pad = |mut event: Event| {
            if let Event::Allocate { block, bytes, .. } = &mut event {
                *bytes = self.if_padded.get(block).copied().unwrap_or(*bytes);
            }
            event
        };
        let events = || self.events.iter().cloned().map(pad).collect();
        (!self.if_padded.is_empty()).then(|| Self { events: events(), ..Default::default() })
    }

    pub fn largest_in_a_step(&self) -> u64 {
        let sizes = self.with_moments().filter_map(|(event, at)| match event {
            Event::Allocate { bytes, .. } if at.phase != Phase::Setup => Some(*bytes),
            _ => None,
        });
        sizes.max().unwrap_or(0)
    }

    /// The largest buffer of a step that is allocated and freed within one layer or phase.
    pub fn largest_temporary(&self) -> u64 {
        let (mut recent, mut largest) = (FxHashMap::default(), 0);
        for (event, at) in self.with_moments() {
            match event {
                Event::Allocate { block, bytes, .. } if at.phase != Phase::Setup => {
                    recent.insert(*block, *bytes);
                }
                Event::Free { block } => largest = largest.max(recent.remove(block).unwrap_or(0)),
                Event::At(_) => recent.clear(),
                _ => {}
            }
        }
        largest
    }

    /// The most scratch of any kernel that autotune tries.
    pub fn largest_candidate(&self) -> u64 {
        let scratch = |event: &Event| match event {
            Event::Candidate { buffers } => buffers.iter().copied().fold(0, u64::saturating_add),
            _ => 0,
        };
        self.events.iter().map(scratch).max().unwrap_or(0)
    }

    /// Each event with its moment.
    pub fn with_moments(&self) -> impl Iterator<Item = (&Event, &Moment)> {
        static START: Moment = Moment { step: 0, phase: Phase::Setup, layer: None };
        self.events.iter().scan(&START, |at, event| {
            if let Event::At(moment) = event {
                *at = moment;
            }
            Some((event, *at))
        })
    }
}
