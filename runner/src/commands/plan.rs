use crate::analysis::causes;
use crate::cli::PlanArgs;
use crate::engine::{Backend, Choice, Options, PredictionError, Predictor, dry_run};
use crate::planning::{Forecast, Goal, Plan};
use crate::views::{self, breakdown, budget::Budget, card, document::Document, print};
use crate::{Exit, jobs};
use anyhow::{Context, Result, anyhow, bail};
use burn_meter::ledger::Kind;
use burn_repro_model::{Job, text};
use burn_repro_scenarios::Scenario;
use serde_json::json;
use std::time::Duration;

/// A search makes some dozens of predictions.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(180);

pub fn plan(args: &PlanArgs) -> Result<Exit> {
    let scenario = Scenario::load(&args.scenario)?;
    let backend = args.backend.named().unwrap_or(Backend::built_for());
    let job = jobs::single(&scenario, &args.workload)?;
    let goal = goal(args, &job)?;
    let engine =
        super::engine(Options { device: args.device, ..Options::unlimited(dry_run::TIMEOUT) });
    if args.device.is_some() {
        engine.resolve(Choice::Named(backend), Default::default())?;
    }
    let target = engine
        .target(backend)
        .with_context(|| format!("there are no rules for {backend}; use flex, wgpu or cuda"))?;
    let target = args.budget.map_or(target, |budget| target.with_card_size(budget));
    let is_present = engine.card(backend).is_some();

    let usual_timeout = if goal.is_some() { SEARCH_TIMEOUT } else { Predictor::TIMEOUT };
    let predictor = Predictor {
        timeout: args.timeout.unwrap_or(usual_timeout),
        ..engine.predictor(&scenario, target)
    };
    let Plan { forecast: Forecast { prediction, need }, mut smallest, within } =
        predictor.plan(&job, goal.clone()).map_err(|error| match error {
            PredictionError::TooSlow(_) => anyhow!("{error}; --timeout allows more"),
            _ => error.into(),
        })?;
    let mut warnings = [scenario.model.warnings(&job.settings), prediction.warnings()].concat();
    let shortage = need.as_ref().filter(|_| is_present || goal.is_some()).and_then(card::shortage);
    warnings.extend(shortage.map(|shortage| format!("{} {shortage}", job.variant)));

    let mut caveats =
        Vec::from_iter(target.gpu().map(|gpu| card::assumptions(&gpu.card, is_present)));
    let (job, mut predicted) = (prediction.job, prediction.breakdown);
    if dry_run::is_possible(backend) && !args.by_rules && goal.is_none() {
        caveats.push(match dry_run::peak_difference(&predictor, &job, backend) {
            Ok(difference) => {
                let by_rules = predicted.by_kind.total();
                predicted.by_kind.adjust(difference.into(), &[Kind::Workspace, Kind::Activations]);
                if let Some(need) = smallest.as_mut().filter(|need| need.parts.peak == by_rules) {
                    need.correct_peak(predicted.by_kind.total());
                }
                "The peak is the backend's own count, with its kernels compiled and not run. The \
                 rest comes from rules, which --by-rules uses alone."
                    .to_owned()
            }
            Err(cause) => {
                format!("The peak comes from rules. The backend itself could not be asked: {cause}")
            }
        });
    }
    caveats.retain(|caveat| !caveat.is_empty());

    let dtype = scenario.model.precision(&job.settings);
    let budget = goal.as_ref().zip(within.as_ref());
    let budget =
        budget.map(|(goal, within)| Budget { scenario: &args.scenario, backend, goal, within });
    if args.json {
        let mut object =
            breakdown::json(&predicted, &causes::find(&predicted, None), args.detail.depth);
        let about = json!({
            "scenario": scenario.name,
            "variant": job.variant,
            "backend": backend,
            "settings": job.settings.to_string(),
            "dtype": dtype.to_string(),
            "caveat": caveats.join(" "),
            "warnings": warnings,
            "card_bytes": smallest.as_ref().and_then(|need| need.card_bytes),
            "card": smallest.as_ref().map(card::json),
        });
        about
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| object[key] = value.clone());
        budget.iter().for_each(|budget| object["budget"] = budget.json());
        views::print_json(&object);
        return Ok(Exit::Measured);
    }
    let mut document = Document::default();
    let name = format!("{} {backend}/{}", scenario.name, job.variant);
    document.heading(views::heading(&name, &job.settings.to_string(), dtype));
    if budget.is_none() {
        document.table(breakdown::by_layer(&predicted, args.detail.depth));
    }
    breakdown::by_kind(&mut document, &predicted, None);
    if let Some(need) = &smallest {
        card::smallest(&mut document, need, predicted.by_kind.total());
    }
    if let Some(budget) = budget {
        budget.show(&mut document, job.settings.0.contains_key(&args.over));
    }
    document.list([warnings, caveats].concat());
    print(document.to_terminal());
    Ok(Exit::Measured)
}

fn goal(args: &PlanArgs, job: &Job) -> Result<Option<Goal>> {
    let (key, keys) = (args.over.as_str(), &job.settings.0);
    if key != "batch" && !keys.contains_key(key) {
        bail!("--over: {}", text::unknown("key", key, &Vec::from_iter(keys.keys())));
    }
    Ok(args.budget.map(|bytes| Goal {
        bytes,
        key: key.to_owned(),
        is_quick: args.workload.quick,
        assignments: args.workload.assignments.clone(),
        steps: args.workload.steps,
    }))
}
