//! Burn's attention module, and the encoder and decoder that are built on it.

use super::Lean;
use super::feed_forward::feed_forward;
use crate::attention::Attention;
use crate::dropout::dropout;
use crate::linear::linear;
use crate::recompute::Recompute;
use burn::module::Module;
use burn::nn::attention::MultiHeadAttention;
use burn::nn::transformer::{
    PositionWiseFeedForward, TransformerDecoder, TransformerDecoderLayer, TransformerEncoder,
    TransformerEncoderLayer,
};
use burn::nn::{Dropout, LayerNorm};
use burn::tensor::{Bool, Tensor};

/// The keys that attention must not see. Burn's input types keep their fields private, so this takes their place.
/// [`Lean`] has an example.
#[derive(Clone, Debug, Default)]
pub struct Masks {
    pad: Option<Tensor<2, Bool>>,
    attn: Option<Tensor<3, Bool>>,
    is_causal: bool,
}

impl Masks {
    /// Every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Burn's `mask_pad`: `[batch, keys]`, and true at padding. It takes an `Option` too.
    pub fn pad(self, mask: impl Into<Option<Tensor<2, Bool>>>) -> Self {
        Self { pad: mask.into(), ..self }
    }

    /// Burn's `mask_attn`: `[batch, queries, keys]`, and true where a query must not see a key. It takes an `Option` too.
    pub fn attn(self, mask: impl Into<Option<Tensor<3, Bool>>>) -> Self {
        Self { attn: mask.into(), ..self }
    }

    /// What `generate_autoregressive_mask` hides, with no mask in memory and half the work.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }
}

impl Lean<'_, MultiHeadAttention> {
    /// The `context` of Burn's output. The attention weights never exist as a whole, so they are not returned.
    ///
    /// # Shapes
    ///
    /// - query and output: `[batch, queries, d_model]`
    /// - key and value: `[batch, keys, d_model]`
    ///
    /// # Panics
    ///
    /// If the shapes do not fit each other, the masks or the module.
    pub fn forward(
        &self,
        query: Tensor<3>,
        key: Tensor<3>,
        value: Tensor<3>,
        masks: Masks,
    ) -> Tensor<3> {
        let module = self.0;
        let pad = masks.pad.map(|mask| mask.unsqueeze_dims::<4>(&[1, 2]));
        let hidden = pad.into_iter().chain(masks.attn.map(|mask| mask.unsqueeze_dim(1)));
        let mut attention = hidden.fold(Attention::new(), Attention::mask);
        if masks.is_causal {
            attention = attention.causal();
        }
        if module.quiet_softmax {
            attention = attention.quiet_softmax();
        }
        let context = attention.dropout(&module.dropout).fill(module.min_float).forward_joined(
            module.n_heads,
            linear(&module.query, query),
            linear(&module.key, key),
            linear(&module.value, value),
        );
        linear(&module.output, context)
    }
}

/// The parts of a layer: a block, with the dropout, the residual connection and the norm around it.
struct Sublayers<'a> {
    dropout: &'a Dropout,
    is_norm_first: bool,
    is_recomputed: bool,
}

/// A sublayer's input, and for cross-attention the encoder's output.
type Inputs = (Tensor<3>, Option<Tensor<3>>);

impl Sublayers<'_> {
    fn run<M: Module + 'static>(
        &self,
        block: M,
        norm: &LayerNorm,
        inputs: Inputs,
        forward: impl Fn(&M, Inputs) -> Tensor<3> + Send + 'static,
    ) -> Tensor<3> {
        let is_norm_first = self.is_norm_first;
        let sublayer = move |(block, norm, residual_dropout): &(M, LayerNorm, Dropout),
                             (x, memory): Inputs| {
            let input = if is_norm_first { Lean(norm).forward(x.clone()) } else { x.clone() };
            let sum = dropout(residual_dropout, forward(block, (input, memory))) + x;
            if is_norm_first { sum } else { Lean(norm).forward(sum) }
        };
        let modules = (block, norm.clone(), self.dropout.clone());
        if !self.is_recomputed {
            return sublayer(&modules, inputs);
        }
        let output = Recompute::new().only_lean_dropout().checkpoint(&modules, inputs, sublayer);
        output.expect("the closure captures only masks")
    }

    fn attention(
        &self,
        module: &MultiHeadAttention,
        norm: &LayerNorm,
        inputs: Inputs,
        masks: &Masks,
    ) -> Tensor<3> {
        let masks = masks.clone();
        self.run(module.clone(), norm, inputs, move |module, (x, memory)| {
            let keys = memory.unwrap_or_else(|| x.clone());
            Lean(module).forward(x, keys.clone(), keys, masks.clone())
        })
    }

    fn feed_forward(
        &self,
        block: &PositionWiseFeedForward,
        norm: &LayerNorm,
        x: Tensor<3>,
    ) -> Tensor<3> {
        let block = (block.clone(), block.activation.clone());
        self.run(block, norm, (x, None), |(block, activation), (x, _)| {
            feed_forward(block, activation, x)
        })
    }
}

