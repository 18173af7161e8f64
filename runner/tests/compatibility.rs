//! What was written for an earlier release still works. `release-1/` is of commit 4840fc4 and `release-2/` of 9a53dce,
//! and neither ever changes. The example programs of the two releases are the same.

mod common;

use common::Sandbox;
use serde_json::Value;
use std::path::Path;

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");
const RELEASES: [&str; 2] = ["release-1", "release-2"];

fn interface(release: &str, part: &str) -> impl Iterator<Item = (String, Value)> + use<> {
    let text = std::fs::read(format!("{TESTS}/{release}/interface.json")).unwrap();
    let mut all: Value = serde_json::from_slice(&text).unwrap();
    let Value::Object(entries) = all[part].take() else { panic!("no {part}") };
    entries.into_iter()
}

fn of_every_release(part: &str) -> impl Iterator<Item = (String, Value)> {
    RELEASES.into_iter().flat_map(move |release| interface(release, part))
}

fn words(list: &Value) -> impl Iterator<Item = &str> {
    list.as_str().unwrap().split(' ')
}

#[test]
fn every_flag_and_json_key_is_there() {
    let sandbox = Sandbox::new();
    for (command, flags) in of_every_release("flags") {
        let help = sandbox.run(&format!("{command} --help")).exits(0).stdout;
        for flag in words(&flags) {
            assert!(help.split_whitespace().any(|word| word == flag), "{command} {flag}");
        }
    }
    for (command, keys) in of_every_release("keys") {
        let json = sandbox.run(&format!("{command} --json")).exits(0).json();
        words(&keys).for_each(|key| assert!(json.pointer(key).is_some(), "{command}: {key}"));
    }
}

#[test]
fn scenario_files_give_the_same_nets() {
    for release in RELEASES {
        for (file, params) in interface(release, "params") {
            let path = format!("{TESTS}/{release}/scenarios/{file}");
            let command = format!("plan '{path}' --quick --backend flex --json");
            let planned = Sandbox::new().run(&command).exits(0).json();
            let layers = planned["layers"].as_array().unwrap().iter();
            let counted: u64 = layers.map(|layer| layer["params"].as_u64().unwrap()).sum();
            assert_eq!(counted, params, "{path}");
        }
    }
}

#[test]
fn results_stay_whole_when_they_are_appended_to() {
    for (folder, runs_and_phases, scenario) in [
        ("release-1/results", (140, 2327), "c3d-512"),
        ("../../store/tests/schema-2", (12, 168), "mobilenet-v2"),
    ] {
        let folder = format!("{TESTS}/{folder}");
        let (sandbox, before) = (Sandbox::new(), burn_meter::read(&folder).unwrap());
        let phases = before.iter().map(|record| record.phases.len()).sum();
        assert_eq!((before.len(), phases), runs_and_phases);
        std::fs::create_dir(sandbox.path("results")).unwrap();
        for file in ["runs.csv", "phases.csv"] {
            let stored = std::fs::read(format!("{folder}/{file}")).unwrap();
            sandbox.write(&format!("results/{file}"), stored);
        }
        sandbox.run(&format!("compare {scenario} --from results")).exits(0).says("pytorch");
        sandbox.run("run pixelcnn3d --quick --backend flex").exits(0);
        assert_eq!(sandbox.records()[..before.len()], before);
        sandbox.run(&format!("report {}", before[0].run.run_id)).exits(0);
    }
}

/// Cargo builds examples for `cargo test`, but not for `--test compatibility` alone.
#[test]
fn the_example_programs_run() {
    let sandbox = Sandbox::new();
    for name in ["released_autoencoder", "released_own_loop"] {
        let program =
            Path::new(env!("CARGO_BIN_EXE_burn-repro")).with_file_name("examples").join(name);
        let output =
            std::process::Command::new(program).current_dir(sandbox.path("")).output().unwrap();
        common::Outcome::from(output).exits(0);
    }
    sandbox.run("report").exits(0).says("my-mlp").says("| hidden |");
}
