//! The edits that are tried, in the order that reaches a small net soonest.

use super::draft::Draft;
use super::numbers;
use super::search::{Search, Stop, parsed};
use crate::condition::Condition;
use std::collections::BTreeMap;

/// Without these there is no file, or its defaults need more than any value does.
const KEPT_KEYS: [&str; 5] = ["op", "input", "problem", "optimizer", "steps"];

pub fn run(search: &mut Search) -> Result<(), Stop> {
    // Where sizes are not the problem, a small batch makes every trial quicker.
    if matches!(search.judge.condition, Condition::Crashed | Condition::Mismatch) {
        lower(search, &[0])?;
    }
    loop {
        let before = search.successes();
        for pass in [
            cut_the_end,
            cut_the_start,
            remove_layers,
            simplify_the_loop,
            remove_keys,
            lower_numbers,
        ] {
            pass(search)?;
        }
        if search.successes() == before && search.confirm()? {
            return Ok(());
        }
    }
}

/// Tries `cut` of ever fewer layers.
fn cut(search: &mut Search, cut: fn(&Draft, usize) -> Vec<Draft>) -> Result<(), Stop> {
    let mut count = search.best.layers() / 2;
    while count > 0 {
        let valid =
            cut(&search.best, count).into_iter().find(|draft| parsed(&draft.text()).is_ok());
        let has_held = valid.map_or(Ok(false), |draft| search.attempt(draft))?;
        count = if has_held { count.min(search.best.layers() / 2) } else { count / 2 };
    }
    Ok(())
}

fn cut_the_end(search: &mut Search) -> Result<(), Stop> {
    cut(search, |best, count| {
        let shorter = best.with_net(|net| net.layers.truncate(net.layers.len() - count));
        // Cross entropy needs classes, which the new end may lack.
        let plainer = shorter.with_net(|net| {
            net.top.retain(|key, _| {
                !["loss", "class_axis", "ignore_index", "label_smoothing", "class_weights"]
                    .contains(&key)
            })
        });
        vec![shorter, plainer]
    })
}

fn cut_the_start(search: &mut Search) -> Result<(), Stop> {
    cut(search, |best, count| vec![best.with_net(|net| net.start_at(count))])
}

fn remove_layers(search: &mut Search) -> Result<(), Stop> {
    let mut count = search.best.layers() / 2;
    while count > 0 {
        let mut end = search.best.layers();
        while end > 0 {
            let start = end.saturating_sub(count);
            search.attempt(search.best.with_net(|net| net.remove(start..end)))?;
            end = start;
        }
        count = if count == 1 { 0 } else { count.div_ceil(2) };
    }
    Ok(())
}

fn simplify_the_loop(search: &mut Search) -> Result<(), Stop> {
    let optimizer = |draft: &Draft, name: &str| {
        draft.with_net(|net| drop(net.top.insert("optimizer".into(), name.into())))
    };
    for name in ["none", "sgd"] {
        let plainer = optimizer(&search.best, name);
        if plainer.text() == search.best.text() || search.attempt(plainer)? {
            break;
        }
    }
    Ok(())
}

/// Options, loop keys, entries of `[data]`, and the further inputs of a layer.
fn remove_keys(search: &mut Search) -> Result<(), Stop> {
    let Draft::Net(net) = search.best.clone() else { return Ok(()) };
    for (at, table) in search.best.clone().tables().into_iter().enumerate() {
        for key in table.keys().filter(|key| !KEPT_KEYS.contains(&key.as_str())) {
            let mut draft = search.best.clone();
            draft.tables()[at].retain(|own, _| own != key);
            search.attempt(draft)?;
        }
    }
    for name in
        net.top.get("data").and_then(toml::Value::as_table).into_iter().flat_map(toml::Table::keys)
    {
        search.attempt(search.best.with_net(|net| {
            net.top
                .get_mut("data")
                .and_then(toml::Value::as_table_mut)
                .map(|data| data.remove(name));
        }))?;
    }
    for (at, layer) in net.layers.iter().enumerate() {
        for (key, _) in &layer.reads {
            let without = |is_whole: bool| {
                search.best.with_net(|net| {
                    let reads = &mut net.layers[at].reads;
                    reads
                        .iter_mut()
                        .filter(|(own, _)| own == key)
                        .for_each(|(_, tensors)| tensors.truncate(usize::from(!is_whole)));
                    reads.retain(|(_, tensors)| !tensors.is_empty());
                })
            };
            let [none, one] = [true, false].map(without);
            let _ = search.attempt(none)? || search.attempt(one)?;
        }
    }
    Ok(())
}

/// Equal numbers go down together first, since a net is often valid only while they are equal.
fn lower_numbers(search: &mut Search) -> Result<(), Stop> {
    let mut places = BTreeMap::<i64, Vec<usize>>::new();
    let all = Vec::from_iter(numbers::of(&mut search.best).into_iter().map(|number| *number));
    all.iter().enumerate().for_each(|(at, number)| places.entry(*number).or_default().push(at));
    for equal in places.values().rev().filter(|equal| equal.len() > 1) {
        lower(search, equal)?;
    }
    places.values().rev().flatten().try_for_each(|at| lower(search, &[*at]))
}

/// Tries the lowest valid value, and then halves the range between what holds and what does not.
fn lower(search: &mut Search, places: &[usize]) -> Result<(), Stop> {
    let mut start = search.best.clone();
    let all = numbers::of(&mut start);
    let Some(number) = places.last().and_then(|last| all.get(*last)).map(|number| **number) else {
        return Ok(());
    };
    let params = search.size_of_net.map(|(params, _)| params);
    // A lower stride, for one, makes a net larger.
    let is_smaller = |draft: &Draft| {
        parsed(&draft.text()).is_ok_and(|(scenario, settings)| {
            scenario.model.param_count(&settings).map(|(params, _)| params) <= params
        })
    };
    let drafts =
        numbers::below(number).into_iter().map(|lower| numbers::with(&start, places, lower));
    let drafts = Vec::from_iter(drafts.filter(is_smaller));
    let (mut open, mut at) = (0..drafts.len(), 0);
    while !open.is_empty() {
        if search.attempt(drafts[at].clone())? {
            open.end = at
        } else {
            open.start = at + 1
        }
        at = open.start.midpoint(open.end);
    }
    Ok(())
}
