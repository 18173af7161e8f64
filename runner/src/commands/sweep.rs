use crate::analysis::growth;
use crate::cli::{SweepArgs, Workload};
use crate::lab::{self, Lab};
use crate::views::{self, document::Document, print, progress::tell};
use crate::{Exit, Fallible};
use burn_repro_scenarios::Scenario;

const MOST_POINTS: usize = 1000;

pub fn sweep(args: &SweepArgs) -> Fallible<Exit> {
    let scenario = Scenario::load(&args.scenario)?;
    let (mut points, mut keys) = (vec![args.workload.assignments.clone()], Vec::new());
    for over in &args.over {
        let (key, values) =
            over.split_once('=').ok_or_else(|| format!("--over {over} is not KEY=1,2,4"))?;
        if keys.contains(&key.trim()) {
            return Err(format!("--over names `{key}` twice; give all its values at once"));
        }
        keys.push(key.trim());
        if points.len() * values.split(',').count() > MOST_POINTS {
            return Err(format!("--over {over} makes more than {MOST_POINTS} combinations"));
        }
        let extend = |point: Vec<String>| {
            values
                .split(',')
                .map(move |value| [point.clone(), vec![format!("{key}={value}")]].concat())
        };
        points = points.into_iter().flat_map(extend).collect();
    }
    let jobs_at =
        |assignments| lab::jobs(&scenario, &Workload { assignments, ..args.workload.clone() });
    let jobs = points.into_iter().map(jobs_at).collect::<Fallible<Vec<_>>>()?;
    let backend =
        args.machine.resolve(args.backend, scenario.model.precision(&jobs[0][0].settings))?;
    let mut lab = Lab::open(&args.machine, &args.logging)?;
    jobs.iter().flatten().for_each(|job| lab.run(&scenario, job, backend));

    let series = growth::series(&lab.records, Some(&scenario));
    if args.logging.json {
        views::print_json(&views::json_rows(&lab.records));
        series.iter().flat_map(growth::Series::cliffs).for_each(tell);
    } else {
        let mut document = Document::default();
        series.iter().for_each(|series| views::sweep::table(&mut document, series));
        document.list(series.iter().flat_map(growth::Series::findings).collect());
        print(document.to_terminal());
    }
    Ok(lab.exit)
}
