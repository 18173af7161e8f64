use crate::analysis::causes;
use crate::cli::ExplainArgs;
use crate::cures::Outlook;
use crate::lab::{self, Lab};
use crate::machine::ask;
use crate::views::{self, breakdown, document::Document, print, progress::tell};
use crate::worker::Topic;
use crate::{Exit, Fallible};
use burn_repro_scenarios::Scenario;

pub fn explain(args: &ExplainArgs) -> Fallible<Exit> {
    let scenario = Scenario::load(&args.scenario)?;
    let job = lab::single_job(&scenario, &args.workload)?;
    if args.backend.is_pytorch() {
        return Err("explain traces Burn's layers; use --backend flex, wgpu or cuda".into());
    }
    let unwritable = |path: &std::path::Path, error: std::io::Error| {
        format!("--trace {}: {error}", path.display())
    };
    if let Some(path) = &args.trace {
        super::check_output(path, "--trace")?;
    }
    let backend = args.machine.resolve(args.backend, scenario.model.precision(&job.settings))?;
    let mut lab = Lab::open(&args.machine, &args.logging)?;
    let ledger = lab.trace(&scenario, &job, backend);
    let (Some(record), Some(found)) = (lab.records.last(), ledger.breakdown()) else {
        let error = lab.records.last().map_or("", |record| &record.run.error);
        tell(format_args!("There is nothing to explain, since the run allocated nothing: {error}"));
        return Ok(Exit::Failed);
    };
    if let Some(path) = &args.trace {
        std::fs::write(path, views::perfetto::trace(&ledger.spans).to_string())
            .map_err(|error| unwritable(path, error))?;
    }

    let causes = causes::find(&found, Some(record));
    let outlook = ask::<Outlook>(Topic::Cures, &scenario, &job, backend)
        .map(|outlook| outlook.for_run(&record.run));
    let run = &record.run;
    if args.logging.json {
        let mut object = breakdown::json(&found, &causes);
        let row = views::json_row(run);
        for key in [
            "run_id",
            "scenario",
            "variant",
            "backend",
            "settings",
            "status",
            "error",
            "warnings",
            "reserved_bytes",
            "process_bytes",
        ] {
            object[key] = row[key].clone();
        }
        let known = outlook
            .as_ref()
            .inspect_err(|cause| tell(format_args!("No cure was predicted: {cause}.")))
            .ok();
        object["lean_peak_bytes"] =
            known.filter(|_| !job.is_lean()).map(|known| known.lean_peak_bytes).into();
        object["cures"] = known.map(|known| views::cures::json(known, &found)).into();
        views::print_json(&object);
        return Ok(lab.exit);
    }
    let mut document = Document::default();
    document
        .heading(format!("{} {}/{} ({})", run.scenario, run.backend, run.variant, run.settings));
    document.table(breakdown::by_layer(&found));
    document.list(run.error.lines().chain(run.warnings.lines()).map(str::to_owned).collect());
    breakdown::by_kind(&mut document, &found, Some(record));
    breakdown::causes(&mut document, &causes);
    views::cures::show(&mut document, &outlook, &args.scenario, run, &found);
    print(document.to_terminal());
    Ok(lab.exit)
}
