use crate::analysis::causes;
use crate::backend::Backend;
use crate::cli::PlanArgs;
use crate::views::{self, breakdown, curve::Point, document::Document, print};
use crate::{Exit, Fallible, lab, rehearsal, shell};
use burn_meter::ledger::Kind;
use burn_repro_model::{
    Remedy, Variant,
    text::{self, bytes, count},
};
use burn_repro_plan::budget::{Choice, Search, with_margin};
use burn_repro_scenarios::Scenario;
use serde_json::{Value, json};

const GPU_RULES: &str = "This comes from rules. They leave out autotune and follow fusion only \
    roughly, so leave a quarter more room.";

pub fn plan(args: &PlanArgs) -> Fallible<Exit> {
    burn_meter::events::stop_counting();
    let scenario = Scenario::load(&args.scenario)?;
    // Asking a driver would take longer than the prediction.
    let built_for =
        if Backend::Cuda.check_built(None).is_ok() { Backend::Cuda } else { Backend::Flex };
    let backend = if args.backend == Backend::Auto { built_for } else { args.backend };
    let target = backend
        .target()
        .ok_or_else(|| format!("there are no rules for {backend}; use flex, wgpu or cuda"))?;
    let job = lab::single_job(&scenario, &args.workload)?;
    let prediction = burn_repro_plan::predict_best(&*scenario.model, &job, target)
        .map_err(|error| error.to_string())?;
    let warnings = [scenario.model.warnings(&job.settings), prediction.warnings()].concat();
    let (job, mut predicted) = (prediction.job, prediction.breakdown);
    let asks_backend = rehearsal::is_possible(backend) && !args.by_rules && args.budget.is_none();
    let caveat = match asks_backend.then(|| rehearsal::excess(&scenario, &job, backend, target)) {
        Some(Ok(excess)) => {
            predicted.by_kind.adjust(excess.into(), &[Kind::Workspace, Kind::Activations]);
            "The peak is the backend's own count, with its kernels compiled and not run. The rest \
             comes from rules, which --by-rules uses alone."
                .to_owned()
        }
        Some(Err(cause)) => format!("{GPU_RULES} The backend itself could not be asked: {cause}"),
        None if backend.is_cubecl() => GPU_RULES.to_owned(),
        None => String::new(),
    };

    let mut object = breakdown::json(&predicted, &causes::find(&predicted, None));
    let about = json!({ "scenario": scenario.name, "variant": job.variant, "backend": backend, "settings": job.settings.to_string(), "caveat": caveat, "warnings": warnings });
    about.as_object().into_iter().flatten().for_each(|(key, value)| object[key] = value.clone());
    let mut document = Document::default();
    document.heading(format!("{} {backend}/{} ({})", scenario.name, job.variant, job.settings));
    if args.budget.is_none() {
        document.table(breakdown::by_layer(&predicted));
    }
    breakdown::by_kind(&mut document, &predicted, None);
    if let Some(budget) = args.budget {
        let job = |variant: &str, more: &[String]| {
            let settings = scenario
                .settings(args.workload.quick, &[&args.workload.assignments, more].concat())?;
            Ok(lab::job(&scenario, variant, &settings, &args.workload))
        };
        let search = Search { model: &*scenario.model, job: &job, target, budget };
        object["budget"] = within(&mut document, &search, &scenario, args, backend)?;
    }
    document.list(warnings.into_iter().chain((!caveat.is_empty()).then_some(caveat)).collect());
    if args.json {
        views::print_json(&object)
    } else {
        print(document.to_terminal())
    }
    Ok(Exit::Measured)
}

fn within(
    document: &mut Document,
    search: &Search,
    scenario: &Scenario,
    args: &PlanArgs,
    backend: Backend,
) -> Fallible<Value> {
    let workload = &args.workload;
    document.subheading(format!("Within {}", bytes(search.budget)));
    let key = args.over.as_str();
    let keys = scenario.settings(workload.quick, &workload.assignments)?.0;
    if key != "batch" && !keys.contains_key(key) {
        return Err(format!("--over: {}", text::unknown("key", key, &Vec::from_iter(keys.keys()))));
    }
    let largest = [Variant::STOCK, Variant::LEAN]
        .map(|variant| (variant.name, search.largest(key, variant.name)));
    if keys.contains_key(key) {
        let what = if key == "batch" { key.to_owned() } else { format!("value of `{key}`") };
        let line = |(variant, size): (&str, Option<u64>)| match size {
            Some(size) => format!("The largest {what} for {variant} is {}.", count(size)),
            None => format!("No {what} fits for {variant}."),
        };
        document.list(largest.map(line).to_vec());
    }
    let largest = json!({ largest[0].0: largest[0].1, largest[1].0: largest[1].1 });

    let curve = search.curve()?;
    let Choice { assignments, prediction } = curve.last().ok_or("lean has no setting")?;
    let fits = with_margin(prediction) <= search.budget;
    let curve = Vec::from_iter(curve.iter().map(|Choice { assignments, prediction }| {
        let Remedy { recomputed, extra_work, .. } = scenario.model.remedy(&prediction.job);
        Point {
            set: assignments.join(" "),
            peak_bytes: prediction.peak(),
            extra_work: extra_work.or(recomputed.is_empty().then_some(0.0)),
        }
    }));
    if curve.len() > 1 {
        document.table(views::curve::table(&curve));
    }
    let mut flags = vec!["--variant".to_owned(), Variant::LEAN.name.to_owned()];
    flags.extend(workload.quick.then(|| "--quick".to_owned()));
    flags.extend(
        workload.steps.into_iter().flat_map(|steps| ["--steps".to_owned(), steps.to_string()]),
    );
    flags.extend(
        workload
            .assignments
            .iter()
            .chain(assignments)
            .flat_map(|assignment| ["--set".to_owned(), assignment.clone()]),
    );
    let (peak, breakdown, flags) = (prediction.peak(), &prediction.breakdown, shell::line(flags));
    if fits {
        document.paragraph(format!(
            "At the sizes as given, the quickest that fits should peak at {}:",
            bytes(peak)
        ));
    } else {
        document.paragraph(format!(
            "Nothing fits at the sizes as given. With room for error, the floor is {}.",
            bytes(with_margin(prediction))
        ));
        views::breakdown::by_kind(document, breakdown, None);
    }
    document.code("sh", shell::run(&args.scenario, &format!("--backend {backend} {flags}")));
    Ok(json!({
        "bytes": search.budget,
        "over": key,
        "largest": largest,
        "largest_batch": (key == "batch").then_some(&largest),
        "fits": fits,
        "flags": flags,
        "peak_bytes": peak,
        "needs_bytes": with_margin(prediction),
        "by_kind": breakdown.by_kind,
        "curve": curve,
    }))
}
