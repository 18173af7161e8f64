//! What a model implements, and the measured loop that trains it.

mod exchange;
mod optimizer;
mod pool;
mod session;
mod settings;
pub mod testing;
pub mod text;
mod verdict;
mod weights;

pub use exchange::Exchange;
pub use optimizer::{Gradients, Optimizer, Rule};
pub use pool::max_pool3d;
pub use session::Session;
pub use settings::{MAX_ELEMENTS, Settings};
pub use verdict::{Evidence, Outcome, Table, Verdict};
pub use weights::trainable;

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

    pub const fn equivalent(name: &'static str, about: &'static str) -> Self {
        Self { name, about, is_equivalent: true }
    }

    pub const fn different(name: &'static str, about: &'static str) -> Self {
        Self { name, about, is_equivalent: false }
    }
}

/// What to train, with every choice made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub variant: String,
    pub settings: Settings,
    pub steps: u32,
    pub seed: u64,
}

impl Job {
    pub fn is_lean(&self) -> bool {
        self.variant == Variant::LEAN.name
    }
}

/// A memory problem: the network, its variants, its verdict and its PyTorch twin.
pub trait Model: Send + Sync {
    /// `stock` comes first.
    fn variants(&self) -> &'static [Variant];

    /// Refuses sizes that the model cannot be built at. Each is already known to be positive.
    fn check(&self, settings: &Settings) -> Result<(), String>;

    /// The number of steps, where the sizes decide it.
    fn fixed_steps(&self, _variant: &str, _settings: &Settings) -> Option<u32> {
        None
    }

    /// Why this job would never finish on a GPU build with autotune, if that is so.
    fn defeats_autotune(&self, _job: &Job) -> Option<String> {
        None
    }

    fn train(&self, session: &Session);

    fn verdict(&self, evidence: &Evidence) -> Verdict;

    /// Python source that defines `train(session)`.
    fn twin(&self) -> &'static str;
}
