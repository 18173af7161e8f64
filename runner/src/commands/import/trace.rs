//! Imports a Burn model from its trace.

use super::{Converted, check, finish};
use crate::Exit;
use crate::cli::ImportArgs;
use crate::engine::Backend;
use crate::exchange::{ExchangeOrder, Store};
use anyhow::{Context, Result, bail, ensure};
use burn_meter::captured::{ReadError, Trace};
use burn_meter::{Status, events::Failure};
use burn_repro_graph::File;
use burn_repro_import::{Expected, Tensors};
use burn_repro_model::Settings;
use burn_repro_scenarios::Scenario;
use std::io::{self, Read};
use std::path::Path;

const MOST_BYTES: u64 = 1 << 30;
/// A model whose step makes tensors of no more than this is compared with its file even without `--check`.
const QUICK_CHECK_BYTES: usize = 1 << 30;
/// Rounding does not explain an error of this size, even where it flips a ReLU.
const GROSS_ERROR: f64 = 0.1;

/// Whether the source is meant as a trace, by its name or by its first bytes.
pub fn is_trace(source: &str) -> bool {
    let mut start = [0; Trace::MAGIC.len()];
    let starts_like_one =
        std::fs::File::open(source).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == Trace::MAGIC;
    starts_like_one
        || Path::new(source).extension().is_some_and(|own| own.eq_ignore_ascii_case("trace"))
}

fn read(path: &str) -> Result<Trace> {
    let mut file = std::fs::File::open(path)?;
    ensure!(
        file.metadata()?.len() <= MOST_BYTES,
        "it is larger than 1 GiB; capture the model at smaller sizes"
    );
    let mut bytes = Vec::new();
    file.by_ref().take(MOST_BYTES).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() >= Trace::MAGIC.len() || !Trace::MAGIC.starts_with(&bytes),
        ReadError::Damaged
    );
    Ok(Trace::from_bytes(&bytes)?)
}

fn settings(sizes: &[(String, u64)]) -> Settings {
    Settings(sizes.iter().cloned().collect())
}

/// A formula that is wrong at one of the captured sizes must not reach the user.
fn confirm(text: &str, expected: &[Expected]) -> Result<()> {
    let file = File::parse(text)?;
    for Expected { sizes, output, params } in expected {
        let graph =
            file.resolve(&settings(sizes)).map_err(burn_repro_graph::Error::without_place)?.graph;
        let found = (&graph.types[0][graph.output].dims, graph.params());
        ensure!(
            found == (output, *params),
            "at {sizes:?} it has the output and parameters {found:?}, and the model has {:?}",
            (output, params)
        );
    }
    Ok(())
}

struct Folders([Store; 2]);

impl Tensors for Folders {
    fn given(&self, name: &str) -> io::Result<Vec<f32>> {
        self.0[0].read(name)
    }

    fn found(&self, name: &str, dims: &[usize], values: &[f32]) -> io::Result<()> {
        self.0[1].write(name, dims, values)
    }
}

pub fn import(args: &ImportArgs) -> Result<Exit> {
    if args.loss.is_some() || !args.inputs.is_empty() {
        bail!("a trace has its own inputs and loss, so leave --input and --loss out");
    }
    let trace = read(&args.source).with_context(|| args.source.clone())?;
    let imported = burn_repro_import::import(&trace, args.optimizer.as_deref().unwrap_or("adamw"))?;
    confirm(&imported.text, &imported.expected)
        .context("the model's layers do not make a net that can be run")?;

    let run = |order: ExchangeOrder| {
        // A trace has one type of floats. This status tells `verify` that it cannot run in f64.
        if order.in_f64 {
            return Err(Failure::new(Status::Oom, "a trace cannot run in f64"));
        }
        let folders = Folders([order.given, order.found].map(Store));
        imported
            .original
            .replay(&folders)
            .map_err(|cause| Failure::new(Status::Crashed, cause.to_string()))
    };
    let has_gradients = imported.original.has_gradients();
    let original = check::Original {
        candidate: check::original_on(Backend::Flex),
        run: &run,
        prepare: &|_| Ok(()),
        has_gradients,
    };
    let at_recorded_sizes = |defaults: &Settings| {
        Settings(
            defaults.0.clone().into_iter().chain(imported.original.sizes.iter().cloned()).collect(),
        )
    };

    // A `detach` leaves no op in a trace, and shows only in the gradients.
    let mut notes = imported.notes.clone();
    if has_gradients && !args.check && imported.original.bytes() <= QUICK_CHECK_BYTES {
        let scenario = Scenario::parse(&args.output.to_string_lossy(), &imported.text)?;
        let error =
            original.first_error(&scenario, &at_recorded_sizes(&scenario.settings(false, &[])?));
        notes.extend(error.is_ok_and(|error| error > GROSS_ERROR).then(|| {
            "The file's gradients differ from the model's, so its memory may too. If the model calls `detach`, add \
             { op = \"detach\" } there. --check names a tensor that differs."
                .to_owned()
        }));
    }
    let converted = Converted { text: &imported.text, notes };
    finish(args, converted, |scenario, defaults| {
        original.check(scenario, &at_recorded_sizes(defaults))
    })
}
