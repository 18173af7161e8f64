use crate::Exit;
use crate::cli::{RunArgs, Workload};
use crate::engine::Choice;
use crate::invocation::Invocation;
use crate::jobs;
use crate::views::{self, document::Document, print};
use anyhow::Result;
use burn_repro_model::{Job, Variant};
use burn_repro_scenarios::Scenario;

pub fn run(args: &RunArgs) -> Result<Exit> {
    let with_jobs = |name: &String| {
        let scenario = Scenario::load(name)?;
        let jobs = jobs::all(&scenario, &args.workload)?;
        Ok((contrast(&scenario, &jobs, &args.workload)?, jobs, scenario))
    };
    let scenarios = args.scenarios.iter().map(with_jobs).collect::<Result<Vec<_>>>()?;
    let mut precisions: Vec<_> = scenarios
        .iter()
        .map(|(_, jobs, scenario)| scenario.model.precision(&jobs[0].settings))
        .collect();
    precisions.dedup();
    let engine = super::engine(&args.machine);
    let backend = engine.resolve(args.backend, precisions[0])?;
    for precision in &precisions[1..] {
        engine.resolve(Choice::Named(backend), *precision)?;
    }
    let mut invocation = Invocation::open(&engine, &args.logging)?;

    for (contrast, jobs, scenario) in &scenarios {
        contrast.iter().for_each(|job| invocation.run(scenario, job, backend));
        let earlier = invocation.records.len();
        jobs.iter().for_each(|job| invocation.run(scenario, job, backend));
        let runs = &invocation.records[earlier..];
        if !args.logging.json && !runs.is_empty() {
            let history = burn_meter::read(&args.logging.results).unwrap_or_default();
            let mut document = Document::default();
            views::runs::side_by_side(&mut document, &scenario.title, runs);
            views::runs::verdict(&mut document, scenario, runs, &history);
            print(document.to_terminal());
        }
    }
    if args.logging.json {
        views::print_json(&views::json_rows(&invocation.records));
    }
    Ok(invocation.exit)
}

/// The run of `stock` at the other size that the scenario's report compares with.
fn contrast(scenario: &Scenario, jobs: &[Job], workload: &Workload) -> Result<Option<Job>> {
    let stock = jobs.iter().find(|job| job.variant == Variant::STOCK.name);
    let Some((against, stock)) = scenario.against.clone().zip(stock) else { return Ok(None) };
    let settings =
        scenario.settings(workload.quick, &[&workload.assignments[..], &[against]].concat())?;
    Ok((settings != stock.settings).then(|| Job { settings, ..stock.clone() }))
}
