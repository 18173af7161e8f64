//! Clipping by the global norm, and accumulation over micro-batches.

use crate::common::*;
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_lean::{Gradients, Optimizer};

/// Large enough for its table's gradient to be left to the optimizer. Its norm runs Burn's own op.
#[derive(Module, Debug)]
struct Net {
    table: Embedding,
    norm: LayerNorm,
    head: Linear,
}

impl Net {
    fn new(device: &Device) -> Self {
        perturbed(Self {
            table: EmbeddingConfig::new(9000, 32).init(device),
            norm: LayerNormConfig::new(32).init(device),
            head: LinearConfig::new(32, 7).init(device),
        })
    }

    fn loss(&self, tokens: Tensor<2, Int>) -> Tensor<1> {
        let hidden = self.norm.forward(burn_lean::embedding(&self.table, tokens));
        burn_lean::linear(&self.head, hidden).square().sum()
    }

    fn burns_gradients(&self, tokens: Tensor<2, Int>) -> Vec<f32> {
        let loss = self.head.forward(self.norm.forward(self.table.forward(tokens))).square().sum();
        let gradients = loss.backward();
        weights(self).iter().flat_map(|weight| weight(&gradients)).collect()
    }

    fn values(&self) -> Vec<f32> {
        let vectors =
            [Some(&self.norm.gamma), self.norm.beta.as_ref()].map(|own| values(own.unwrap().val()));
        let head = [values(self.head.weight.val()), values(self.head.bias.as_ref().unwrap().val())];
        [values(self.table.weight.val()), vectors.concat(), head.concat()].concat()
    }

    /// The gradients as plain SGD applies them.
    fn applied(self, gradients: Gradients) -> Vec<f32> {
        let before = self.values();
        let after = Optimizer::sgd(0.0).step(1.0, self, gradients).values();
        before.iter().zip(after).map(|(before, after)| before - after).collect()
    }
}

#[test]
fn clipping_scales_all_gradients_by_their_joint_norm() {
    for_each_case(6, |rng, device| {
        let (net, tokens) = (Net::new(device), labels([4, 6], 9000, device));
        let expected = net.burns_gradients(tokens.clone());
        let norm = expected.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt();
        let share = if rng.u8(..3) == 0 { 2.0 } else { 0.5_f32 };
        let mut gradients = burn_lean::backward(net.loss(tokens), &net);
        assert_close(
            &values(gradients.clip_norm(norm * f64::from(share), &net)),
            &[norm as f32],
            "the norm",
        );
        let clipped = Vec::from_iter(expected.iter().map(|value| value * share.min(1.0)));
        assert_close(&net.applied(gradients), &clipped, "the update");
    });
}

#[test]
fn accumulated_micro_batches_give_the_whole_batchs_gradients() {
    for_each_case(4, |rng, device| {
        let (net, tokens) = (Net::new(device), labels([6, 5], 9000, device));
        let (expected, mut parts) = (net.burns_gradients(tokens.clone()), tokens.chunk(3, 0));
        let mut gradients = match rng.bool() {
            true => burn_lean::backward(net.loss(parts.remove(0)), &net),
            false => Gradients::default(),
        };
        parts.into_iter().for_each(|part| gradients.accumulate(net.loss(part), &net));
        assert_close(&net.applied(gradients), &expected, "the update");
    });
}
