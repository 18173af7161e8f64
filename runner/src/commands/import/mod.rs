mod check;
mod pytorch;
mod trace;

use crate::cli::ImportArgs;
use crate::stamp::Stamp;
use crate::verify::Check;
use crate::views::{self, print, progress::tell};
use crate::{Exit, shell};
use anyhow::{Context, Result, ensure};
use burn_repro_model::{Settings, text::count};
use burn_repro_scenarios::Scenario;
use serde_json::json;

const STAMP: Stamp = Stamp("Imported");

pub fn import(args: &ImportArgs) -> Result<Exit> {
    STAMP.check_output(&args.output)?;
    // The keys are checked as a file's are, before Python takes its time.
    let keys = [("loss", &args.loss), ("optimizer", &args.optimizer)].map(|(key, value)| {
        value.as_ref().map_or_else(String::new, |value| format!("{key} = {}\n", json!(value)))
    });
    let layers = "[{ op = 'linear', out = 2 }, { op = 'layer_norm' }]";
    let trial = format!("{}{}input = [2, 2]\nlayers = {layers}", keys.concat(), tuning_keys(args));
    let checked = burn_repro_graph::File::parse(&trial)?.resolve(&Settings::default());
    checked.map_err(burn_repro_graph::Error::without_place)?;

    ensure!(
        !args.pretrained || args.source.starts_with("hf:"),
        "--pretrained takes its weights from Hugging Face, so it needs a source like hf:NAME"
    );
    ensure!(
        !args.no_dropout || !trace::is_trace(&args.source),
        "--no-dropout is for PyTorch models; capture the Burn model with a rate of 0"
    );

    if trace::is_trace(&args.source) { trace::import(args) } else { pytorch::import(args) }
}

/// The top-level keys that `--dtype`, `--lora` and `--quantize` stand for.
fn tuning_keys(args: &ImportArgs) -> String {
    let keys = [
        ("dtype", json!(args.dtype)),
        ("lora", json!(args.lora)),
        ("quantize", json!(args.quantize)),
    ];
    keys.into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| format!("{key} = {value}\n"))
        .collect()
}

/// The file with those keys before its `input`.
fn with_tuning(text: &str, args: &ImportArgs) -> String {
    let is_replaced = |line: &&str| {
        args.dtype.is_some() && ["dtype = ", "autocast = "].iter().any(|key| line.starts_with(key))
    };
    let (top, rest) = text.split_at(text.find("\ninput = ").map_or(0, |at| at + 1));
    String::from_iter(top.split_inclusive('\n').filter(|line| !is_replaced(line)))
        + &tuning_keys(args)
        + rest
}

/// A model as the text of a scenario file.
struct Converted<'a> {
    text: &'a str,
    /// Where the file departs from the model.
    notes: Vec<String>,
}

/// Writes the file, runs `check` if that is asked for, and reports both.
fn finish(
    args: &ImportArgs,
    Converted { text: as_built, notes }: Converted,
    check: impl FnOnce(&Scenario, &Settings) -> Result<Check>,
) -> Result<Exit> {
    let body = &with_tuning(as_built, args);
    let (text, output) = (STAMP.on(body, ""), args.output.to_string_lossy());
    let scenario = Scenario::parse(&output, &text);
    let (settings, scenario) = scenario
        .and_then(|scenario| Ok((scenario.settings(false, &[])?, scenario)))
        .context("the model's layers do not make a net that can be run")?;
    STAMP.write(&args.output, body)?;
    notes.iter().for_each(|note| tell(format_args!("note: {note}")));

    let (params, layers) = scenario.model.param_count(&settings).unwrap_or_default();
    // The original has no adapters, so it is held against the file without them.
    let check = args.check.then(|| {
        let scenario = Scenario::parse(&output, as_built)?;
        check(&scenario, &scenario.settings(false, &[])?)
    });
    let check = check.transpose();
    let check = check.inspect_err(|cause| tell(format_args!("the check failed: {cause:#}")));
    if args.json {
        views::print_json(
            &json!({ "params": params, "layers": layers, "output": output, "notes": notes, "check": check.as_ref().ok() }),
        );
    } else {
        if let Ok(Some(check)) = &check {
            print(
                views::checks::document(
                    &format!("{output} against {}", args.source),
                    &[check.clone().into()],
                    &crate::verify::layers::of_file(&scenario, &settings).unwrap_or_default(),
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
