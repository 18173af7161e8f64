use crate::Exit;
use crate::cli::{VerifyArgs, Workload};
use crate::engine::Purpose;
use crate::jobs;
use crate::verify::{Candidate, NoReference, Verification};
use crate::views::{self, print};
use anyhow::{Context, Result, bail};
use burn_meter::{RunRow, events::Failure};
use burn_repro_model::{Job, Precision, Variant};
use burn_repro_scenarios::Scenario;
use std::cell::Cell;

/// A narrow ReLU can be dead from the start.
const MOST_RESEEDS: u32 = 8;

pub fn verify(args: &VerifyArgs) -> Result<Exit> {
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
        bail!("`{name}` does not compute what `stock` does, so there is nothing to verify");
    }
    variants.retain(|variant| variant.is_equivalent);

    let engine = super::engine(&args.machine);
    let mut candidates = Vec::new();
    for &backend in &args.backends {
        let backend = engine.resolve(backend, Default::default())?;
        for variant in &variants {
            let candidate = Candidate { backend, variant: variant.name, is_plain: false };
            if candidate == Candidate::REFERENCE || candidates.contains(&candidate) {
                continue;
            }
            // The library's layers are checked too, since a run of other sizes would use them.
            candidates.push(candidate);
            let job = jobs::of_variant(&scenario, variant.name, &settings, &args.workload);
            if job.is_lean()
                && engine
                    .decide(&scenario, &job, backend)
                    .is_ok_and(|decision| decision.job.is_plain)
            {
                candidates.push(Candidate { is_plain: true, ..candidate });
            }
        }
    }
    if candidates.is_empty() {
        bail!(
            "stock on flex is the reference; name another --variant or other --backends to compare with it"
        );
    }
    if let Some(folder) = &args.dump {
        let writable = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        writable.with_context(|| format!("--dump {}", folder.display()))?;
    }

    // Later steps would start from weights that rounding has already driven apart.
    let workload = Workload { steps: Some(1), ..args.workload.clone() };
    let seed = Cell::new(workload.seed);
    let execute = |candidate: Candidate, exchange| {
        let job = Job {
            is_plain: candidate.is_plain,
            seed: seed.get(),
            ..jobs::of_variant(&scenario, candidate.variant, &settings, &workload)
        };
        let run = engine
            .measure(
                &scenario,
                &job,
                candidate.backend,
                Purpose { exchange: Some(exchange), ..Default::default() },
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
        .map_err(anyhow::Error::from)
        .and_then(|all| all.check_all(&candidates, args.dump.as_deref()))
    {
        Ok(checks) => checks,
        Err(cause) => {
            views::progress::tell(format_args!("verify failed: {cause:#}"));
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
