//! `list`, `doctor` and `run`, and bad input to every command.

mod common;

use common::Sandbox;

#[test]
fn every_variant_of_every_scenario_runs_and_gets_a_verdict() {
    let sandbox = Sandbox::new();
    for scenario in sandbox.run("list --json").exits(0).json().as_array().unwrap() {
        let name = scenario["name"].as_str().unwrap();
        let outcome =
            sandbox.run(&format!("run {name} --quick --variant all --backend flex")).exits(0);
        // The zoo's models come with no report.
        if !burn_repro_scenarios::Scenario::load(name).unwrap().reported.is_empty() {
            outcome.says("Reported: ").says("reproduce");
        }
        let records = sandbox.records();
        let runs: Vec<_> = records.iter().filter(|record| record.run.scenario == name).collect();
        let runs = &runs[usize::from(name == "wide-kernel")..];
        assert_eq!(runs.len(), scenario["variants"].as_array().unwrap().len());
        assert!(runs.iter().all(|record| record.run.steps_done == record.run.steps
            && record.run.first_step_ms.is_some()));
        let peak = |variant: &str| {
            runs.iter()
                .find(|record| record.run.variant == variant)
                .unwrap()
                .run
                .peak_bytes
                .unwrap()
        };
        assert!(peak("lean") < peak("stock"), "{name}");
    }
}

#[test]
fn json_has_the_columns_of_the_csv() {
    let sandbox = Sandbox::new();
    let outcome = sandbox
        .run("run pixelcnn3d --json --note '=hi, \"you\"' --results results")
        .exits(0)
        .says("Using flex");
    let row = &outcome.json()[0];
    let header = std::fs::read_to_string(sandbox.path("results/runs.csv")).unwrap();
    assert!(header.lines().next().unwrap().split(',').eq(row.as_object().unwrap().keys()));
    assert_eq!((&row["params"], &row["note"]), (&444.into(), &"=hi, \"you\"".into()));
    assert_eq!(row["command"], "burn-repro run pixelcnn3d");
    assert!(row["reserved_bytes"].is_null() && row["step_ms"].is_f64());
}

#[test]
fn verdicts_follow_the_measurements() {
    let sandbox = Sandbox::new();
    sandbox
        .run("run pixelcnn3d")
        .says("prints 14,832.59 MB")
        .says("it is 2.31 MB")
        .says("does not reproduce");
    sandbox
        .run("run split-regressor --quick --variant all")
        .says("still needs every chunk's")
        .says("Verdict: reproduces");
    sandbox
        .run("run nas-growth --quick --variant all")
        .says("kept leaks")
        .says("stock does not leak");
    sandbox
        .run("run c3d-256 c3d-512 --quick --variant stock")
        .says("From width 256 to 512")
        .says("no tenfold jump");
    sandbox.run("run c3d-512 --quick --variant lean").says("undecided");
}

#[test]
fn bad_input_is_named_and_nothing_runs() {
    let sandbox = Sandbox::new();
    for (args, message) in [
        ("run c3d512", "did you mean `c3d-512`"),
        ("run c3d-512 --variant laen", "did you mean `lean`"),
        ("run c3d-512 --set widht=3", "did you mean `width`"),
        ("run c3d-512 --backend cdua", "did you mean `cuda`"),
        ("run c3d-512 --set batch=0", "the least is batch=1"),
        ("run c3d-512 --set batch=-4", "batch=-4 is too small"),
        ("run c3d-512 --set batch=1.5", "not a whole number"),
        ("run c3d-512 --set side=99999999999", "side=99999999999 is too large"),
        ("run c3d-512 --set side=99999999999999999999999", "too large"),
        ("run c3d-512 --set side=8", "the least is side=16"),
        ("run giant-conv1d --set length=10 --set kernel=11", "the most is kernel=10"),
        ("run nas-growth --set from=9 --set to=3", "the most is from=3"),
        ("run pixelcnn3d nope", "unknown scenario `nope`"),
        ("run missing.toml", "missing.toml"),
        ("run pixelcnn3d --steps 0", "--steps"),
        ("run pixelcnn3d --memory-limit lots", "such as 12GiB"),
        ("run pixelcnn3d --timeout -1s", "such as 90s"),
        ("run pixelcnn3d --backend flex --device 3", "--device 0"),
        ("run pixelcnn3d --backend pytorch --python ./nothing", "--python"),
        ("sweep pixelcnn3d --over side=4,0", "side=0"),
        ("verify nas-growth --variant kept", "nothing to verify"),
        ("compare --from nothing.csv", "nothing.csv"),
        ("report", "results"),
    ] {
        let outcome = sandbox.run(args).exits(2).says(message);
        assert!(
            !outcome.stderr.contains("panicked") && !sandbox.path("results").exists(),
            "{args}"
        );
    }
}

#[test]
#[cfg(not(feature = "cuda"))]
fn a_missing_backend_never_falls_back() {
    let sandbox = Sandbox::new();
    sandbox.run("run pixelcnn3d --backend cuda").exits(2).says("--features cuda");
    sandbox
        .run("doctor --python ./nothing")
        .exits(0)
        .says("flex works")
        .says("cuda is not available")
        .says("pip install");
}

#[test]
fn results_that_cannot_be_stored_are_found_before_the_run() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    sandbox.write("runs.csv", "mine,yours\n1,2\n");
    for (folder, message) in [("file/results", "cannot create"), (".", "left untouched")] {
        let outcome =
            sandbox.run(&format!("run pixelcnn3d --results {folder}")).exits(2).says(message);
        assert!(!outcome.stderr.contains("peak"));
    }
}

#[test]
fn concurrent_runners_lose_nothing() {
    let sandbox = Sandbox::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| sandbox.run("run pixelcnn3d --quick").exits(0));
        }
    });
    let phases: Vec<usize> = sandbox.records().iter().map(|record| record.phases.len()).collect();
    assert_eq!(phases, [11; 8]);
}
