//! Fine-tunes an exported language model's adapters: fine-tune WEIGHTS TOKENS ADAPTERS [STEPS]

use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn_lean::{CrossEntropy, Optimizer};
use reproducer::{model::Net, weights};
use std::error::Error;

const BATCH: usize = 4;
const TOKENS: usize = 64;

fn main() -> Result<(), Box<dyn Error>> {
    let args = Vec::from_iter(std::env::args().skip(1));
    let [checkpoint, text, adapters, rest @ ..] = &args[..] else {
        Err("give WEIGHTS TOKENS ADAPTERS [STEPS]")?
    };
    let steps = rest.first().map_or(Ok(20), |steps| steps.parse())?;
    let tokens: Vec<i64> = std::fs::read_to_string(text)?
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<_, _>>()?;
    // Each row has one more token, since the labels are the inputs moved on by one.
    let batches = tokens.chunks_exact(BATCH * (TOKENS + 1));
    if batches.len() == 0 {
        Err("the text is shorter than one batch")?;
    }

    let device = Device::default().autodiff();
    device.seed(0);
    let mut model = weights::load(Net::new(&device), checkpoint)?;
    let mut optimizer = Optimizer::adamw(0.01);
    for batch in batches.cycle().take(steps) {
        let rows = Tensor::<1, Int>::from_ints(batch, &device).reshape([BATCH, TOKENS + 1]);
        let (head, x) = model.until_head(rows.clone().slice(s![.., ..-1]));
        let loss =
            CrossEntropy::new().forward_with_head(head, x, rows.slice(s![.., 1..]).flatten(0, 1));
        println!("{}", loss.clone().into_scalar::<f32>());
        let gradients = optimizer.backward(loss, &model);
        model = optimizer.step(2e-4, model, gradients);
    }
    model.save_into(
        &mut SafetensorsStore::from_file(adapters).with_regex(r"\.(down|up)\.weight$"),
    )?;
    Ok(())
}
