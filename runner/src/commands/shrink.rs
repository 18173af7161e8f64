use crate::cli::ShrinkArgs;
use crate::condition::Condition;
use crate::shrink::{self, Draft, Judge, Search, Stop};
use crate::views::{self, print, progress::tell};
use crate::{Exit, shell};
use anyhow::{Context, Result};
use burn_meter::Status;
use burn_repro_model::text::count;
use burn_repro_scenarios::Scenario;

pub fn shrink(args: &ShrinkArgs) -> Result<Exit> {
    let scenario = Scenario::load(&args.scenario)?;
    let settings = scenario.settings(args.workload.quick, &args.workload.assignments)?;
    Search::STAMP.check_output(&args.output)?;
    let start = Draft::new(&scenario, &settings)?.with_net(|net| {
        // What was reported of the whole net is not true of its parts.
        net.top.retain(|key, _| !["title", "reported", "problem"].contains(&key));
        net.top.extend(
            (args.condition == Condition::Mismatch).then(|| ("problem".into(), "mismatch".into())),
        );
        net.loop_keys.extend(args.workload.steps.map(|steps| ("steps".into(), steps.into())));
    });
    let engine = super::engine(&args.machine);
    let mut judge = Judge::new(args, &engine, &scenario)?;
    match judge.holds(&scenario, &settings) {
        Ok(finding) => finding.context("the condition does not hold at the start")?,
        Err(failure) => {
            tell(format_args!("Nothing is written, since the first trial was {}.", failure.error));
            return Ok(Exit::Failed);
        }
    }
    let mut search = Search::new(judge, start, Some(&args.output))?;
    let stop = shrink::run(&mut search).err();
    stop.iter().for_each(|stop| tell(format_args!("The search ended early: {stop}.")));

    let (output, trials) = (args.output.to_string_lossy(), search.judge.trials);
    let (params, layers) = search.size_of_net.unzip();
    if args.json {
        views::print_json(&serde_json::json!({
            "layers": layers, "params": params, "trials": trials, "output": output, "finished": stop.is_none(),
        }));
    } else {
        let size = search.size_of_net.map(|(params, layers)| {
            format!(": {} layers and {} parameters", count(layers as u64), count(params))
        });
        let next = shell::run(&output, "--output reproducer").replacen(" run ", " export ", 1);
        print(format_args!(
            "Wrote {output} after {trials} trials{}. Next: {next}",
            size.unwrap_or_default()
        ));
    }
    // A time limit is a way to say how much searching is enough.
    let is_as_asked = stop.is_none_or(
        |stop| matches!(stop, Stop::Stopped(failure) if failure.status == Status::Timeout),
    );
    Ok(if is_as_asked { Exit::Measured } else { Exit::Failed })
}
