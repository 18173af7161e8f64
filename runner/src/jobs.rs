//! Turns flags into jobs.

use crate::cli::Workload;
use anyhow::{Result, bail};
use burn_repro_model::{Job, Settings, Variant};
use burn_repro_scenarios::Scenario;

/// One job for each variant that the flags ask for.
pub fn all(scenario: &Scenario, workload: &Workload) -> Result<Vec<Job>> {
    let settings = scenario.settings(workload.quick, &workload.assignments)?;
    Ok(scenario
        .variants(&workload.variants)?
        .iter()
        .map(|variant| of_variant(scenario, variant.name, &settings, workload))
        .collect())
}

/// For commands that take one variant: `stock`, unless the flags name another.
pub fn single(scenario: &Scenario, workload: &Workload) -> Result<Job> {
    match &all(scenario, workload)?[..] {
        [_, _, ..] if !workload.variants.is_empty() => {
            bail!("this command takes one --variant at a time")
        }
        jobs => Ok(jobs[0].clone()),
    }
}

/// For what runs the exported program, which is `stock`.
pub fn stock(scenario: &Scenario, workload: &Workload) -> Result<Job> {
    match single(scenario, workload)? {
        job if job.variant == Variant::STOCK.name => Ok(job),
        job => {
            bail!("only `stock` runs on other versions of Burn, and not --variant {}", job.variant)
        }
    }
}

pub fn of_variant(
    scenario: &Scenario,
    variant: &str,
    settings: &Settings,
    workload: &Workload,
) -> Job {
    Job::new(
        variant,
        settings.clone(),
        scenario.steps(variant, settings, workload.steps),
        workload.seed,
    )
}
