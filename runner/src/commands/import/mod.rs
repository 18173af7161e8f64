mod check;
mod pytorch;
mod trace;

use crate::cli::ImportArgs;
use crate::stamp::Stamp;
use crate::verify::Check;
use crate::views::{self, print, progress::tell};
use crate::{Exit, shell};
use anyhow::{Context, Result};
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
    let trial = format!("{}input = [2, 2]\nlayers = [{{ op = 'relu' }}]", keys.concat());
    let checked = burn_repro_graph::File::parse(&trial)?.resolve(&Settings::default());
    checked.map_err(burn_repro_graph::Error::without_place)?;

    if trace::is_trace(&args.source) { trace::import(args) } else { pytorch::import(args) }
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
    Converted { text: body, notes }: Converted,
    check: impl FnOnce(&Scenario, &Settings) -> Result<Check>,
) -> Result<Exit> {
    let (text, output) = (STAMP.on(body, ""), args.output.to_string_lossy());
    let scenario = Scenario::parse(&output, &text);
    let (settings, scenario) = scenario
        .and_then(|scenario| Ok((scenario.settings(false, &[])?, scenario)))
        .context("the model's layers do not make a net that can be run")?;
    STAMP.write(&args.output, body)?;
    notes.iter().for_each(|note| tell(format_args!("note: {note}")));

    let (params, layers) = scenario.model.param_count(&settings).unwrap_or_default();
    let check = args.check.then(|| check(&scenario, &settings)).transpose();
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
