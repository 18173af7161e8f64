use crate::cli::ImportArgs;
use crate::engine::importer::Importer;
use crate::engine::{Backend, Options, Purpose};
use crate::exchange::{ExchangeOrder, Store};
use crate::input_shape::with_one_batch;
use crate::stamp::Stamp;
use crate::verify::{Candidate, Check, Verification};
use crate::views::{self, print, progress::tell};
use crate::{Exit, shell};
use anyhow::{Context, Result, bail};
use burn_meter::{RunRow, Status, events::Failure, rows::scrub};
use burn_repro_model::{Job, Settings, text::count};
use burn_repro_scenarios::Scenario;
use serde_json::json;
use std::cell::RefCell;
use std::path::Path;
use std::time::Duration;

const STAMP: Stamp = Stamp("Imported");
const ORIGINAL: Candidate =
    Candidate { backend: Backend::Pytorch, variant: "original", is_plain: false };

pub fn import(args: &ImportArgs) -> Result<Exit> {
    STAMP.check_output(&args.output)?;
    // The keys are checked as a file's are, before Python takes its time.
    let keys = [("loss", &args.loss), ("optimizer", &args.optimizer)].map(|(key, value)| {
        value.as_ref().map_or_else(String::new, |value| format!("{key} = {}\n", json!(value)))
    });
    let trial = format!("{}input = [2, 2]\nlayers = [{{ op = 'relu' }}]", keys.concat());
    let checked = burn_repro_graph::File::parse(&trial)?.resolve(&Settings::default());
    checked.map_err(burn_repro_graph::Error::without_place)?;

    let engine =
        super::engine(Options { python: args.python.clone(), ..Options::unlimited(args.timeout) });
    let mut importer = Importer::start(&engine)?;
    let answer = importer.ask(&json!({
        "source": args.source,
        "title": title(&args.source),
        "inputs": with_one_batch(&args.inputs),
        "loss": args.loss.as_deref().map(usual_spelling),
        "optimizer": args.optimizer,
    }));
    let answer = match answer {
        Ok(answer) => answer,
        Err(Failure { status: Status::Crashed, error }) => bail!(error),
        Err(stopped) => {
            tell(format_args!("error: the import was {}", stopped.error));
            return Ok(Exit::Failed);
        }
    };
    let body = answer["text"].as_str().unwrap_or_default();
    let (text, output) = (STAMP.on(body, ""), args.output.to_string_lossy());
    let scenario = Scenario::parse(&output, &text);
    let (settings, scenario) = scenario
        .and_then(|scenario| Ok((scenario.settings(false, &[])?, scenario)))
        .context("the model's layers do not make a net that can be run")?;
    STAMP.write(&args.output, body)?;
    let notes = answer["notes"].as_array().into_iter().flatten().filter_map(|note| note.as_str());
    notes.for_each(|note| tell(format_args!("note: {note}")));

    let (params, layers) = scenario.model.param_count(&settings).unwrap_or_default();
    let check = args.check.then(|| check(importer, &scenario, &settings)).transpose();
    let check = check.inspect_err(|cause| tell(format_args!("the check failed: {cause:#}")));
    if args.json {
        views::print_json(
            &json!({ "params": params, "layers": layers, "output": output, "notes": answer["notes"], "check": check.as_ref().ok() }),
        );
    } else {
        if let Ok(Some(check)) = &check {
            print(
                views::checks::document(
                    &format!("{output} against {}", args.source),
                    std::slice::from_ref(check),
                )
                .to_terminal(),
            );
        }
        let next = shell::run(&output, "").replacen(" run ", " explain ", 1);
        print(format_args!(
            "Wrote {output}: {} layers and {} trainable parameters, in {}. Next: {next}",
            count(layers as u64),
            count(params),
            scenario.model.precision(&settings)
        ));
    }
    Ok(if check.is_ok_and(|check| check.is_none_or(|check| check.passed)) {
        Exit::Measured
    } else {
        Exit::Failed
    })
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

/// Holds the original against the file's `stock` on flex.
fn check(importer: Importer, scenario: &Scenario, settings: &Settings) -> Result<Check> {
    let (importer, engine) =
        (RefCell::new(importer), super::engine(Options::unlimited(Duration::from_secs(30 * 60))));
    let job = Job::new(Candidate::REFERENCE.variant, settings.clone(), 1, 0);
    let execute = |candidate: Candidate, order: ExchangeOrder| {
        let ask = |request| importer.borrow_mut().ask(&request).map(drop);
        if candidate == ORIGINAL {
            return ask(json!(order));
        }
        let (given, found) = (Store(order.given.clone()), Store(order.found.clone()));
        if given.names().is_ok_and(|names| names.is_empty()) {
            ask(json!({ "prepare": given.0 }))?;
        }
        let purpose = Purpose { exchange: Some(order), ..Default::default() };
        let run =
            engine.measure(scenario, &job, Backend::Flex, purpose, RunRow::default()).finish().run;
        // The optimizer and the norms' momentum are the file's own.
        let not_compared = found
            .names()
            .unwrap_or_default()
            .into_iter()
            .filter(|name| name.starts_with("update.") || name.starts_with("statistic."));
        not_compared.for_each(|name| found.remove(&name));
        Failure::of(&run).map_or(Ok(()), Err)
    };
    let verification = Verification::start(&execute)?;
    Ok(verification.check_all(&[ORIGINAL], None)?.remove(0))
}