fn encode(
    layer: &TransformerEncoderLayer,
    x: Tensor<3>,
    masks: &Masks,
    is_recomputed: bool,
) -> Tensor<3> {
    let sublayers =
        Sublayers { dropout: &layer.dropout, is_norm_first: layer.norm_first, is_recomputed };
    // Burn numbers the norms by their places in a layer that normalises last.
    let mut norms = [&layer.norm_1, &layer.norm_2];
    norms.rotate_right(layer.norm_first.into());
    let x = sublayers.attention(&layer.mha, norms[0], (x, None), masks);
    sublayers.feed_forward(&layer.pwff, norms[1], x)
}

fn decode(
    layer: &TransformerDecoderLayer,
    (x, masks): (Tensor<3>, &Masks),
    (memory, memory_masks): (&Tensor<3>, &Masks),
    is_recomputed: bool,
) -> Tensor<3> {
    let sublayers =
        Sublayers { dropout: &layer.dropout, is_norm_first: layer.norm_first, is_recomputed };
    let mut norms = [&layer.norm_1, &layer.norm_2, &layer.norm_3];
    norms.rotate_right(layer.norm_first.into());
    let x = sublayers.attention(&layer.self_attn, norms[0], (x, None), masks);
    let x =
        sublayers.attention(&layer.cross_attn, norms[1], (x, Some(memory.clone())), memory_masks);
    sublayers.feed_forward(&layer.pwff, norms[2], x)
}

/// A stack and a single layer have the same two methods.
macro_rules! methods {
    ($encoder:ty, $decoder:ty, |$module:ident| $layers:expr) => {
        impl Lean<'_, $encoder> {
            /// The module's output for `x`, both `[batch, tokens, d_model]`.
            pub fn forward(&self, x: Tensor<3>, masks: Masks) -> Tensor<3> {
                let $module = self.0;
                $layers.fold(x, |x, layer| encode(layer, x, &masks, false))
            }

            /// [`Self::forward`] that saves only the input of each attention and feed-forward block, and runs the block
            /// again in the backward pass. That takes about a third more time.
            pub fn forward_checkpointed(&self, x: Tensor<3>, masks: Masks) -> Tensor<3> {
                let $module = self.0;
                $layers.fold(x, |x, layer| encode(layer, x, &masks, true))
            }
        }

        impl Lean<'_, $decoder> {
            /// The module's output for `target`, both `[batch, tokens, d_model]`. `memory` is the encoder's output.
            pub fn forward(
                &self,
                target: Tensor<3>,
                target_masks: Masks,
                memory: Tensor<3>,
                memory_masks: Masks,
            ) -> Tensor<3> {
                let $module = self.0;
                $layers.fold(target, |x, layer| {
                    decode(layer, (x, &target_masks), (&memory, &memory_masks), false)
                })
            }

            /// [`Self::forward`] that saves only the input of each attention and feed-forward block, and runs the block
            /// again in the backward pass. That takes about a third more time.
            pub fn forward_checkpointed(
                &self,
                target: Tensor<3>,
                target_masks: Masks,
                memory: Tensor<3>,
                memory_masks: Masks,
            ) -> Tensor<3> {
                let $module = self.0;
                $layers.fold(target, |x, layer| {
                    decode(layer, (x, &target_masks), (&memory, &memory_masks), true)
                })
            }
        }
    };
}
methods!(TransformerEncoder, TransformerDecoder, |stack| stack.layers.iter());
methods!(TransformerEncoderLayer, TransformerDecoderLayer, |layer| std::iter::once(layer));
