//! What was written for the release at commit 4840fc4 still works. `release-1/` never changes.

mod common;

use common::Sandbox;
use serde_json::Value;
use std::path::Path;

const RELEASE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/release-1");

fn interface(part: &str) -> impl Iterator<Item = (String, Value)> {
    let mut all: Value = serde_json::from_str(include_str!("release-1/interface.json")).unwrap();
    let Value::Object(entries) = all[part].take() else { panic!("no {part}") };
    entries.into_iter()
}

fn words(list: &Value) -> impl Iterator<Item = &str> {
    list.as_str().unwrap().split(' ')
}

#[test]
fn every_flag_and_json_key_is_there() {
    let sandbox = Sandbox::new();
    for (command, flags) in interface("flags") {
        let help = sandbox.run(&format!("{command} --help")).exits(0).stdout;
        for flag in words(&flags) {
            assert!(help.split_whitespace().any(|word| word == flag), "{command} {flag}");
        }
    }
    for (command, keys) in interface("keys") {
        let json = sandbox.run(&format!("{command} --json")).exits(0).json();
        words(&keys).for_each(|key| assert!(json.pointer(key).is_some(), "{command}: {key}"));
    }
}

#[test]
fn scenario_files_give_the_same_nets() {
    for (file, params) in interface("params") {
        let command = format!("plan '{RELEASE}/scenarios/{file}' --quick --backend flex --json");
        let planned = Sandbox::new().run(&command).exits(0).json();
        let layers = planned["layers"].as_array().unwrap().iter();
        assert_eq!(
            layers.map(|layer| layer["params"].as_u64().unwrap()).sum::<u64>(),
            params,
            "{file}"
        );
    }
}

#[test]
fn results_stay_whole_when_they_are_appended_to() {
    let (sandbox, before) =
        (Sandbox::new(), burn_meter::read(format!("{RELEASE}/results")).unwrap());
    assert_eq!((before.len(), before.iter().map(|record| record.phases.len()).sum()), (140, 2327));
    std::fs::create_dir(sandbox.path("results")).unwrap();
    for file in ["results/runs.csv", "results/phases.csv"] {
        sandbox.write(file, std::fs::read(format!("{RELEASE}/{file}")).unwrap());
    }
    sandbox.run("compare c3d-512 --from results").exits(0).says("pytorch");
    sandbox.run("run pixelcnn3d --quick --backend flex").exits(0);
    assert_eq!(sandbox.records()[..before.len()], before);
    sandbox.run(&format!("report {}", before[0].run.run_id)).exits(0);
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
