//! Burn's feed-forward blocks.

use super::Lean;
use crate::activation::Activation;
use crate::dropout::dropout;
use crate::linear::{Projection, linear};
use burn::nn::SwiGlu;
use burn::nn::activation::Activation as Burns;
use burn::nn::transformer::PositionWiseFeedForward;
use burn::tensor::Tensor;

impl Lean<'_, SwiGlu> {
    /// `silu(linear_inner(x)) · linear_outer(x)`.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        Activation::Silu
            .gate(linear(&self.0.linear_inner, x.clone()), linear(&self.0.linear_outer, x))
    }
}

impl Lean<'_, PositionWiseFeedForward> {
    /// `linear_outer(dropout(activation(linear_inner(x))))`. An activation that [`Activation`] lacks is Burn's own.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        feed_forward(self.0, &self.0.activation, x)
    }
}

/// The activation comes apart because Burn hides it from the module's visitors, although it may have weights.
pub(super) fn feed_forward<const D: usize>(
    block: &PositionWiseFeedForward,
    activation: &Burns,
    x: Tensor<D>,
) -> Tensor<D> {
    let inner = Projection::new(&block.linear_inner);
    let hidden = match (lean_form(activation), activation) {
        (Some(activation), _) => inner.forward_activated(x, activation),
        (None, Burns::SwiGlu(gated)) => Lean(gated).forward(inner.forward(x)),
        (None, other) => other.forward(inner.forward(x)),
    };
    linear(&block.linear_outer, dropout(&block.dropout, hidden))
}

fn lean_form(activation: &Burns) -> Option<Activation> {
    Some(match activation {
        Burns::Gelu(gelu) if gelu.approximate => Activation::GeluTanh,
        Burns::Gelu(_) => Activation::Gelu,
        Burns::Relu(_) => Activation::Relu,
        Burns::Sigmoid(_) => Activation::Sigmoid,
        Burns::Tanh(_) => Activation::Tanh,
        Burns::HardSwish(_) => Activation::HardSwish,
        _ => return None,
    })
}
