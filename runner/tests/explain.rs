//! `explain` and `plan`.

mod common;

use burn_meter::ledger::{Breakdown, Kind};
use common::Sandbox;
use serde_json::Value;

fn explain(sandbox: &Sandbox, args: &str) -> Value {
    sandbox.run(&format!("explain {args} --backend flex --json")).exits(0).json()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn each_thread_gets_its_cause_and_the_parts_add_up() {
    let sandbox = Sandbox::new();
    for (args, cause) in [
        ("split-regressor --quick", "activations"),
        ("giant-conv1d --set length=1e6", "workspace"),
        ("c3d-256 --variant im2col --steps 1 --set frames=8 --set side=96", "workspace"),
        ("pixelcnn3d", "nothing-unusual"),
        ("nas-growth --quick --variant kept", "graph-retained"),
        ("forward-without-backward --quick", "graph-retained"),
        ("kept-outputs --quick", "graph-retained"),
        ("giant-conv1d --set length=1e6 --variant lean", "optimizer-state"),
        ("kept-outputs --quick --variant lean", "parameters"),
    ] {
        let found = explain(&sandbox, args);
        assert_eq!(found["causes"][0], cause, "{args}: {}", found["by_kind"]);
        let (peak, recorded) = (
            number(&found["peak_bytes"]),
            sandbox.records().pop().unwrap().run.peak_bytes.unwrap(),
        );
        assert_eq!(found["by_kind"].as_object().unwrap().values().map(number).sum::<u64>(), peak);
        assert!(
            peak == recorded && number(&found["by_kind"]["other"]) < peak / 100,
            "{args}: {peak} of {recorded}"
        );
    }
    sandbox
        .run("explain split-regressor --quick --backend flex")
        .exits(0)
        .says("is in temporal")
        .says("burn_lean::chunked")
        .says("expected peak");
}

#[test]
fn the_giant_filter_is_seven_tensors_and_after_an_oom_what_was_alive() {
    let sandbox = Sandbox::new();
    let tensors = |found: &Value| {
        ["inputs", "parameters", "optimizer_state", "workspace"]
            .map(|kind| (number(&found["by_kind"][kind]) + 100_000) / 20_000_000)
    };
    let found = explain(&sandbox, "giant-conv1d --set length=1e6");
    assert_eq!((tensors(&found), &found["peak_at"]["layer"]), ([1, 1, 2, 3], &"conv".into()));
    assert_eq!(
        (&found["layers"][0]["params"], &found["layers"][0]["output_shapes"]),
        (&5_000_001.into(), &serde_json::json!([[1, 1, 1]]))
    );
    let found = explain(&sandbox, "giant-conv1d --set length=1e6 --memory-limit 123MiB");
    assert_eq!(
        (tensors(&found), &found["status"], &found["peak_at"]["step"]),
        ([1, 1, 2, 2], &"oom".into(), &2.into())
    );
}

#[test]
fn the_breakdown_reaches_the_report_the_page_and_the_trace() {
    let sandbox = Sandbox::new();
    explain(&sandbox, "split-regressor --quick --trace trace.json");
    sandbox
        .run("report --html page.html")
        .exits(0)
        .says("| saved activations |")
        .says("Cause: activations")
        .says("| temporal.conv2 |");
    assert!(std::fs::read_to_string(sandbox.path("page.html")).unwrap().contains("memory by kind"));
    let trace: Value =
        serde_json::from_slice(&std::fs::read(sandbox.path("trace.json")).unwrap()).unwrap();
    let slices = |name: &str| {
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["name"] == name)
            .count()
    };
    assert_eq!([slices("step 2 backward"), slices("temporal.conv2")], [1, 6]);
}

