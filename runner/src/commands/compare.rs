use crate::analysis::{regression, summary};
use crate::backend::Backend;
use crate::cli::CompareArgs;
use crate::lab::{self, Lab};
use crate::views::{self, document::Document, print, progress::tell};
use crate::{Exit, Fallible};
use burn_meter::{Record, RunRow};
use burn_repro_model::text;
use burn_repro_scenarios::Scenario;
use std::collections::BTreeSet;

const DEFAULT_TOLERANCE: f64 = 0.1;

struct Gathered {
    records: Vec<Record>,
    /// Rows for backends that do not work here, with the reason as their error.
    unavailable: Vec<RunRow>,
    exit: Exit,
}

pub fn compare(args: &CompareArgs) -> Fallible<Exit> {
    // Before any run, since the baseline may be the file that the runs are appended to.
    let baseline = args.baseline.clone().map(|path| super::stored(&[path])).transpose()?;
    let Gathered { records, unavailable, mut exit } = match &args.scenario {
        Some(name) if !args.burn.is_empty() => {
            let (scenario, mut lab) =
                (Scenario::load(name)?, Lab::open(&args.machine, &args.logging)?);
            crate::versions::measure(args, &scenario, &mut lab)?;
            Gathered { records: lab.records, unavailable: Vec::new(), exit: lab.exit }
        }
        Some(name) if args.from.is_empty() => {
            measure(args, &Scenario::load(name)?, baseline.as_deref())?
        }
        _ => select(args)?,
    };

    let mut document = Document::default();
    let summaries = summary::summarise(&records);
    views::comparison::tables(&mut document, &summaries, &unavailable, args.relative_to.as_deref());
    let mut remarks = summary::warnings(&summaries);
    if let Some(baseline) = &baseline {
        let found =
            regression::check(&records, baseline, args.fail_above.unwrap_or(DEFAULT_TOLERANCE))?;
        exit = exit.max(if found.has_regressed { Exit::Failed } else { Exit::Measured });
        remarks.extend(found.lines);
    }

    if args.logging.json {
        let mut rows = views::json_rows(&records);
        for row in &unavailable {
            let mut row = views::json_row(row);
            row["status"] = "unavailable".into();
            rows.push(row);
        }
        views::print_json(&rows);
        remarks.iter().for_each(tell);
    } else {
        document.list(remarks);
        print(document.to_terminal());
    }
    Ok(exit)
}

fn measure(
    args: &CompareArgs,
    scenario: &Scenario,
    baseline: Option<&[Record]>,
) -> Fallible<Gathered> {
    let jobs = lab::jobs(scenario, &args.workload)?;
    let asked = if args.backends.is_empty() { &[Backend::Auto] } else { &args.backends[..] };
    let mut lab = Lab::open(&args.machine, &args.logging)?;
    let (mut backends, mut unavailable) = (Vec::new(), Vec::new());
    for &backend in asked {
        match args.machine.resolve(backend, scenario.model.precision(&jobs[0].settings)) {
            Ok(backend) if backends.contains(&backend) => {}
            Ok(backend) => backends.push(backend),
            Err(reason) => {
                let mut row = lab.blank_row(scenario, &jobs[0], backend);
                (row.error, row.variant, lab.exit) = (reason, String::new(), Exit::BadInput);
                unavailable.push(row);
            }
        }
    }
    let pairs: Vec<_> =
        backends.iter().flat_map(|backend| jobs.iter().map(move |job| (*backend, job))).collect();
    let planned: Vec<RunRow> =
        pairs.iter().map(|(backend, job)| lab.blank_row(scenario, job, *backend)).collect();
    check_reference(args, planned.iter())?;
    if let Some(baseline) = baseline.filter(|_| !planned.is_empty()) {
        regression::check_covers(baseline, planned.iter())?;
    }
    // Interleaved, so that a change in the machine's speed hits every row alike.
    for _ in 0..args.repeat {
        pairs.iter().for_each(|(backend, job)| lab.run(scenario, job, *backend));
    }
    Ok(Gathered { records: lab.records, unavailable, exit: lab.exit })
}

fn select(args: &CompareArgs) -> Fallible<Gathered> {
    let mut records = super::stored(&args.from)?;
    let backends: Vec<String> = args.backends.iter().map(Backend::to_string).collect();
    let variants = args.workload.variants.iter().filter(|name| *name != "all").cloned().collect();
    keep(&mut records, "scenario", Vec::from_iter(args.scenario.clone()), |run| &run.scenario)?;
    keep(&mut records, "backend", backends, |run| &run.backend)?;
    keep(&mut records, "variant", variants, |run| &run.variant)?;
    check_reference(args, records.iter().map(|record| &record.run))?;
    Ok(Gathered { records, unavailable: Vec::new(), exit: Exit::Measured })
}

/// Keeps the rows whose `column` is among `wanted`, if any is given.
fn keep(
    records: &mut Vec<Record>,
    what: &str,
    wanted: Vec<String>,
    column: fn(&RunRow) -> &String,
) -> Fallible<()> {
    if wanted.is_empty() {
        return Ok(());
    }
    let present: BTreeSet<&String> = records.iter().map(|record| column(&record.run)).collect();
    if let Some(missing) = wanted.iter().find(|name| !present.contains(name)) {
        return Err(format!(
            "in the stored rows: {}",
            text::unknown(what, missing, &Vec::from_iter(present))
        ));
    }
    records.retain(|record| wanted.contains(column(&record.run)));
    Ok(())
}

fn check_reference<'a>(args: &CompareArgs, rows: impl Iterator<Item = &'a RunRow>) -> Fallible<()> {
    let Some(reference) = &args.relative_to else { return Ok(()) };
    let names: BTreeSet<String> =
        rows.flat_map(|run| [run.backend.clone(), summary::label(run)]).collect();
    match names.contains(reference) {
        true => Ok(()),
        false => Err(format!(
            "--relative-to: {}",
            text::unknown("row", reference, &Vec::from_iter(names))
        )),
    }
}
