use crate::Exit;
use crate::analysis::causes;
use crate::cli::ExplainArgs;
use crate::invocation::{Invocation, Traced};
use crate::jobs;
use crate::output_file::Rewritable;
use crate::views::{self, breakdown, document::Document, print, progress::tell};
use anyhow::Result;
use burn_meter::Status;
use burn_repro_scenarios::Scenario;
use serde_json::json;

pub fn explain(args: &ExplainArgs) -> Result<Exit> {
    let scenario = Scenario::load(&args.scenario)?;
    let job = jobs::single(&scenario, &args.workload)?;
    let check_trace = |path| Rewritable::check(path, "--trace", views::perfetto::OPENING);
    let trace = args.trace.as_deref().map(check_trace).transpose()?;
    let engine = super::engine(&args.machine);
    let backend = engine.resolve(args.backend, scenario.model.precision(&job.settings))?;
    let mut invocation = Invocation::open(&engine, &args.logging)?;
    let Traced { ledger, need } = invocation.trace(&scenario, &job, backend);
    let (Some(record), Some(found)) = (invocation.records.last(), ledger.breakdown()) else {
        let error = invocation.records.last().map_or("", |record| &record.run.error);
        tell(format_args!("There is nothing to explain, since the run allocated nothing: {error}"));
        return Ok(Exit::Failed);
    };
    if let Some(file) = trace {
        file.write(&views::perfetto::trace(&ledger.spans).to_string())?;
    }

    let causes = causes::find(&found, Some(record));
    let run = &record.run;
    // There are no rules for PyTorch, so nothing is predicted for it.
    let outlook = engine.target(backend).map(|target| {
        engine.predictor(&scenario, target).cures(&job).map(|outlook| outlook.for_run(run, target))
    });
    if args.logging.json {
        let mut object = breakdown::json(&found, &causes, args.detail.depth);
        let row = views::json_row(run);
        for key in [
            "run_id",
            "scenario",
            "variant",
            "backend",
            "settings",
            "dtype",
            "status",
            "error",
            "warnings",
            "reserved_bytes",
            "process_bytes",
        ] {
            object[key] = row[key].clone();
        }
        object["card"] = json!(found.card);
        object["pages"] = json!(found.pages);
        object["card_bytes"] = json!(need.and_then(|need| need.card_bytes));
        let known = outlook.as_ref().and_then(|outlook| {
            outlook
                .as_ref()
                .inspect_err(|cause| tell(format_args!("No cure was predicted: {cause}.")))
                .ok()
        });
        object["lean_peak_bytes"] =
            known.filter(|_| !job.is_lean()).map(|known| known.lean_peak_bytes).into();
        object["cures"] = known.map(|known| views::cures::json(known, &found)).into();
        views::print_json(&object);
        return Ok(invocation.exit);
    }
    let mut document = Document::default();
    document
        .heading(views::titled(&format!("{} {}/{}", run.scenario, run.backend, run.variant), run));
    document.table(breakdown::by_layer(&found, args.detail.depth));
    document.list(run.error.lines().chain(run.warnings.lines()).map(str::to_owned).collect());
    breakdown::by_kind(&mut document, &found, Some(record));
    // A card that is full cannot be asked what a cleanup would return.
    if let Some(need) = need.filter(|_| run.status == Status::Oom) {
        document.paragraph("To run to its end, the job is predicted to need this:");
        views::card::parts(&mut document, &need);
    }
    let lean =
        burn_repro_model::Job { variant: burn_repro_model::Variant::LEAN.name.to_owned(), ..job };
    match &outlook {
        Some(outlook) => {
            breakdown::causes(&mut document, &causes);
            views::cures::show(&mut document, outlook, &args.scenario, run, &found);
        }
        None => {
            breakdown::causes_on_pytorch(&mut document, &causes);
            document.paragraph("Cures are predicted only for Burn. This measures `lean`, which uses PyTorch's own tools:");
            document.code(
                "sh",
                crate::shell::run(
                    &args.scenario,
                    &format!("--backend {backend} {}", crate::cures::flags(&scenario, &lean)),
                ),
            );
        }
    }
    print(document.to_terminal());
    Ok(invocation.exit)
}
