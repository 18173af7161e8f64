//! `compare`, `sweep`, `verify` and `report`.

mod common;

use burn_meter::Record;
use common::Sandbox;

/// Stores the sandbox's runs again under `folder`, changed.
fn store_changed(sandbox: &Sandbox, folder: &str, change: impl Fn(&mut Record)) {
    for mut record in sandbox.records() {
        record.run.run_id += folder;
        change(&mut record);
        burn_meter::append(sandbox.path(folder), &record).unwrap();
    }
}

fn set_step(record: &mut Record, [min, median, max]: [f64; 3]) {
    (record.run.step_ms_min, record.run.step_ms, record.run.step_ms_max) =
        (Some(min), Some(median), Some(max));
    // A run on a busy machine gets no ratio, and these times were not measured on one.
    record.run.warnings.clear();
}

#[test]
fn compare_interleaves_and_shows_a_missing_backend() {
    let sandbox = Sandbox::new();
    let outcome = sandbox
        .run("compare pixelcnn3d --quick --backends flex,pytorch --python ./nothing --repeat 2");
    outcome.exits(2).says("flex/lean").says("unavailable").says("Ratios are to flex/stock");
    let variants: Vec<String> =
        sandbox.records().into_iter().map(|record| record.run.variant).collect();
    assert_eq!(variants, ["stock", "lean", "stock", "lean"]);
}

#[test]
fn stored_rows_merge_with_warnings_and_noise_is_marked() {
    let sandbox = Sandbox::new();
    sandbox.run("run pixelcnn3d --quick --backend flex").exits(0);
    store_changed(&sandbox, "a", |record| {
        set_step(
            record,
            if record.run.variant == "stock" { [9.0, 10.0, 12.0] } else { [8.0, 9.0, 9.5] },
        )
    });
    store_changed(&sandbox, "b", |record| {
        set_step(record, [19.0, 20.0, 21.0]);
        record.run.cpu = "Another CPU".into();
        record.run.settings += if record.run.variant == "lean" { "0" } else { "" };
    });
    let outcome = sandbox.run("compare --from a b/runs.csv a/runs.csv").exits(0);
    let outcome =
        outcome.says("≈ 0.90").says(" 2.00").says("differ in hardware").says("differ in sizes");
    assert!(!outcome.stdout.contains("≈ 2.00"));
    assert_eq!(sandbox.run("compare --from a a --json").json().as_array().unwrap().len(), 2);
}

#[test]
fn a_regression_in_memory_or_time_exits_with_1() {
    let sandbox = Sandbox::new();
    sandbox.run("run pixelcnn3d --quick --backend flex").exits(0);
    store_changed(&sandbox, "before", |record| set_step(record, [9.0, 10.0, 11.0]));
    store_changed(&sandbox, "slower", |record| set_step(record, [12.0, 13.0, 14.0]));
    store_changed(&sandbox, "smaller", |record| {
        set_step(record, [1e6; 3]);
        record.run.peak_bytes = record.run.peak_bytes.map(|peak| peak / 4);
    });
    sandbox
        .run("compare --from slower --baseline before --fail-above 10%")
        .exits(1)
        .says("regression: pixelcnn3d flex/stock step");
    sandbox.run("compare --from slower --baseline before --fail-above 50%").exits(0);
    sandbox
        .run("compare pixelcnn3d --quick --backends flex --repeat 1 --baseline smaller")
        .exits(1)
        .says("regression: pixelcnn3d flex/lean peak");
    sandbox
        .run("compare pixelcnn3d --backends flex --baseline before")
        .exits(2)
        .says("no finished run");
}

#[test]
fn sweep_carries_on_past_an_oom_and_finds_the_exponent() {
    let sandbox = Sandbox::new();
    let sweep = "sweep giant-conv1d --over length=1e6,1e9,2e6 --over channels=2,4 --variant lean --memory-limit 1GiB --backend flex";
    sandbox.run(sweep).exits(0).says("oom in setup").says("(∝ length^0.9").says("(∝ channels^0.9");
    assert_eq!(sandbox.records().len(), 6);
    sandbox.run("report --html page.html").exits(0).says("The first error");
    assert!(
        std::fs::read_to_string(sandbox.path("page.html")).unwrap().contains("peak over length")
    );
}

#[test]
fn a_report_covers_the_latest_invocation_and_keeps_notes_as_text() {
    let sandbox = Sandbox::new();
    sandbox.run("run giant-conv1d --quick --backend flex").exits(0);
    let folder = sandbox.path("results").display().to_string();
    sandbox.run(&format!("run pixelcnn3d --quick --backend flex --results {folder} --note '<script>|*x* {folder}'")).exits(0);

    let report = sandbox
        .run("report --html page.html")
        .exits(0)
        .says("burn-repro run pixelcnn3d --quick --backend flex\n");
    let report =
        report.says(r"&lt;script&gt;\|\*x\*").says("burn 0.22.1").says("| optimizer |").stdout;
    let headings: Vec<&str> = report.lines().filter_map(|line| line.strip_prefix("## ")).collect();
    assert_eq!(
        headings,
        ["Summary", "Describe the bug", "To Reproduce", "Expected behavior", "Additional context"]
    );
    let page = std::fs::read_to_string(sandbox.path("page.html")).unwrap();
    assert!(
        page.matches("<svg").count() >= 3 && !page.contains("<script") && !page.contains("src=")
    );
    assert!([report, page].iter().all(|text| !text.contains("giant") && !text.contains(&folder)));

    sandbox
        .run(&format!("report {}", sandbox.records()[0].run.run_id))
        .exits(0)
        .says("giant-conv1d");
    sandbox.run("report nonsense").exits(2).says("`nonsense`");
}

#[test]
fn every_scenario_verifies_on_flex() {
    let sandbox = Sandbox::new();
    for name in burn_repro_scenarios::built_in_names() {
        sandbox
            .run(&format!("verify {name} --quick --backends flex --seed 7"))
            .exits(0)
            .says("passed");
    }
}

#[test]
fn the_pixelcnn_verifies_at_a_size_that_it_recomputes() {
    Sandbox::new()
        .run("verify pixelcnn3d --set side=16 --set channels=16 --backends flex")
        .exits(0)
        .says("passed");
}

#[test]
fn verify_dumps_safetensors() {
    let sandbox = Sandbox::new();
    sandbox.run("verify giant-conv1d --quick --backends flex --dump out").exits(0);
    for (file, tensor) in [
        ("given", "input.signal"),
        ("given", "weight.conv.weight"),
        ("flex-lean", "gradient.conv.weight"),
    ] {
        let bytes = std::fs::read(sandbox.path(&format!("out/{file}.safetensors"))).unwrap();
        assert_eq!(
            safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor(tensor).unwrap().shape(),
            [1, 5, 8000]
        );
    }
}
