//! What to train, and in which way.

use crate::settings::Settings;
use serde::{Deserialize, Serialize};

/// One way of training a model.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub name: &'static str,
    pub about: &'static str,
    /// Whether it computes what `stock` does, so that `verify` can compare the two.
    pub is_equivalent: bool,
}

impl Variant {
    pub const STOCK: Self = Self::equivalent("stock", "the model as posted, on unmodified layers");
    pub const LEAN: Self =
        Self::equivalent("lean", "the same mathematics in the least memory and time");

    /// A session gives this variant a device with `gradient_checkpointing()`.
    pub const CHECKPOINTING: Self = Self::equivalent(
        "checkpointing",
        "stock with Burn's gradient_checkpointing(), which recomputes element-wise ops",
    );

    /// Compiling takes minutes, so `verify` leaves it out.
    pub const COMPILED: Self = Self::different(
        "compiled",
        "for PyTorch: its lean with no recomputation, through torch.compile",
    );

    pub const fn equivalent(name: &'static str, about: &'static str) -> Self {
        Self { name, about, is_equivalent: true }
    }

    pub const fn different(name: &'static str, about: &'static str) -> Self {
        Self { name, about, is_equivalent: false }
    }
}

/// What to train, with every choice made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub variant: String,
    pub settings: Settings,
    pub steps: u32,
    pub seed: u64,
    /// Makes `lean` keep Burn's own ops and add no checkpoints, where that needs less memory.
    pub is_plain: bool,
    /// Makes `lean` apply only so many of the changes of its [`Remedy`](crate::Remedy), from the first on.
    #[serde(default)]
    pub changes: Option<usize>,
}

/// An optional key that trades `lean`'s time for memory.
#[derive(Clone, Debug)]
pub struct Knob {
    pub key: &'static str,
    /// What `plan --budget` tries, the quickest first. With none, it is only for the user to set.
    pub values: Vec<u64>,
}

impl Knob {
    pub const WORKSPACE: &str = "workspace_kib";

    /// The scratch that each convolution may borrow.
    pub fn workspace() -> Self {
        Self { key: Self::WORKSPACE, values: vec![16 << 10, 4 << 10, 1 << 10] }
    }
}

impl Job {
    pub fn new(variant: &str, settings: Settings, steps: u32, seed: u64) -> Self {
        Self { variant: variant.to_owned(), settings, steps, seed, is_plain: false, changes: None }
    }

    pub fn knob(&self, key: &str) -> Option<usize> {
        self.settings.0.get(key).map(|value| *value as usize)
    }

    /// `burn-lean`'s convolution, within [`Knob::workspace`] if that is set.
    pub fn conv(&self) -> burn_lean::Conv {
        let conv = burn_lean::Conv::new();
        self.knob(Knob::WORKSPACE).map_or(conv, |kib| conv.workspace(kib as u64 * 1024))
    }

    pub fn is_lean(&self) -> bool {
        self.variant == Variant::LEAN.name
    }
}
