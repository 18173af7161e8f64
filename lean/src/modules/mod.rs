//! The lean forms of Burn's own composite modules.

mod feed_forward;
mod recurrent;
mod transformer;

pub use transformer::Masks;

use crate::norm::Norm;
use burn::nn::LayerNorm;
use burn::tensor::Tensor;

/// Runs one of Burn's modules with this crate's ops: `module.forward(x)` becomes `Lean(&module).forward(x)`.
///
/// The module stays as it is. All its settings apply, and so do frozen weights, frozen dropout, LoRA adapters and
/// quantized weights. The gradients are the same, except that dropout draws other masks.
///
/// ```
/// use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
/// use burn::{prelude::*, tensor::Distribution};
/// use burn_lean::{Lean, Masks};
///
/// let device = Device::flex();
/// let encoder = TransformerEncoderConfig::new(16, 64, 4, 2).init(&device);
/// let x = Tensor::random([2, 3, 16], Distribution::Default, &device);
/// let padding = Tensor::<2, Bool>::from_data([[false, false, false], [false, true, true]], &device);
///
/// let burns = encoder.forward(TransformerEncoderInput::new(x.clone()).mask_pad(padding.clone()));
/// let lean = Lean(&encoder).forward(x, Masks::new().pad(padding));
/// assert!(lean.all_close(burns, None, Some(1e-4)));
/// ```
#[derive(Debug)]
pub struct Lean<'a, M>(pub &'a M);

impl Lean<'_, LayerNorm> {
    /// [`Norm::layer`] with the module's own epsilon.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        // The field is private, and only the module's debug text shows it. That text has every digit.
        let text = format!("{:?}", self.0);
        let digits =
            text.rsplit_once("epsilon: ").map(|(_, rest)| rest.trim_end_matches([' ', '}']));
        let epsilon = digits.and_then(|digits| digits.parse().ok());
        Norm::layer(self.0, epsilon.expect("a LayerNorm's debug text ends with its epsilon"))
            .forward(x)
    }
}
