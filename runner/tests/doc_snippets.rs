//! Every Rust snippet of the docs, in a setting where it compiles.
#![allow(dead_code, unused_variables, unused_assignments, reason = "the snippets are not run")]

use burn::nn::{BatchNorm, Linear, conv::Conv1d, conv::Conv3d};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use std::path::Path;

type Fallible = Result<(), Box<dyn std::error::Error>>;

#[derive(Module, Debug)]
struct Stage {
    conv: Conv3d,
    norm: BatchNorm,
    temporal: Temporal,
}

#[derive(Module, Debug)]
struct Temporal {
    conv: Conv1d,
    head: Linear,
}

impl Temporal {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        self.head.forward(self.conv.forward(x))
    }

    fn loss(&self, batch: Tensor<3>) -> Tensor<1> {
        self.forward(batch).mean()
    }
}

struct Batch(Tensor<3>);

impl Batch {
    fn loss(&self, model: &Temporal) -> Tensor<1> {
        model.loss(self.0.clone())
    }
}

#[rustfmt::skip]
impl Stage {
    fn block_lean(&self, x: Tensor<5>) -> Tensor<5> {
        let x = burn_lean::Conv::new().workspace(16 << 20).forward(&self.conv, x); // add .timed() to choose by timing
        let x = burn_lean::Fused::new().norm(&self.norm).max_pool([2, 2, 2]).relu().forward(x);
        x.detach()
    }

    fn tutorial_stage(&self, x: Tensor<5>) -> Tensor<5> {
        let x = burn_lean::conv(&self.conv, x);
        let x = burn_lean::Fused::new().norm(&self.norm).relu().forward(x);
        x.detach()
    }

    fn recomputed(&self, block: &Self, mut stacks: Tensor<5>, signals: Tensor<3>) -> Fallible {
        stacks = burn_lean::checkpoint(block, stacks, Stage::block_lean)?;
        let features = burn_lean::chunked(&self.temporal, signals, 512, Temporal::forward)?;
        Ok(())
    }
}

#[rustfmt::skip]
fn giant_filter(mut model: Temporal, signal: Tensor<3>, loss: Tensor<1>, rate: f64) {
    let mut optimizer = burn_lean::Optimizer::adam();
    let logits = burn_lean::conv(&model.conv, signal);
    let gradients = burn_lean::backward(loss, &model);
    model = optimizer.step(rate, model, gradients); // a burn_lean::Optimizer
}

#[rustfmt::skip]
fn clipped(mut model: Temporal, mut optimizer: burn_lean::Optimizer, micro_batches: Vec<Tensor<3>>, count: f64) {
    let mut gradients = burn_lean::Gradients::default();
    for batch in micro_batches {
        gradients.accumulate(model.loss(batch) / count, &model);
    }
    gradients.clip_norm(1.0, &model);
    model = optimizer.step(1e-3, model, gradients);
}

#[rustfmt::skip]
fn captured(build_model: fn(&Device) -> Temporal) -> Fallible {
    burn_meter::capture("model.trace", |device, sizes| {
        let model = build_model(device);
        let batch = Tensor::zeros([sizes.get("batch", 4), 80, sizes.get("frames", 256)], device);
        let loss = model.loss(batch);
        (model, loss)
    })?;
    Ok(())
}

type Population = Vec<(Temporal, burn_lean::Optimizer)>;

#[rustfmt::skip]
fn next_generation(population: &mut Population, new_population: Population, batch: Batch) {
    population.clear(); // before the new one is built
    for (candidate, optimizer) in new_population {
        let loss = batch.loss(&candidate); // forward and backward together
        let gradients = burn_lean::backward(loss, &candidate);
        // …
    }
}

#[rustfmt::skip]
fn metered_loop(
    device: Device,
    build_model: fn(&Device) -> Temporal,
    batches: Vec<Tensor<3>>,
    mut optimizer: ModuleOptimizer,
) -> Fallible {
    #[global_allocator] // needed on the CPU only
    static ALLOCATOR: burn_meter::CountingAllocator = burn_meter::CountingAllocator;

    let meter = burn_meter::Meter::builder(&device).results("results").start()?;
    let mut model = build_model(&device); // after the meter, so that it is counted
    for batch in batches {
        // The optimizer takes the model by value, so the step hands the new one back.
        model = meter.step(|| {
            let gradients = GradientsParams::from_grads(model.loss(batch).backward(), &model);
            optimizer.step(1e-3, model, gradients)
        });
    }
    println!("{}", meter.summary());
    Ok(())
}

#[test]
fn each_snippet_of_the_docs_is_compiled() {
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let compiled = words(concat!(
        include_str!("doc_snippets.rs"),
        include_str!("../../meter/examples/learner.rs"),
        include_str!("../../meter/examples/porting.rs")
    ));
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs");
    let pages =
        [docs.join("problems"), docs].into_iter().flat_map(|folder| folder.read_dir().unwrap());
    // The example report shows an exported program, which `just export-check` builds.
    let is_checked = |path: &std::path::PathBuf| {
        path.extension().is_some_and(|kind| kind == "md") && !path.ends_with("example-report.md")
    };
    let mut count = 0;
    for page in pages.map(|entry| entry.unwrap().path()).filter(is_checked) {
        for rest in std::fs::read_to_string(&page).unwrap().split("```rust").skip(1) {
            let snippet = rest.split("```").next().unwrap();
            assert!(compiled.contains(&words(snippet)), "in {}:{snippet}", page.display());
            count += 1;
        }
    }
    assert!(count > 5);
}
