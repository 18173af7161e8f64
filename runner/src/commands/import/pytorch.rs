//! Imports a PyTorch model, which Python traces and converts.

use super::{Converted, check, finish};
use crate::Exit;
use crate::cli::ImportArgs;
use crate::engine::Options;
use crate::engine::importer::Importer;
use crate::exchange::Store;
use crate::input_shape::with_one_batch;
use crate::views::progress::tell;
use anyhow::{Result, bail};
use burn_meter::{Status, events::Failure, rows::scrub};
use serde_json::json;
use std::cell::RefCell;
use std::path::Path;

pub fn import(args: &ImportArgs) -> Result<Exit> {
    let engine = crate::commands::engine(Options {
        python: args.python.clone(),
        ..Options::unlimited(args.timeout)
    });
    let mut importer = Importer::start(&engine)?;
    let answer = importer.ask(&json!({
        "source": args.source,
        "title": title(&args.source),
        "inputs": with_one_batch(&args.inputs),
        "loss": args.loss.as_deref().map(usual_spelling),
        "optimizer": args.optimizer,
        "is_pretrained": args.pretrained,
        // Fine-tuning on one card takes one sequence at a time.
        "batch": if args.lora.is_some() { 1 } else { 2 },
        "has_dropout": !args.no_dropout,
    }));
    let answer = match answer {
        Ok(answer) => answer,
        Err(Failure { status: Status::Crashed, error }) => bail!(error),
        Err(stopped) => {
            tell(format_args!("error: the import was {}", stopped.error));
            return Ok(Exit::Failed);
        }
    };
    let notes = serde_json::from_value(answer["notes"].clone()).unwrap_or_default();
    let converted = Converted { text: answer["text"].as_str().unwrap_or_default(), notes };
    let importer = RefCell::new(importer);
    let ask = |request| importer.borrow_mut().ask(&request).map(drop);
    let original = check::Original {
        candidate: check::original_on(crate::engine::Backend::Pytorch),
        run: &|order| ask(json!(order)),
        prepare: &|given: &Store| ask(json!({ "prepare": given.0 })),
        has_gradients: true,
    };
    finish(args, converted, |scenario, settings| original.check(scenario, settings))
}

/// Without the folders of a path.
fn title(source: &str) -> String {
    match source.split_once(':') {
        Some(("hf", name)) if Path::new(name).exists() => {
            let path = std::path::absolute(name).unwrap_or_default();
            // Every model's file is called config.json, and its folder has the model's name.
            let folder = if path.is_file() { path.parent().unwrap_or(&path) } else { &path };
            scrub(&format!("hf:{}", folder.display().to_string().replace(char::is_whitespace, "_")))
        }
        Some(("hf" | "torchvision", _)) => source.to_owned(),
        _ => source.rsplit(['/', '\\']).next().unwrap_or(source).to_owned(),
    }
}

fn usual_spelling(loss: &str) -> &'static str {
    let loss = loss.to_lowercase();
    [("bce", "bce"), ("cross", "cross_entropy"), ("mse", "mse")]
        .iter()
        .find(|(part, _)| loss.contains(part))
        .map_or("mean", |(_, name)| name)
}
