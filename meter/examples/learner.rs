//! Trains a small language model with `Learner`, the meter and the cures.
//!
//! `cargo run --release -p burn-meter --features train --example learner FOLDER EPOCHS [RESUMED_EPOCH]`

use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::optim::{ModuleOptimizer, grad_clipping::GradientClipping};
use burn::prelude::*;
use burn::tensor::activation::log_softmax;
use burn::train::metric::{Adaptor, LossInput, LossMetric};
use burn::train::{InferenceStep, ItemLazy, Learner, SupervisedTraining, TrainOutput, TrainStep};
use burn_meter::{Meter, train::Metered};
use std::path::Path;
use std::sync::Arc;

#[global_allocator]
static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;

const TOKENS: usize = 64;
const WIDTH: usize = 64;
const BATCH: usize = 16;

/// Predicts the next byte.
#[derive(Module, Debug)]
struct Model {
    bytes: Embedding,
    positions: Embedding,
    blocks: Vec<TransformerEncoder>,
    head: Linear,
}

impl Model {
    fn new(device: &Device) -> Self {
        let block = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 4, 1)
            .with_dropout(0.0)
            .with_norm_first(true);
        Self {
            bytes: EmbeddingConfig::new(256, WIDTH).init(device),
            positions: EmbeddingConfig::new(TOKENS, WIDTH).init(device),
            blocks: (0..3).map(|_| block.init(device)).collect(),
            head: LinearConfig::new(WIDTH, 256).init(device),
        }
    }

    fn loss(&self, text: Tensor<2, Int>) -> Loss {
        let ([batch, _], device) = (text.dims(), text.device());
        let (input, next) = (text.clone().narrow(1, 0, TOKENS), text.narrow(1, 1, TOKENS));
        let positions = Tensor::arange(0..TOKENS as i64, &device).unsqueeze();
        let mut x = self.bytes.forward(input) + self.positions.forward(positions);
        let mask = generate_autoregressive_mask(batch, TOKENS, &device);
        for block in &self.blocks {
            let forward = |block: &TransformerEncoder, (x, mask)| {
                block.forward(TransformerEncoderInput::new(x).mask_attn(mask))
            };
            x = burn_lean::checkpoint(block, (x, mask.clone()), forward)
                .expect("a block has all its weights");
        }
        // The logits of two samples at a time.
        let surprise = burn_lean::chunked(&self.head, (x, next), 2, |head, (x, next)| {
            -log_softmax(head.forward(x), 2).gather(2, next.unsqueeze_dim(2))
        });
        Loss(surprise.expect("the head treats each sample by itself").mean())
    }
}

struct Loss(Tensor<1>);

impl ItemLazy for Loss {
    fn sync(self) -> Result<Self, burn::tensor::ExecutionError> {
        Ok(Self(self.0.inner()))
    }
}

impl Adaptor<LossInput> for Loss {
    fn adapt(&self) -> LossInput {
        LossInput::new(self.0.clone())
    }
}

impl TrainStep for Model {
    type Input = Tensor<2, Int>;
    type Output = Loss;

    fn step(&self, text: Tensor<2, Int>) -> TrainOutput<Loss> {
        let loss = self.loss(text);
        TrainOutput::new(self, loss.0.backward(), loss)
    }
}

impl InferenceStep for Model {
    type Input = Tensor<2, Int>;
    type Output = Loss;

    fn step(&self, text: Tensor<2, Int>) -> Loss {
        self.loss(text)
    }
}

struct Stack;

impl Batcher<Vec<u8>, Tensor<2, Int>> for Stack {
    fn batch(&self, passages: Vec<Vec<u8>>, device: &Device) -> Tensor<2, Int> {
        Tensor::from_data(TensorData::new(passages.concat(), [passages.len(), TOKENS + 1]), device)
    }
}

fn train(
    folder: &Path,
    epochs: usize,
    resumed: Option<usize>,
) -> Result<Model, Box<dyn std::error::Error>> {
    let device = Device::flex().autodiff();
    device.seed(0);
    let meter = Meter::builder(&device)
        .name("bytes")
        .variant("lean")
        .setting("batch", BATCH)
        .results(folder.join("results"));
    let meter = Arc::new(meter.start()?);
    let model = Metered::new(meter.clone(), Model::new(&device));

    // It learns its own source.
    let passages =
        Vec::from_iter(include_bytes!("learner.rs").chunks_exact(TOKENS + 1).map(<[u8]>::to_vec));
    let (held_out, seen) = passages.split_at(BATCH);
    let [seen, held_out] = [seen, held_out].map(|part| {
        DataLoaderBuilder::new(Stack).batch_size(BATCH).build(InMemDataset::new(part.to_vec()))
    });
    let mut training = SupervisedTraining::new(folder, seen, held_out)
        .metric_train_numeric(model.peak_memory())
        .metric_train_numeric(LossMetric::new())
        .metric_valid_numeric(LossMetric::new())
        .with_default_checkpointers()
        .num_epochs(epochs);
    if let Some(epoch) = resumed {
        training = training.checkpoint(epoch);
    }
    let optimizer = ModuleOptimizer::from(burn_lean::Optimizer::adamw(0.01).per_tensor())
        .with_grad_clipping(GradientClipping::Norm(1.0));
    let schedule = CosineAnnealingLrSchedulerConfig::new(3e-3, 200).init()?;
    let result = training.launch(Learner::new(model, optimizer, schedule));
    println!("{}", meter.summary());
    result.error.map_or(Ok(result.model.into_inner()), |error| Err(error.into()))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args = Vec::from_iter(std::env::args().skip(1));
    let [folder, epochs, resumed @ ..] = &args[..] else {
        return Err("give FOLDER EPOCHS [RESUMED_EPOCH]".into());
    };
    train(
        Path::new(folder),
        epochs.parse()?,
        resumed.first().map(|epoch| epoch.parse()).transpose()?,
    )
    .map(drop)
}

#[test]
fn stopped_and_resumed_it_gives_the_weights_of_an_unbroken_run() {
    struct Values(Vec<f32>);
    impl burn::module::ModuleVisitor for Values {
        fn visit_float<const D: usize>(&mut self, param: &burn::module::Param<Tensor<D>>) {
            self.0.extend(param.val().try_into_vec_as::<f32>().unwrap());
        }
    }
    let weights = |folder: &Path, epochs, resumed| {
        let mut values = Values(Vec::new());
        train(folder, epochs, resumed).unwrap().visit(&mut values);
        values.0
    };
    let [whole, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (unbroken, halfway) = (weights(whole.path(), 4, None), weights(broken.path(), 2, None));
    assert!(weights(broken.path(), 4, Some(2)) == unbroken && halfway != unbroken);

    let run = burn_meter::read(whole.path().join("results")).unwrap().remove(0).run;
    let logged =
        std::fs::read_to_string(whole.path().join("train/epoch-4/Peak_Memory.log")).unwrap();
    let shown: f64 = logged.split(',').next().unwrap().parse().unwrap();
    assert!(
        (shown * 1048576.0 / run.peak_bytes.unwrap() as f64 - 1.0).abs() < 0.1,
        "{shown} MiB for {run:?}"
    );
}
