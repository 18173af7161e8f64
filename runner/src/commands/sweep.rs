use crate::Exit;
use crate::analysis::growth;
use crate::cli::{SweepArgs, Workload};
use crate::invocation::Invocation;
use crate::jobs;
use crate::views::{self, document::Document, print, progress::tell};
use anyhow::{Context, Result, bail};
use burn_repro_scenarios::Scenario;

const MOST_POINTS: usize = 1000;

pub fn sweep(args: &SweepArgs) -> Result<Exit> {
    let scenario = Scenario::load(&args.scenario)?;
    let (mut points, mut keys) = (vec![args.workload.assignments.clone()], Vec::new());
    for over in &args.over {
        let (key, values) =
            over.split_once('=').with_context(|| format!("--over {over} is not KEY=1,2,4"))?;
        if keys.contains(&key.trim()) {
            bail!("--over names `{key}` twice; give all its values at once");
        }
        keys.push(key.trim());
        if points.len() * values.split(',').count() > MOST_POINTS {
            bail!("--over {over} makes more than {MOST_POINTS} combinations");
        }
        let extend = |point: Vec<String>| {
            values
                .split(',')
                .map(move |value| [point.clone(), vec![format!("{key}={value}")]].concat())
        };
        points = points.into_iter().flat_map(extend).collect();
    }
    let jobs_at =
        |assignments| jobs::all(&scenario, &Workload { assignments, ..args.workload.clone() });
    let jobs = points.into_iter().map(jobs_at).collect::<Result<Vec<_>>>()?;
    let engine = super::engine(&args.machine);
    let backend = engine.resolve(args.backend, scenario.model.precision(&jobs[0][0].settings))?;
    let mut invocation = Invocation::open(&engine, &args.logging)?;
    jobs.iter().flatten().for_each(|job| invocation.run(&scenario, job, backend));

    let series = growth::series(&invocation.records, Some(&scenario));
    if args.logging.json {
        views::print_json(&views::json_rows(&invocation.records));
        series.iter().flat_map(growth::Series::cliffs).for_each(tell);
    } else {
        let mut document = Document::default();
        series.iter().for_each(|series| views::sweep::table(&mut document, series));
        document.list(series.iter().flat_map(growth::Series::findings).collect());
        print(document.to_terminal());
    }
    Ok(invocation.exit)
}
