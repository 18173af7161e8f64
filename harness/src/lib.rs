//! What a model implements, and the measured loop that trains it.

mod dry;
mod exchange;
mod job;
mod optimizer;
mod packing;
mod pool;
mod precision;
mod program;
mod purpose;
mod schedule;
mod session;
mod settings;
pub mod testing;
pub mod text;
mod verdict;
mod verifying;
mod watch;
mod weights;

#[doc(hidden)]
pub use dry::notes;
pub use dry::{settle_statistics, values_of};
pub use exchange::Exchange;
pub use job::{Job, Knob, Variant};
pub use optimizer::{Gradients, LEARNING_RATE, Optimizer, Rule};
#[doc(hidden)]
pub use pool::SOURCE as MAX_POOL3D_SOURCE;
pub use pool::max_pool3d;
pub use precision::Precision;
pub use program::{LoopCode, ModelSource, Program, Training};
pub use schedule::{Keep, Mode, Schedule};
pub use session::Session;
pub use settings::{MAX_ELEMENTS, Settings};
pub use verdict::{Evidence, Outcome, Remedy, Table, Verdict};
#[doc(hidden)]
pub use watch::Watch;
pub use weights::trainable;

/// A memory problem: the network, its variants, its verdict and its PyTorch reference.
pub trait Model: Send + Sync {
    /// `stock` comes first.
    fn variants(&self) -> &'static [Variant];

    /// Refuses sizes that the model cannot be built at. Each is already known to be positive.
    fn check(&self, settings: &Settings) -> Result<(), String>;

    /// The number of steps, where the sizes decide it.
    fn fixed_steps(&self, _variant: &str, _settings: &Settings) -> Option<u32> {
        None
    }

    /// The number of steps when `--steps` does not say.
    fn default_steps(&self, _settings: &Settings) -> Option<u32> {
        None
    }

    /// How many steps pass before the loop repeats itself. A prediction stops there, so a loop
    /// that abridges itself with [`Session::rounds`] gives `u32::MAX`.
    fn distinct_steps(&self, _settings: &Settings) -> u32 {
        1
    }

    fn precision(&self, _settings: &Settings) -> Precision {
        Precision::F32
    }

    /// Whether the model follows [`Settings::dtype`] and the other keys that are [`Settings::is_option`].
    fn takes_dtype(&self) -> bool {
        false
    }

    fn knobs(&self, _settings: &Settings) -> Vec<Knob> {
        Vec::new()
    }

    /// Whether `lean` honours [`Job::is_plain`].
    fn can_use_stock_ops(&self) -> bool {
        false
    }

    /// Why autotune would never finish this job's convolutions, if that is so. They then run untuned.
    fn defeats_autotune(&self, _job: &Job) -> Option<String> {
        None
    }

    /// The numbers of trainable parameters and of layers, where those are known without running.
    fn param_count(&self, _settings: &Settings) -> Option<(u64, usize)> {
        None
    }

    /// A generous count of the multiply-adds in one step of any variant. A long job's time limit goes by it.
    fn step_work(&self, _settings: &Settings) -> Option<f64> {
        None
    }

    /// Whether Burn may interleave its layers' backward passes. Their figures then take a further run.
    fn interleaves_backward_passes(&self, _settings: &Settings) -> bool {
        true
    }

    /// What the sizes leave in doubt, though they can be run.
    fn warnings(&self, _settings: &Settings) -> Vec<String> {
        Vec::new()
    }

    /// What `lean` changes in this job, for a user who would make the same changes.
    fn remedy(&self, _job: &Job) -> Remedy {
        Remedy::default()
    }

    /// Whether `lean` honours [`Job::changes`], so that each change's saving can be predicted.
    fn can_apply_changes_in_turn(&self) -> bool {
        false
    }

    /// Sets of `KEY=VALUE`s that save memory by changing what is computed, the mildest first.
    fn inexact_options(&self, _settings: &Settings) -> Vec<Vec<String>> {
        Vec::new()
    }

    /// Why PyTorch cannot train this job as it is described, if it cannot.
    fn unlike_pytorch(&self, _settings: &Settings) -> Option<String> {
        None
    }

    fn train(&self, session: &Session);

    fn verdict(&self, evidence: &Evidence) -> Verdict;

    /// The handwritten PyTorch reference: Python source that defines `train(session)`.
    fn twin(&self) -> &'static str {
        "def train(session):\n    raise NotImplementedError('this model has no PyTorch reference')\n"
    }

    /// The PyTorch reference for one job, which a model may generate.
    fn pytorch_reference(&self, _job: &Job) -> String {
        self.twin().to_owned()
    }

    /// [`Model::pytorch_reference`] for a run that looks at single layers. Unless it names them, they are its modules.
    fn pytorch_reference_by_layer(&self, job: &Job) -> String {
        self.pytorch_reference(job)
    }

    /// Python source that defines `train(meter)`, where `export` is not to use the reference.
    fn pytorch_export(&self, _job: &Job) -> Option<String> {
        None
    }

    /// Whether [`Model::program`] and [`Model::pytorch_export`] also write `lean`.
    fn can_export_lean(&self) -> bool {
        false
    }

    /// `stock` as source that needs only Burn, for `export`.
    fn program(&self, _job: &Job) -> Option<Program> {
        None
    }
}
