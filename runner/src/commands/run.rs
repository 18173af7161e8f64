use crate::cli::RunArgs;
use crate::lab::{self, Lab};
use crate::views::{self, document::Document, print};
use crate::{Exit, Fallible};
use burn_repro_scenarios::Scenario;

pub fn run(args: &RunArgs) -> Fallible<Exit> {
    let with_jobs = |name: &String| {
        let scenario = Scenario::load(name)?;
        Ok((lab::jobs(&scenario, &args.workload)?, scenario))
    };
    let scenarios = args.scenarios.iter().map(with_jobs).collect::<Fallible<Vec<_>>>()?;
    let backend = args.machine.resolve(args.backend)?;
    let mut lab = Lab::open(&args.machine, &args.logging)?;

    for (jobs, scenario) in &scenarios {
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
