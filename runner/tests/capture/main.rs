//! A user's Burn model becomes a scenario file that has its parameters, its gradients and its peak.

#[path = "../common/mod.rs"]
mod common;
mod image_models;
mod refusals;
mod text_models;

use burn::module::{ModuleVisitor, Param};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_meter::{CountingAllocator, Meter};
use common::Sandbox;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Gives a named size its value.
type Size<'a> = &'a dyn Fn(&str, usize) -> usize;

/// No capture sees it: they try 2 and multiples of the default.
const OTHER_BATCH: usize = 23;

trait Example: Module + 'static {
    type Batch: Clone;
    /// Parts of the file.
    const HAS: &[&str];

    fn new(device: &Device) -> Self;
    fn batch(device: &Device, size: Size) -> Self::Batch;
    fn loss(&self, batch: Self::Batch) -> Tensor<1>;
}

fn normal<const D: usize>(dims: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::random(dims, Distribution::Normal(0.0, 1.0), device)
}

fn integers<const D: usize>(dims: [usize; D], below: usize, device: &Device) -> Tensor<D, Int> {
    Tensor::random(dims, Distribution::Uniform(0.0, below as f64), device)
}

/// A folder with the model in `model.trace`.
fn captured<M: Example>(prepare: fn(M) -> M) -> Sandbox {
    let sandbox = Sandbox::new();
    burn_meter::capture(sandbox.path("model.trace"), |device, sizes| {
        let model = prepare(M::new(device));
        let loss = model.loss(M::batch(device, &|name, default| sizes.get(name, default)));
        (model, loss)
    })
    .unwrap();
    sandbox
}

fn trainable(model: &impl Module) -> usize {
    struct Count(usize);
    impl ModuleVisitor for Count {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0 +=
                usize::from(param.base().is_require_grad()) * param.base().shape().num_elements();
        }
    }
    let mut count = Count(0);
    model.visit(&mut count);
    count.0
}

/// The user's own loop, which stores its row in the working folder.
fn train<M: Example>() {
    let device = Device::flex().autodiff();
    let meter = Meter::new(&device);
    let (mut model, mut optimizer) = (M::new(&device), AdamWConfig::new().init());
    let batch =
        M::batch(&device, &|name, default| if name == "batch" { OTHER_BATCH } else { default });
    for _ in 0..3 {
        model = meter.step(|| {
            let gradients =
                GradientsParams::from_grads(model.loss(batch.clone()).backward(), &model);
            optimizer.step(1e-3, model, gradients)
        });
    }
    meter.save("results", "own").unwrap();
}

/// The counters are the whole process's, so the test runs itself again to train.
fn assert_faithful<M: Example>(test: &str) {
    if std::env::var_os("TRAIN").is_some() {
        return train::<M>();
    }
    let sandbox = captured::<M>(burn_meter::recordable).on_one_thread();
    let imported = sandbox.run("import model.trace --output model.toml --check --json");
    let text = std::fs::read_to_string(sandbox.path("model.toml")).unwrap_or_default();
    println!("{text}");
    assert_eq!(imported.exits(0).json()["params"], trainable(&M::new(&Device::flex().autodiff())));
    M::HAS.iter().for_each(|part| assert!(text.contains(part), "no `{part}`"));

    let mut own = sandbox.program(std::env::current_exe().unwrap());
    own.args([test, "--exact"]).env("TRAIN", "1");
    common::Outcome::from(own.output().unwrap()).exits(0);
    sandbox.run(&format!("run model.toml --set batch={OTHER_BATCH} --steps 3")).exits(0);
    let [own, file] = [0, 1].map(|at| sandbox.records()[at].run.peak_bytes.unwrap() as f64);
    println!("{test}: the file's peak is {:.4} of the program's {own}", file / own);
    assert!((file / own - 1.0).abs() < 0.03);
    sandbox.run("verify model.toml --quick --backends flex").exits(0);
}

macro_rules! examples {
    ($($test:ident: $model:ty,)*) => {
        $(#[test]
        fn $test() {
            assert_faithful::<$model>(stringify!($test));
        })*
    };
}

examples! {
    burns_encoder: text_models::Lm,
    burns_encoder_with_lora: text_models::Adapted,
    burns_decoder: text_models::Translator,
    handwritten_attention: text_models::Handwritten,
    two_lstms: text_models::Recurrent,
    a_bidirectional_lstm_and_a_gru: text_models::Listener,
    a_resnet: image_models::ResNet,
    shared_and_frozen_weights: image_models::Siamese,
    a_unet: image_models::UNet,
    a_vision_transformer: image_models::Vit,
    a_variational_autoencoder: image_models::Vae,
}

#[test]
fn a_batch_norm_needs_no_preparation() {
    let texts =
        [|model| model, burn_meter::recordable].map(|prepare: fn(image_models::ResNet) -> _| {
            let sandbox = captured(prepare);
            sandbox.run("import model.trace --output model.toml --check").exits(0);
            let text = std::fs::read_to_string(sandbox.path("model.toml")).unwrap();
            Vec::from_iter(text.lines().filter(|line| !line.starts_with('#')).map(str::to_owned))
        });
    assert_eq!(texts[0], texts[1]);
}

#[test]
fn a_captured_model_is_planned_for_a_card_shrunk_and_exported() {
    let sandbox = captured::<text_models::Lm>(|model| model);
    sandbox.run("import model.trace --output model.toml").exits(0);
    sandbox
        .run("plan model.toml --backend cuda --budget 12GiB --over batch")
        .exits(0)
        .says("The largest batch for lean is");
    sandbox
        .run("shrink model.toml --while 'peak-ratio>1.3' --backends flex --output small.toml")
        .exits(0);
    sandbox.run("export model.toml --output program").exits(0);
}
