use crate::cli::{RunArgs, Workload};
use crate::lab::{self, Lab};
use crate::views::{self, document::Document, print};
use crate::{Exit, Fallible};
use burn_repro_model::{Job, Variant};
use burn_repro_scenarios::Scenario;

pub fn run(args: &RunArgs) -> Fallible<Exit> {
    let with_jobs = |name: &String| {
        let scenario = Scenario::load(name)?;
        let jobs = lab::jobs(&scenario, &args.workload)?;
        Ok((contrast(&scenario, &jobs, &args.workload)?, jobs, scenario))
    };
    let scenarios = args.scenarios.iter().map(with_jobs).collect::<Fallible<Vec<_>>>()?;
    let mut precisions: Vec<_> = scenarios
        .iter()
        .map(|(_, jobs, scenario)| scenario.model.precision(&jobs[0].settings))
        .collect();
    precisions.dedup();
    let backend = precisions
        .into_iter()
        .try_fold(args.backend, |backend, precision| args.machine.resolve(backend, precision))?;
    let mut lab = Lab::open(&args.machine, &args.logging)?;

    for (contrast, jobs, scenario) in &scenarios {
        contrast.iter().for_each(|job| lab.run(scenario, job, backend));
        let earlier = lab.records.len();
        jobs.iter().for_each(|job| lab.run(scenario, job, backend));
        let runs = &lab.records[earlier..];
        if !args.logging.json && !runs.is_empty() {
            let history = burn_meter::read(&args.logging.results).unwrap_or_default();
            let mut document = Document::default();
            views::runs::side_by_side(&mut document, &scenario.title, runs);
            views::runs::verdict(&mut document, scenario, runs, &history);
            print(document.to_terminal());
        }
    }
    if args.logging.json {
        views::print_json(&views::json_rows(&lab.records));
    }
    Ok(lab.exit)
}

/// The run of `stock` at the other size that the scenario's report compares with.
fn contrast(scenario: &Scenario, jobs: &[Job], workload: &Workload) -> Fallible<Option<Job>> {
    let stock = jobs.iter().find(|job| job.variant == Variant::STOCK.name);
    let Some((against, stock)) = scenario.against.clone().zip(stock) else { return Ok(None) };
    let settings =
        scenario.settings(workload.quick, &[&workload.assignments[..], &[against]].concat())?;
    Ok((settings != stock.settings).then(|| Job { settings, ..stock.clone() }))
}
