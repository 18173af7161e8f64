//! `hunt` finds Burn's grouped convolution on flex, writes it up, and goes on where it stopped.

mod common;

use common::Sandbox;

#[test]
fn the_grouped_convolution_is_found_with_no_hint_and_a_hunt_resumes() {
    let sandbox = Sandbox::new();
    let hunt = |nets: u64| {
        sandbox
            .run(&format!("hunt --backends flex --nets {nets} --output found --json"))
            .exits(0)
            .json()
    };
    let is_it = |finding: &&serde_json::Value| finding["known"] == "grouped-conv1d";
    let (tried, finding) = (100..=1500)
        .step_by(100)
        .map(hunt)
        .find_map(|state| {
            Some((
                state["tried"].as_u64()?,
                state["findings"].as_array()?.iter().find(is_it)?.clone(),
            ))
        })
        .unwrap();
    let folder = format!("found/{}", finding["folder"].as_str().unwrap());
    let checks = sandbox
        .run(&format!("verify {folder}/scenario.toml --backends flex --json"))
        .exits(1)
        .json();
    assert_eq!(checks[0]["origin"]["op"], "conv1d", "{checks}");
    let issue = std::fs::read_to_string(sandbox.path(&format!("{folder}/issue.md"))).unwrap();
    assert!(
        issue.contains("fn main()")
            && sandbox.path(&format!("{folder}/program/src/check.rs")).exists()
    );

    // Nothing is tried twice.
    let again = hunt(tried);
    assert!(again["tried"] == tried && again["findings"].as_array().unwrap().contains(&finding));
    sandbox.run("hunt --backends flex --seed 5 --output found").exits(2).says("--seed 0");
}

#[test]
fn a_time_limit_ends_a_hunt_and_other_files_are_left_alone() {
    let sandbox = Sandbox::new();
    let state = sandbox
        .run("hunt --backends flex --nets 1000000 --timeout 2s --output found --json")
        .exits(0)
        .says("same command");
    assert_eq!(state.json()["finished"], false);
    sandbox.write("notes.txt", "mine");
    sandbox.run("hunt --backends flex --output .").exits(2).says("not a hunt's");
}

#[test]
fn a_shell_completes_the_commands_that_are_shown() {
    let script = Sandbox::new().run("completions bash").exits(0).says("hunt").says("--by-layer");
    assert!(!script.stdout.contains("random-net"));
}
