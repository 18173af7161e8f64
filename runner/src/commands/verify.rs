use crate::cli::{VerifyArgs, Workload};
use crate::lab;
use crate::verify::{Candidate, NoReference, Verification};
use crate::views::{self, print};
use crate::{Exit, Fallible};
use burn_meter::{RunRow, events::Failure};
use burn_repro_model::{Job, Precision, Variant};
use burn_repro_scenarios::Scenario;
use std::cell::Cell;

/// A narrow ReLU can be dead from the start.
const MOST_RESEEDS: u32 = 8;

pub fn verify(args: &VerifyArgs) -> Fallible<Exit> {
    let scenario = Scenario::load(&args.scenario)?;
    let settings = scenario.settings(args.workload.quick, &args.workload.assignments)?;
    let named = &args.workload.variants;
    let mut variants = scenario.variants(&if named.is_empty() {
        vec!["all".to_owned()]
    } else {
        named.clone()
    })?;
    if let Some(Variant { name, .. }) =
        variants.iter().find(|v| !v.is_equivalent && named.iter().any(|name| name == v.name))
    {
        return Err(format!(
            "`{name}` does not compute what `stock` does, so there is nothing to verify"
        ));
    }
    variants.retain(|variant| variant.is_equivalent);

    let mut candidates = Vec::new();
    for &backend in &args.backends {
        let backend = args.machine.resolve(backend, Default::default())?;
        for variant in &variants {
            let candidate = Candidate { backend, variant: variant.name, is_plain: false };
            if candidate == Candidate::REFERENCE || candidates.contains(&candidate) {
                continue;
            }
            // The library's layers are checked too, since a run of other sizes would use them.
            candidates.push(candidate);
            let job = lab::job(&scenario, variant.name, &settings, &args.workload);
            let forecast = job
                .is_lean()
                .then(|| lab::predict(&args.machine, &scenario, &job, backend))
                .flatten();
            if matches!(forecast, Some(Ok(forecast)) if forecast.prediction.job.is_plain) {
                candidates.push(Candidate { is_plain: true, ..candidate });
            }
        }
    }
    if candidates.is_empty() {
        return Err("stock on flex is the reference; name another --variant or other --backends to compare with it".into());
    }
    if let Some(folder) = &args.dump {
        let writable = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        writable.map_err(|error| format!("--dump {}: {error}", folder.display()))?;
    }

    // Later steps would start from weights that rounding has already driven apart.
    let workload = Workload { steps: Some(1), ..args.workload.clone() };
    let seed = Cell::new(workload.seed);
    let execute = |candidate: Candidate, exchange| {
        let job = Job {
            is_plain: candidate.is_plain,
            seed: seed.get(),
            ..lab::job(&scenario, candidate.variant, &settings, &workload)
        };
        let run = args
            .machine
            .measure(
                &scenario,
                &job,
                candidate.backend,
                crate::machine::Purpose { exchange: Some(exchange), ..Default::default() },
                RunRow::default(),
            )
            .finish()
            .run;
        Failure::of(&run).map_or(Ok(()), Err)
    };
    let mut started = Verification::start(&execute);
    for _ in 0..MOST_RESEEDS {
        if started.as_ref().is_err_and(NoReference::is_all_zero) {
            let dead = seed.replace(seed.get().wrapping_add(1));
            views::progress::tell(format_args!(
                "Seed {dead} leaves every gradient zero, so the next is tried."
            ));
            started = Verification::start(&execute);
        }
    }
    let checks = match started
        .map_err(|error| error.to_string())
        .and_then(|all| all.check_all(&candidates, args.dump.as_deref()))
    {
        Ok(checks) => checks,
        Err(cause) => {
            views::progress::tell(format_args!("verify failed: {cause}"));
            return Ok(Exit::Failed);
        }
    };
    if args.json {
        views::print_json(&checks);
    } else {
        let heading = views::heading(&scenario.name, &settings.to_string(), Precision::F32);
        print(views::checks::document(&heading, &checks).to_terminal());
    }
    Ok(if checks.iter().all(|check| check.passed) { Exit::Measured } else { Exit::Failed })
}
