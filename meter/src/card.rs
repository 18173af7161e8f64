//! A GPU's memory: what the card has room for, and what fills it beyond the live tensors.

use serde::{Deserialize, Serialize};

/// CubeCL's pages, and so the buffers in them, take at most this part of a CUDA card.
const BUFFERS_PER_CARD: u64 = 4;

/// A card that is present, imitated or assumed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub bytes: u64,
    /// What the driver takes before any tensor exists, if the device has told.
    pub measured_context: Option<u64>,
    /// A wgpu adapter's limit on one buffer. On CUDA the limit follows from the card's size.
    pub adapter_buffer_limit: Option<u64>,
}

impl Card {
    /// For where no device says more. No job's plan changes on a larger card.
    pub const ASSUMED_CUDA: Self =
        Self { bytes: 16 << 30, measured_context: None, adapter_buffer_limit: None };
    /// Desktop adapters allow buffers of 2 to 4 GiB.
    pub const ASSUMED_WGPU: Self =
        Self { adapter_buffer_limit: Some(2 << 30), ..Self::ASSUMED_CUDA };
    const ASSUMED_CONTEXT: u64 = 512 << 20;

    pub fn with_size(self, bytes: u64) -> Self {
        Self { bytes, ..self }
    }

    /// The card that a memory limit imitates. No limit makes a card larger.
    pub fn at_most(self, limit: u64) -> Self {
        self.with_size(self.bytes.min(limit))
    }

    pub fn is_cuda(&self) -> bool {
        self.adapter_buffer_limit.is_none()
    }

    pub fn context(&self) -> u64 {
        self.measured_context.unwrap_or(Self::ASSUMED_CONTEXT)
    }

    /// What is left for the allocator.
    pub fn room(&self) -> u64 {
        self.bytes.saturating_sub(self.context())
    }

    pub fn buffer_limit(&self) -> u64 {
        self.adapter_buffer_limit.unwrap_or(self.bytes / BUFFERS_PER_CARD)
    }

    /// The size of the smallest card of this kind that allows such a buffer, if any does.
    pub fn smallest_for_buffer(&self, bytes: u64) -> Option<u64> {
        match self.adapter_buffer_limit {
            Some(limit) => (bytes <= limit).then_some(0),
            None => Some(bytes.saturating_mul(BUFFERS_PER_CARD)),
        }
    }
}

/// What a card holds at one moment. The four parts add up to what `nvidia-smi` shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Occupancy {
    pub live_bytes: u64,
    /// The free parts of pages that also hold a live tensor. No cleanup returns them.
    pub unusable_bytes: u64,
    /// What `memory_cleanup` returns to the driver.
    pub cache_bytes: u64,
    pub context_bytes: u64,
}

impl Occupancy {
    pub fn total(&self) -> u64 {
        [self.live_bytes, self.unusable_bytes, self.cache_bytes, self.context_bytes]
            .into_iter()
            .fold(0, u64::saturating_add)
    }
}

/// What a run left on the card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardUse {
    /// After the last step.
    #[serde(flatten)]
    pub held: Occupancy,
    /// What a second cleanup returned once the model, its optimizer and its data were dropped.
    pub after_drop_bytes: Option<u64>,
    pub is_context_measured: bool,
}
