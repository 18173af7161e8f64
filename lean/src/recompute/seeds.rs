//! Makes a segment draw the same random numbers when it runs again.
//!
//! Burn's generator can be seeded but not saved, so a segment runs under a seed of its own.
//! That seed is drawn from the device, so it follows from the user's latest `Device::seed`.

use super::keys::Keys;
use crate::device::{Call, Implementation, Kernels, draw_seed, seed, select};
use crate::raw::{Raw, any_rank};
use burn::tensor::Device;

#[derive(Clone, Copy)]
pub(crate) struct Seed(u64);

impl Seed {
    /// Starts a segment's first pass.
    pub fn begin(device: &Device) -> Self {
        let drawn = draw_seed(device);
        seed(device, drawn);
        Self(drawn)
    }

    /// Runs `work` on the numbers of the first pass, and leaves the generator on new ones.
    pub fn again<T>(self, device: &Device, work: impl FnOnce() -> T) -> T {
        let afterwards = draw_seed(device);
        seed(device, self.0);
        let output = work();
        seed(device, afterwards);
        output
    }
}

/// Settings for [`checkpoint`](crate::checkpoint) and [`chunked`](crate::chunked).
///
/// ```
/// use burn::{nn::{DropoutConfig, LinearConfig}, prelude::*};
///
/// let device = Device::flex().autodiff();
/// let block = (LinearConfig::new(8, 8).init(&device), DropoutConfig::new(0.1).init());
/// let y = burn_lean::Recompute::new().only_lean_dropout().checkpoint(
///     &block,
///     Tensor::<2>::ones([4, 8], &device),
///     |(linear, dropout), x| burn_lean::dropout(dropout, linear.forward(x)),
/// )?;
/// assert!(block.0.weight.grad(&y.sum().backward()).is_some());
/// # Ok::<(), burn_lean::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Recompute {
    has_only_lean_dropout: bool,
}

/// What a segment needs to draw the same numbers again.
pub(super) struct Draws {
    device: Device,
    seed: Option<Seed>,
    keys: Keys,
}

impl Recompute {
    /// The default, which repeats random numbers from any source. For that a segment reads a seed from the device twice,
    /// and on a GPU each read waits for all the work before it.
    pub fn new() -> Self {
        Self::default()
    }

    /// States that the segment gets no random numbers but those of [`dropout`](crate::dropout()) and
    /// [`Attention`](crate::Attention). A GPU is then neither read nor reseeded.
    ///
    /// Burn's own `Dropout` or `Tensor::random` in such a segment would draw other numbers in the backward pass, and
    /// the gradients would be wrong.
    pub fn only_lean_dropout(self) -> Self {
        Self { has_only_lean_dropout: true }
    }

    /// Whether the segment needs a seed, given its inputs and weights.
    pub(super) fn reseeds(&self, device: &Device, tensors: &[Raw]) -> bool {
        const KEYED: Kernels = Kernels::cpu_and_gpu("a recomputed segment's dropout");
        let dtypes = tensors.iter().map(|raw| any_rank(raw.clone()).dtype());
        let mut dtypes = dtypes.chain([device.settings().float_dtype.into()]);
        !self.has_only_lean_dropout
            || dtypes.any(|dtype| select(&KEYED, Call::on(device, dtype)) != Implementation::Gpu)
    }
}

impl Draws {
    pub fn first_pass<T>(device: &Device, reseeds: bool, work: impl FnOnce() -> T) -> (T, Self) {
        let seed = reseeds.then(|| Seed::begin(device));
        let (output, keys) = Keys::record(work);
        (output, Self { device: device.clone(), seed, keys })
    }

    pub fn again<T>(self, work: impl FnOnce() -> T) -> T {
        let work = || self.keys.replay(work);
        match self.seed {
            Some(seed) => seed.again(&self.device, work),
            None => work(),
        }
    }
}
