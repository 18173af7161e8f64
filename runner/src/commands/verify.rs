use crate::Exit;
use crate::cli::VerifyArgs;
use crate::jobs;
use crate::verifier::Verifier;
use crate::verify::{Candidate, NoReference, Verification, layers};
use crate::views::{self, print};
use anyhow::{Context, Result, bail};
use burn_repro_model::{Precision, Variant};
use burn_repro_scenarios::Scenario;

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

    let verifier = Verifier::new(&engine, &scenario, &settings, args.workload.seed);
    let (seed, execute) = (&verifier.seed, |candidate, order| verifier.execute(candidate, order));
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
            verifier
                .crash(Candidate::REFERENCE)
                .iter()
                .for_each(|origin| views::progress::tell(views::checks::origin(origin)));
            return Ok(Exit::Failed);
        }
    };
    let checks = Vec::from_iter(checks.into_iter().map(|check| verifier.follow_up(check)));
    if args.json {
        views::print_json(&checks);
    } else {
        let heading = views::heading(&scenario.name, &settings.to_string(), Precision::F32);
        let layers = layers::of_file(&scenario, &settings).unwrap_or_default();
        print(views::checks::document(&heading, &checks, &layers).to_terminal());
    }
    Ok(if checks.iter().all(|followed| followed.check.passed) {
        Exit::Measured
    } else {
        Exit::Failed
    })
}
