use crate::Exit;
use crate::analysis::{is_own_loop, scenario_of};
use crate::cli::ReportArgs;
use crate::cures::Outlook;
use crate::engine::{Backend, Options, PredictionError, Predictor};
use crate::export::Project;
use crate::output_file::Rewritable;
use crate::views::{self, document::Document, print, progress::tell};
use anyhow::{Result, bail};
use burn_meter::{Record, RunRow, ledger::Breakdown};
use burn_repro_model::{Job, Variant};
use burn_repro_scenarios::Scenario;
use std::cell::Cell;

/// GitHub takes 65,536 characters, and the user has something to add.
const ISSUE_LENGTH: usize = 60_000;
/// Predicting cures takes up to seconds for each run.
const MOST_ADVISED: usize = 2;

pub fn report(args: &ReportArgs) -> Result<Exit> {
    let paths = if args.from.is_empty() { std::slice::from_ref(&args.results) } else { &args.from };
    let history = super::stored(paths)?;
    let chosen = choose(&history, &args.ids)?;
    let advised = Cell::new(0);
    let advise = |document: &mut Document, run: &RunRow, measured: &Breakdown| {
        if let Some(outlook) =
            (advised.replace(advised.get() + 1) < MOST_ADVISED).then(|| outlook(run)).flatten()
        {
            views::cures::show(document, &outlook, &run.scenario, run, measured);
        }
    };
    let document = views::report::document(chosen, &history, &advise, &program, args.detail.depth);
    if let Some(path) = &args.html {
        Rewritable::check(path, "--html", Document::html_opening())?.write(&document.to_html())?;
        tell(format_args!("Wrote {}", path.display()));
    }
    print(document.to_markdown(ISSUE_LENGTH));
    Ok(Exit::Measured)
}

/// `None` where the row is not of a scenario that this version knows.
fn job_of(run: &RunRow, variant: &str) -> Option<(Scenario, Job)> {
    let scenario = scenario_of(run).filter(|_| !is_own_loop(run))?;
    let variant = scenario.variants(&[variant.to_owned()]).ok()?[0].name;
    let job =
        Job::new(variant, scenario.stored_settings(&run.settings).ok()?, run.steps?.max(1), 0);
    Some((scenario, job))
}

fn outlook(run: &RunRow) -> Option<Result<Outlook, PredictionError>> {
    let ((scenario, job), backend) =
        (job_of(run, &run.variant)?, run.backend.parse::<Backend>().ok()?);
    let target = backend.target(None)?;
    let target = run.memory_limit_bytes.map_or(target, |limit| target.with_card_size(limit));
    let engine = super::engine(Options::unlimited(Predictor::TIMEOUT));
    Some(
        engine.predictor(&scenario, target).cures(&job).map(|outlook| outlook.for_run(run, target)),
    )
}

fn program(run: &RunRow) -> Option<Vec<(&'static str, String)>> {
    let (scenario, job) = job_of(run, Variant::STOCK.name)?;
    let mut files = Project::new(&scenario, &job).ok()?.files;
    files.retain(|(name, _)| *name != "rustfmt.toml");
    Some(files)
}

fn choose(history: &[Record], ids: &[String]) -> Result<Vec<Record>> {
    let Some(latest) = history.last().map(|record| &record.run) else { return Ok(Vec::new()) };
    let names =
        |run: &RunRow, id: &String| run.run_id.starts_with(id) || run.invocation_id.starts_with(id);
    if let Some(id) = ids.iter().find(|id| !history.iter().any(|record| names(&record.run, id))) {
        bail!("no stored run has the id `{id}`; the latest is `{}`", latest.run_id);
    }
    let is_chosen = |run: &RunRow| match ids {
        [] if latest.invocation_id.is_empty() => run.run_id == latest.run_id,
        [] => run.invocation_id == latest.invocation_id,
        _ => ids.iter().any(|id| names(run, id)),
    };
    Ok(history.iter().filter(|record| is_chosen(&record.run)).cloned().collect())
}
