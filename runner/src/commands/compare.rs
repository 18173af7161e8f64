use crate::Exit;
use crate::analysis::{by_layer, regression, summary};
use crate::cli::CompareArgs;
use crate::engine::{Choice, Engine};
use crate::invocation::Invocation;
use crate::jobs;
use crate::views::{self, document::Document, print, progress::tell};
use anyhow::{Result, bail};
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

pub fn compare(args: &CompareArgs) -> Result<Exit> {
    // Before any run, since the baseline may be the file that the runs are appended to.
    let baseline = args.baseline.clone().map(|path| super::stored(&[path])).transpose()?;
    let engine = super::engine(&args.machine);
    let Gathered { records, unavailable, mut exit } = match &args.scenario {
        Some(name) if !args.burn.is_empty() => {
            let (scenario, mut invocation) =
                (Scenario::load(name)?, Invocation::open(&engine, &args.logging)?);
            crate::versions::measure(args, &scenario, &mut invocation)?;
            Gathered { records: invocation.records, unavailable: Vec::new(), exit: invocation.exit }
        }
        Some(name) if args.from.is_empty() => {
            measure(args, &engine, &Scenario::load(name)?, baseline.as_deref())?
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

    let depth = args.detail.depth;
    let comparisons =
        if args.by_layer { by_layer::comparisons(&summaries, &records, depth) } else { Vec::new() };
    if args.by_layer && !args.from.is_empty() && comparisons.is_empty() {
        bail!(
            "none of these runs was measured by layer; `compare --by-layer` and `explain` store that"
        );
    }

    if args.logging.json {
        let mut rows = views::json_rows(&records);
        for (row, record) in rows.iter_mut().zip(&records).filter(|_| args.by_layer) {
            row["layers"] = views::breakdown::layers_json(
                &burn_meter::ledger::unpack_layers(&record.run.layers),
                depth,
            );
        }
        for row in &unavailable {
            let mut row = views::json_row(row);
            row["status"] = "unavailable".into();
            rows.push(row);
        }
        views::print_json(&rows);
        remarks.iter().for_each(tell);
    } else {
        document.list(remarks);
        comparisons.iter().for_each(|comparison| views::by_layer::show(&mut document, comparison));
        print(document.to_terminal());
    }
    Ok(exit)
}

fn measure(
    args: &CompareArgs,
    engine: &Engine,
    scenario: &Scenario,
    baseline: Option<&[Record]>,
) -> Result<Gathered> {
    let jobs = jobs::all(scenario, &args.workload)?;
    let asked = if args.backends.is_empty() { &[Choice::Auto] } else { &args.backends[..] };
    let mut invocation = Invocation::open(engine, &args.logging)?;
    let (mut backends, mut unavailable) = (Vec::new(), Vec::new());
    for &backend in asked {
        match engine.resolve(backend, scenario.model.precision(&jobs[0].settings)) {
            Ok(backend) if backends.contains(&backend) => {}
            Ok(backend) => backends.push(backend),
            Err(reason) => {
                let mut row = invocation.blank_row(scenario, &jobs[0], reason.backend);
                (row.error, row.variant, invocation.exit) =
                    (reason.to_string(), String::new(), Exit::BadInput);
                unavailable.push(row);
            }
        }
    }
    let pairs: Vec<_> =
        backends.iter().flat_map(|backend| jobs.iter().map(move |job| (*backend, job))).collect();
    let planned: Vec<RunRow> =
        pairs.iter().map(|(backend, job)| invocation.blank_row(scenario, job, *backend)).collect();
    check_reference(args, planned.iter())?;
    if let Some(baseline) = baseline.filter(|_| !planned.is_empty()) {
        regression::check_covers(baseline, planned.iter())?;
    }
    // Interleaved, so that a change in the machine's speed hits every row alike.
    for _ in 0..args.repeat {
        for (backend, job) in &pairs {
            match args.by_layer {
                true => drop(invocation.trace(scenario, job, *backend)),
                false => invocation.run(scenario, job, *backend),
            }
        }
    }
    Ok(Gathered { records: invocation.records, unavailable, exit: invocation.exit })
}

fn select(args: &CompareArgs) -> Result<Gathered> {
    let mut records = super::stored(&args.from)?;
    let backends: Vec<String> =
        args.backends.iter().map(|choice| choice.name().to_owned()).collect();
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
) -> Result<()> {
    if wanted.is_empty() {
        return Ok(());
    }
    let present: BTreeSet<&String> = records.iter().map(|record| column(&record.run)).collect();
    if let Some(missing) = wanted.iter().find(|name| !present.contains(name)) {
        bail!("in the stored rows: {}", text::unknown(what, missing, &Vec::from_iter(present)));
    }
    records.retain(|record| wanted.contains(column(&record.run)));
    Ok(())
}

fn check_reference<'a>(args: &CompareArgs, rows: impl Iterator<Item = &'a RunRow>) -> Result<()> {
    let Some(reference) = &args.relative_to else { return Ok(()) };
    let names: BTreeSet<String> =
        rows.flat_map(|run| [run.backend.clone(), summary::label(run)]).collect();
    match names.contains(reference) {
        true => Ok(()),
        false => {
            bail!("--relative-to: {}", text::unknown("row", reference, &Vec::from_iter(names)))
        }
    }
}
