mod common;

use common::Sandbox;

const WIDE: &str = "input = [64, 16, 32, 32]\nlayers = [{ op = 'conv2d', out = 16, kernel = 3, padding = 1 }, \
    { op = 'tanh', repeat = 6 }, { op = 'upsample', scale = 2 }, { op = 'sigmoid', repeat = 3 }, { op = 'global_avg_pool' }]";

#[test]
fn a_buried_wrong_gradient_shrinks_to_its_layer() {
    let sandbox = Sandbox::new().with_net("buried.toml");
    let command = "shrink buried.toml --while mismatch --backends flex --output small.toml --json";
    let found = sandbox.run(command).exits(0).json();
    assert!(
        found["layers"].as_u64().unwrap() <= 2 && found["params"].as_u64().unwrap() <= 100,
        "{found}"
    );
    sandbox.run("verify small.toml --backends flex").exits(1);
    assert!(!sandbox.path("results").exists());
    sandbox.run("export small.toml --output project").exits(0);
    assert!(sandbox.path("project/src/check.rs").exists());
}

#[test]
fn what_runs_out_of_memory_still_does_when_it_is_shrunk() {
    let sandbox = Sandbox::new();
    sandbox.write("wide.toml", WIDE);
    let found = sandbox
        .run("shrink wide.toml --while oom --memory-limit 40MiB --backends flex --output small.toml --json")
        .exits(0)
        .json();
    assert!(found["layers"].as_u64().unwrap() <= 6, "{found}");
    let rows =
        sandbox.run("run small.toml --variant stock --backend flex --memory-limit 40MiB --json");
    assert_eq!(rows.exits(0).json()[0]["status"], "oom");
}

#[test]
fn a_ratio_of_peaks_holds_for_the_shrunk_net() {
    let sandbox = Sandbox::new().on_one_thread();
    sandbox.write("conv.toml", "input = [8, 8, 64, 64]\nlayers = [{ op = 'tanh', repeat = 3 }, { op = 'conv2d', out = 8, kernel = 7 }, { op = 'tanh' }]");
    let command =
        "shrink conv.toml --while 'peak-ratio>2' --backends flex --output small.toml --json";
    assert_eq!(sandbox.run(command).exits(0).json()["layers"], 1);
    let rows = sandbox.run("run small.toml --backend flex --json").exits(0).json();
    let peak = |at: usize| rows[at]["peak_bytes"].as_f64().unwrap();
    assert!(peak(0) > 1.9 * peak(1), "{rows}");
}

#[test]
fn a_condition_that_does_not_hold_is_refused_and_nothing_is_written() {
    let sandbox = Sandbox::new();
    for condition in ["oom", "crashed", "mismatch", "'peak-ratio>1000'"] {
        sandbox
            .run(&format!(
                "shrink c3d-512 --quick --while {condition} --backends flex --output small.toml"
            ))
            .exits(2)
            .says("does not hold at the start");
        assert!(!sandbox.path("small.toml").exists());
    }
    sandbox.run("shrink c3d-512 --while peak-ratio --output small.toml").exits(2).says("quotes");
}

#[test]
fn a_file_of_the_users_is_never_the_output() {
    let sandbox = Sandbox::new();
    sandbox.write("wide.toml", WIDE);
    sandbox
        .run("shrink wide.toml --while oom --memory-limit 40MiB --output wide.toml")
        .exits(2)
        .says("it exists");
    assert_eq!(std::fs::read_to_string(sandbox.path("wide.toml")).unwrap(), WIDE);
}
