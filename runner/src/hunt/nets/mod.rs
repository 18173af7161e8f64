//! Seeded random scenario files, for `hunt` and for the surveys.

mod growing;
mod unusual;
mod usual;

use fastrand::Rng;
use growing::{Growing, Step};

/// A net for the surveys: the usual layers in every type, with any optimizer and loop. Its input has about `elements` values.
pub fn for_survey(seed: u64, elements: usize) -> String {
    let mut net = Growing::new(Rng::with_seed(seed), elements, &[2, 3, 3, 4, 4, 4, 5]);
    net.perhaps_start_with_tokens();
    let count = net.rng.usize(1..=10);
    net.grow(usual::STEPS, count);
    let (loss, optimizer) =
        (net.loss(), net.pick(&["none", "sgd", "momentum", "adam", "adam", "adamw"]));
    let dtype = net.pick(&["f32", "f32", "f32", "f32", "f16", "bf16"]);
    let larger = [&[net.input[0] + 1], &net.input[1..]].concat();
    let mut habits = vec![format!("steps = {}", net.pick(&[2, 2, 3, 4]))];
    for habit in [
        format!("mode = {:?}", net.pick(&["forward", "eval"])),
        format!("keep = {:?}", net.pick(&["outputs", "losses"])),
        format!("accumulate = {}", net.pick(&[2, 3])),
        "rebuild = true".to_owned(),
        "cleanup = true".to_owned(),
        format!("inputs = {:?}", [&net.input, &larger]),
    ] {
        habits.extend(net.chance(0.12).then_some(habit));
    }
    net.text(&format!("{loss}optimizer = {optimizer:?}\ndtype = {dtype:?}\n"))
        + &format!("\n[loop]\n{}\n", habits.join("\n"))
}

/// A net of one convolution. A transposed one runs another's input gradient.
pub fn one_convolution(seed: u64, elements: usize) -> String {
    let mut net = Growing::new(Rng::with_seed(seed), elements, &[3, 4, 4, 5]);
    net.grow(&[(1, usual::convolution)], 1);
    net.text("loss = \"mean\"\noptimizer = \"sgd\"\n")
}

/// A small net over every op, with awkward shapes, views, broadcasts and chains that fuse.
pub fn for_values(seed: u64) -> String {
    let mut rng = Rng::with_seed(seed);
    let elements = 10_f64.powf(1.3 + 2.3 * rng.f64()) as usize;
    let mut net = Growing::new(rng, elements, &[2, 3, 3, 3, 4, 4, 4, 5]);
    if !net.perhaps_start_with_tokens() {
        // This weight's gradient is the input's, so the first layer's backward pass is checked too.
        net.add(&[
            format!("op = \"parameter\", shape = {:?}", net.input),
            "op = \"add\", with = \"input\"".to_owned(),
        ]);
    }
    let count = net.layers() + net.rng.usize(1..=8);
    net.grow(&[usual::STEPS, unusual::STEPS].concat(), count);
    match net.chance(0.1) {
        true => net.text("loss = \"none\"\n"),
        false => {
            let loss = net.loss();
            net.text(&format!("{loss}optimizer = \"none\"\n"))
        }
    }
}

/// A net that is large enough for its time and its memory to mean something.
pub fn for_ratios(seed: u64) -> String {
    const ELEMENTS: usize = 100_000;
    let mut net = Growing::new(Rng::with_seed(seed), ELEMENTS, &[2, 3, 3, 4, 4, 4, 5]);
    let count = net.rng.usize(1..=3);
    net.grow(&Vec::<Step>::from_iter(usual::STEPS.iter().chain(unusual::STEPS).copied()), count);
    net.text("optimizer = \"none\"\n") + "\n[loop]\nsteps = 2\n"
}

#[test]
fn the_nets_are_valid_repeat_with_their_seed_and_have_every_op() {
    let nets = Vec::from_iter((0..2500).map(for_values));
    let others = (0..100).flat_map(|seed| {
        [for_survey(seed, 50_000), one_convolution(seed, 50_000), for_ratios(seed)]
    });
    for text in nets.iter().cloned().chain(others) {
        assert!(crate::shrink::parsed(&text).is_ok(), "{text}");
    }
    assert_eq!(nets[7], for_values(7));
    let is_missing = |op: &&str| !nets.iter().any(|text| text.contains(&format!("op = {op:?}")));
    assert_eq!(Vec::from_iter(burn_repro_graph::op_names().filter(is_missing)), [""; 0]);
}
