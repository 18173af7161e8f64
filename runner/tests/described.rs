//! Scenario files through the binary, and the behaviour of the built-in ones at small sizes.

mod common;

use burn_meter::{Phase, Record};
use common::Sandbox;

const NETS: [&str; 4] = ["images.toml", "volumes.toml", "sequences.toml", "captured.toml"];

fn live(record: &Record, step: u32, phase: Phase) -> u64 {
    record.phase(step, phase).unwrap().live_bytes.unwrap()
}

#[test]
fn a_new_file_runs_from_windows_too_and_its_report_includes_it() {
    let sandbox = Sandbox::new();
    sandbox.run("new net").exits(0);
    sandbox.run("new net.toml").exits(2).says("net.toml");
    let text = std::fs::read_to_string(sandbox.path("net.toml")).unwrap();
    sandbox.write("net.toml", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    sandbox
        .run("run net.toml --quick --set batch=3 --backend flex")
        .exits(0)
        .says("batch=3 side=32");
    sandbox.run("report").exits(0).says(text.trim_end()).says("burn-repro run net.toml");
    sandbox.write("huge.toml", "#".repeat(2 << 20));
    sandbox.run("run huge.toml").exits(2).says("at most 1.0 MiB");
}

#[test]
fn lean_matches_stock_for_every_op_with_and_without_checkpoints() {
    for net in NETS {
        let sandbox = Sandbox::new().with_net(net);
        for checkpoints in [0, 3] {
            sandbox
                .run(&format!("verify {net} --backends flex --set checkpoints={checkpoints}"))
                .exits(0);
        }
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_matches_for_every_op() {
    for net in NETS.into_iter().chain(["functions.toml"]) {
        Sandbox::new()
            .with_net(net)
            .run(&format!("verify {net} --backends pytorch --set checkpoints=2"))
            .exits(0);
    }
}

#[test]
fn a_described_c3d_is_the_crates() {
    let sandbox = Sandbox::new().with_net("c3d.toml").on_one_thread();
    sandbox.run("run c3d-512 c3d.toml --quick --steps 2 --backend flex").exits(0);
    let records = sandbox.records();
    for (own, described) in records.iter().zip(&records[2..]) {
        assert_eq!(own.run.params, described.run.params);
        let [own, described] = [own, described].map(|record| record.run.peak_bytes.unwrap());
        assert!(own.abs_diff(described) < own / 20, "{own} against {described}");
    }
}

#[test]
fn graphs_without_a_backward_pass_pile_up_unless_lean() {
    let sandbox = Sandbox::new();
    sandbox
        .run("run forward-without-backward --quick --backend flex")
        .exits(0)
        .says("grows by 3.0 MiB a step")
        .says("Verdict: reproduces");
    sandbox.run("run kept-outputs --quick --backend flex").exits(0).says("Verdict: reproduces");
    for lean in sandbox.records().iter().filter(|record| record.run.variant == "lean") {
        assert!(
            live(lean, 10, Phase::Forward).saturating_sub(live(lean, 2, Phase::Forward)) < 1 << 20
        );
    }
}

#[test]
fn the_other_reports_get_their_verdicts() {
    let sandbox = Sandbox::new();
    sandbox
        .run("run shared-linear --quick --backend flex")
        .exits(0)
        .says("16,512")
        .says("Verdict: reproduces");
    sandbox
        .run("run wide-kernel --quick --backend flex")
        .exits(0)
        .says("with kernel=5")
        .says("does not reproduce");
    sandbox
        .run("run growing-input --quick --backend flex")
        .exits(0)
        .says("has no pool")
        .says("does not reproduce");
    sandbox
        .run("run unet2d --set side=128 --steps 1 --backend flex")
        .exits(0)
        .says("7,762,465")
        .says("Verdict: reproduces");
    let records = sandbox.records();
    let growing = records.iter().find(|record| record.run.scenario == "growing-input").unwrap();
    assert_eq!(
        (live(growing, 10, Phase::Setup) - live(growing, 9, Phase::Setup) + 8192) / 65_536,
        1
    );
}

#[test]
fn habits_and_half_precision() {
    let sandbox = Sandbox::new();
    let net = "input = [256, 1024]\nlayers = [{ op = \"linear\", out = 1024 }]\n";
    let files = [
        ("plain", ""),
        ("half", "dtype = \"bf16\""),
        ("kept", "[loop]\nkeep = \"outputs\""),
        ("rebuilt", "[loop]\nrebuild = true\ncleanup = true"),
    ];
    for (name, extra) in files {
        sandbox.write(&format!("{name}.toml"), format!("{net}{extra}"));
        sandbox.run(&format!("run {name}.toml --variant stock --backend flex")).exits(0);
    }
    let [plain, half, kept, rebuilt] = &sandbox.records()[..] else { panic!("four runs") };
    let mebibytes = |bytes: u64| (bytes + (1 << 19)) >> 20;
    assert_eq!([plain, half].map(|record| mebibytes(live(record, 0, Phase::Setup))), [6, 3]);
    assert_eq!(half.run.dtype, "bf16");
    assert_eq!(mebibytes(live(kept, 3, Phase::Optimizer) - live(kept, 2, Phase::Optimizer)), 1);
    assert_eq!(mebibytes(live(rebuilt, 2, Phase::Optimizer) - live(rebuilt, 3, Phase::Setup)), 8);
}

#[test]
fn a_net_without_weights_still_trains() {
    let sandbox = Sandbox::new();
    sandbox
        .write("net.toml", "input = [2, 3, 8, 8]\nlayers = [{ op = \"max_pool2d\", kernel = 2 }]");
    sandbox.run("run net.toml --backend flex").exits(0);
}
