//! The steps of `docs/porting.md`: a language model on Burn's `TransformerEncoder`, and its peak after each change.
//!
//! `cargo run --release --example porting`

use burn::nn::loss::{CrossEntropyLoss, CrossEntropyLossConfig};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_lean::{CrossEntropy, Lean, Masks};
use burn_meter::Meter;
use std::time::Instant;

#[global_allocator]
static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;

const VOCABULARY: usize = 8000;
const WIDTH: usize = 256;
const STEPS: u32 = 4;

/// Each includes the changes before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Change {
    None,
    Encoder,
    Loss,
    Recomputation,
    Optimizer,
}

#[derive(Module, Debug)]
struct Lm {
    words: Embedding,
    encoder: TransformerEncoder,
    head: Linear,
    criterion: CrossEntropyLoss,
}

impl Lm {
    fn new(dropout: f64, device: &Device) -> Self {
        Self {
            words: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            encoder: TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 4, 4)
                .with_dropout(dropout)
                .init(device),
            head: LinearConfig::new(WIDTH, VOCABULARY).init(device),
            criterion: CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![0])).init(device),
        }
    }

    #[rustfmt::skip]
    #[expect(clippy::let_and_return, reason = "the page shows each line as a statement")]
    fn loss(&self, tokens: Tensor<2, Int>, targets: Tensor<1, Int>, change: Change) -> Tensor<1> {
        let (padding, x) = (tokens.clone().equal_elem(0), self.words.forward(tokens));
        let x = match change {
            Change::None => {
                let x = self.encoder.forward(TransformerEncoderInput::new(x).mask_pad(padding));
                x
            }
            Change::Recomputation | Change::Optimizer => {
                let x = Lean(&self.encoder).forward_checkpointed(x, Masks::new().pad(padding));
                x
            }
            _ => {
                let x = Lean(&self.encoder).forward(x, Masks::new().pad(padding));
                x
            }
        };
        if change < Change::Loss {
            self.criterion.forward(self.head.forward(x).flatten(0, 1), targets)
        } else {
            CrossEntropy::from(&self.criterion).forward_with_head(&self.head, x, targets)
        }
    }
}

/// Four sequences of 256 tokens, of which two end in padding.
fn batch(device: &Device) -> (Tensor<2, Int>, Tensor<1, Int>) {
    let text =
        Tensor::<2, Int>::random([4, 257], Distribution::Uniform(1.0, VOCABULARY as f64), device);
    let text = text.slice_fill(s![2.., 160..], 0);
    (text.clone().slice(s![.., ..-1]), text.slice(s![.., 1..]).flatten(0, 1))
}

#[rustfmt::skip]
fn train(change: Change, meter: &Meter, device: &Device) {
    let (mut model, (tokens, targets)) = (meter.model(Lm::new(0.1, device)), batch(device));
    let loss = |model: &Lm| model.loss(tokens.clone(), targets.clone(), change);
    if change < Change::Optimizer {
        let mut optimizer = AdamWConfig::new().with_weight_decay(0.01).init();
        for _ in 0..STEPS {
            model = meter.step(|| {
                let loss = loss(&model);
                let gradients = GradientsParams::from_grads(loss.backward(), &model);
                optimizer.step(1e-3, model, gradients)
            });
        }
    } else {
        let mut optimizer = burn_lean::Optimizer::adamw(0.01).with_epsilon(1e-5);
        for _ in 0..STEPS {
            model = meter.step(|| {
                let loss = loss(&model);
                let gradients = optimizer.backward(loss, &model);
                optimizer.step(1e-3, model, gradients)
            });
        }
    }
}

fn main() {
    let device = Device::flex().autodiff();
    for change in
        [Change::None, Change::Encoder, Change::Loss, Change::Recomputation, Change::Optimizer]
    {
        let (meter, start) = (Meter::new(&device), Instant::now());
        train(change, &meter, &device);
        let peak = meter.record("lm").run.peak_bytes.expect("the allocator counts");
        println!(
            "{change:?}: {} MiB, {:.2?} a step",
            peak.div_ceil(1 << 20),
            start.elapsed() / STEPS
        );
    }
}

#[test]
fn no_change_moves_a_gradient() {
    use burn::module::{ModuleVisitor, Param};
    struct Flat(burn::tensor::Gradients, Vec<Tensor<1>>);
    impl ModuleVisitor for Flat {
        fn visit_float<const D: usize>(&mut self, weight: &Param<Tensor<D>>) {
            self.1.push(weight.grad(&self.0).unwrap().reshape([-1]));
        }
    }
    let device = Device::flex().autodiff();
    let (model, (tokens, targets)) = (Lm::new(0.0, &device), batch(&device));
    let gradients = |change| {
        let mut flat =
            Flat(model.loss(tokens.clone(), targets.clone(), change).backward(), Vec::new());
        model.visit(&mut flat);
        flat.1
    };
    let (expected, norm) =
        (gradients(Change::None), |own: Tensor<1>| own.square().sum().sqrt().into_scalar::<f32>());
    for change in [Change::Loss, Change::Recomputation] {
        // The gradient of a key's bias is 0 but for rounding.
        let errors = gradients(change).into_iter().zip(&expected).map(|(found, expected)| {
            norm(found - expected.clone()) / norm(expected.clone()).max(1e-4)
        });
        let worst = errors.fold(0.0, f32::max);
        println!("{change:?}: {worst:e}");
        assert!(worst < 1e-5);
    }
}