#[test]
fn plan_predicts_every_scenario_and_warns_before_a_run() {
    let sandbox = Sandbox::new();
    for name in burn_repro_scenarios::built_in_names() {
        for (backend, variant) in
            [("flex", "stock"), ("flex", "lean"), ("wgpu", "lean"), ("cuda", "stock")]
        {
            let planned = sandbox
                .run(&format!("plan {name} --backend {backend} --variant {variant} --json"))
                .exits(0)
                .json();
            assert!(
                number(&planned["peak_bytes"]) > 0
                    && planned["caveat"].as_str().unwrap().is_empty() == (backend == "flex")
            );
        }
    }
    let terabytes =
        sandbox.run("plan giant-conv1d --set length=1e11 --backend flex --json").exits(0).json();
    assert_eq!(number(&terabytes["peak_bytes"]) / 2_000_000_000_000, 7);
    assert!(!sandbox.path("results").exists());
    sandbox
        .run("run giant-conv1d --set length=1e6 --memory-limit 100MiB --backend flex")
        .exits(0)
        .says("stock should need 134 MiB");
}

#[test]
fn what_a_budget_proposes_runs_within_it() {
    let (sandbox, job) = (
        Sandbox::new().on_one_thread(),
        "split-regressor --set batch=2 --set width=16 --backend flex",
    );
    let plan = |budget: &str| {
        sandbox.run(&format!("plan {job} --budget {budget} --json")).exits(0).json()["budget"]
            .take()
    };
    assert_eq!(plan("1MiB")["fits"], false);
    let mut earlier = 0;
    for budget in ["9MiB", "16MiB", "64MiB"] {
        let planned = plan(budget);
        let ran = sandbox
            .run(&format!(
                "run split-regressor --backend flex {} --memory-limit {budget} --json",
                planned["flags"].as_str().unwrap()
            ))
            .json();
        assert!(
            planned["fits"] == true
                && ran[0]["status"] == "ok"
                && number(&ran[0]["peak_bytes"]) > earlier,
            "{planned}{ran}"
        );
        earlier = number(&ran[0]["peak_bytes"]);
    }
    let largest = number(&plan("200MiB")["largest_batch"]["stock"]);
    for (batch, status) in [(largest, "ok"), (largest + 1, "oom")] {
        let ran = sandbox.run(&format!("run {job} --set batch={batch} --variant stock --steps 2 --memory-limit 200MiB --json")).json();
        assert_eq!(ran[0]["status"], status, "batch {batch}");
    }
}

#[test]
fn what_a_checkpoint_recomputes_is_activations_and_not_gradients() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "deep.toml",
        "input = [1024, 256]\nlayers = [{ op = \"linear\", out = 256, repeat = 24, shared = true }]",
    );
    explain(&sandbox, "deep.toml --variant lean --set checkpoints=1");
    let stored = sandbox.records().pop().unwrap().run.breakdown;
    let timeline = serde_json::from_str::<Breakdown>(&stored).unwrap().timeline;
    let most = |kind: Kind| timeline.iter().map(|(_, held)| held[kind as usize] >> 20).max();
    // Twelve recomputed layers keep 1 MiB each, and a gradient has 1 MiB.
    assert!(most(Kind::Activations) >= Some(12) && most(Kind::Gradients) <= Some(4));
}

#[test]
fn a_new_batch_leaves_the_weights_and_the_optimizers_state_where_they_were_booked() {
    const MIB: f64 = (1 << 20) as f64;
    let layers = "layers = [{ op = 'linear', out = 1024 }]";
    for (net, expected) in [
        (
            format!("input = [2048, 1024]\n{layers}\n[loop]\nmode = 'eval'\nkeep = 'outputs'"),
            [16.0, 4.0, 0.0],
        ),
        (
            format!("{layers}\n[loop]\ninputs = [[1024, 1024], [512, 1024], [2048, 1024]]"),
            [16.0, 4.0, 8.0],
        ),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("net.toml", &net);
        for command in ["explain", "plan"] {
            let found = sandbox.run(&format!("{command} net.toml --backend flex --json")).json();
            let mib = ["inputs", "parameters", "optimizer_state"]
                .map(|kind| (number(&found["by_kind"][kind]) as f64 / MIB).round());
            assert_eq!(mib, expected, "{command} of\n{net}");
        }
    }
}
