//! Conclusions drawn from records alone.

pub mod by_layer;
pub mod causes;
pub mod growth;
pub mod modules;
pub mod regression;
pub mod summary;

use burn_meter::{Record, RunRow};
use burn_repro_scenarios::Scenario;
use std::collections::HashMap;
use std::hash::Hash;

/// Items with equal keys, in the order in which each key first appears.
pub fn grouped<T, K: Hash + Eq>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<T>>::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}

/// The scenario of a stored run, if this version knows it. It never opens a file.
pub fn scenario_of(run: &RunRow) -> Option<Scenario> {
    match burn_repro_scenarios::built_in_names().contains(&run.scenario.as_str())
        && run.scenario_file.is_empty()
    {
        true => Scenario::load(&run.scenario).ok(),
        false => Scenario::parse(&run.scenario, &run.scenario_file).ok(),
    }
}

/// Whether `burn-meter` wrote the row in a program of the user's.
pub fn is_own_loop(run: &RunRow) -> bool {
    run.command.is_empty() && run.scenario_file.is_empty()
}

pub fn diagnosis(run: &RunRow) -> Option<burn_meter::rows::Diagnosis> {
    serde_json::from_str(&run.diagnosis).ok()
}

/// The bytes alive after the first step and after the last, if that is much more.
pub fn piling_up(record: &Record) -> Option<[u64; 2]> {
    if let Some(diagnosis) = diagnosis(&record.run) {
        return diagnosis.growth.map(|growth| [growth.from_bytes, growth.to_bytes]);
    }
    let after = |step: u32| {
        let rows = record.phases.iter();
        rows.rev()
            .find(|row| row.step == step && row.phase != burn_meter::Phase::Teardown)?
            .live_bytes
    };
    let (first, last) = (after(1)?, after(record.run.steps_done?)?);
    (last / 2 > first && last - first > 1 << 20).then_some([first, last])
}

/// Kernel launches in one step, on a backend that counts them.
pub fn launches(record: &Record, step: u32) -> Option<u64> {
    let rows = record
        .phases
        .iter()
        .filter(|row| row.step == step && row.phase != burn_meter::Phase::Teardown);
    rows.filter_map(|row| row.launches).reduce(u64::saturating_add)
}

/// Launches in the first step and in the last, if there was more than one.
pub fn first_and_later_launches(record: &Record) -> (Option<u64>, Option<u64>) {
    let last = record.run.steps_done.filter(|steps| *steps > 1);
    (launches(record, 1), last.and_then(|step| launches(record, step)))
}
