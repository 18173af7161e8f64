//! `plan --budget` against trying every size, and against runs.

mod common;

use common::Sandbox;
use serde_json::Value;

fn budget(sandbox: &Sandbox, args: &str) -> Value {
    sandbox.run(&format!("plan {args} --json")).exits(0).json()["budget"].take()
}

#[test]
fn sizes_that_cannot_be_built_do_not_end_the_search() {
    let sandbox = Sandbox::new();
    let found = budget(&sandbox, "unet2d --backend flex --budget 24GiB --over side");
    let side = found["largest"]["stock"].as_u64().unwrap();
    let peak = |side: u64| {
        let plan = format!("plan unet2d --backend flex --set side={side} --json");
        sandbox.run(&plan).exits(0).json()["peak_bytes"].as_u64().unwrap()
    };
    assert!(side >= 1024 && peak(side) < 24 << 30 && peak(side + 32) > 24 << 30, "{side}");
}

#[test]
fn leans_largest_size_is_the_largest_at_any_setting_and_runs() {
    let sandbox = Sandbox::new();
    let block = "{ op = 'linear', out = 512 }, { op = 'tanh' }, { op = 'linear', out = 128 }";
    let layers = "layers = [{ op = 'block', repeat = 8 }]";
    sandbox
        .write("net.toml", format!("input = [64, 128]\n{layers}\nblocks.block.layers = [{block}]"));
    let found = budget(&sandbox, "net.toml --backend flex --budget 40MiB");
    let batch = found["largest"]["lean"].as_u64().unwrap();
    assert_eq!(
        budget(
            &sandbox,
            &format!("net.toml --backend flex --budget 40MiB --set batch={}", batch + 1)
        )["fits"],
        false
    );
    let flags = found["largest_flags"]["lean"].as_str().unwrap();
    let run = format!("run net.toml --backend flex {flags} --memory-limit 40MiB --json");
    assert_eq!(sandbox.run(&run).json()[0]["status"], "ok");
}

#[test]
fn the_command_for_a_recurrent_net_runs_within_its_budget() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "net.toml",
        "input = [8, 500, 32]\nlayers = [{ op = 'lstm', out = 32, repeat = 2 }]",
    );
    for mib in [30, 60] {
        let found = budget(&sandbox, &format!("net.toml --backend flex --budget {mib}MiB"));
        let flags = found["flags"].as_str().unwrap();
        let run = format!("run net.toml --backend flex {flags} --memory-limit {mib}MiB --json");
        assert_eq!(sandbox.run(&run).json()[0]["status"] == "ok", found["fits"], "{found}");
    }
}

#[test]
fn a_search_stops_at_the_files_limits_and_a_run_beyond_them_is_refused() {
    let sandbox = Sandbox::new();
    let net = "input = [2, 'tokens', 8]\nlayers = [{ op = 'linear', out = 8 }]\nsizes.tokens = 16";
    sandbox.write("net.toml", format!("{net}\nlimits.tokens = {{ max = 1000 }}"));
    let found = budget(&sandbox, "net.toml --backend flex --budget 1GiB --over tokens");
    assert_eq!(found["largest"], serde_json::json!({ "stock": 1000, "lean": 1000 }));
    sandbox.run("run net.toml --backend flex --set tokens=1001").exits(2).says("[limits]");
}

#[test]
fn without_a_card_the_context_is_assumed_and_counted() {
    let sandbox = Sandbox::new().with_net("one-buffer.toml");
    if !cfg!(feature = "cuda") {
        let planned = sandbox.run("plan pixelcnn3d --backend cuda --json").exits(0);
        assert!(
            planned.says("assumed to take 512 MiB").json()["card_bytes"].as_u64() > Some(512 << 20)
        );
    }
    assert_eq!(budget(&sandbox, "one-buffer.toml --backend cuda --budget 2GiB")["fits"], false);
}

#[test]
fn a_dtype_can_be_set_and_is_in_the_heading() {
    let sandbox = Sandbox::new().with_net("wide-conv.toml");
    let weights = |flags: &str| {
        let plan = format!("plan wide-conv.toml --backend cuda --by-rules {flags} --json");
        sandbox.run(&plan).exits(0).json()["by_kind"]["parameters"].as_u64().unwrap()
    };
    assert_eq!(weights(""), 2 * weights("--set dtype=bf16"));
    sandbox.run("plan wide-conv.toml --backend flex --set dtype=bf16").says(") in bf16");
    sandbox.run("plan wide-conv.toml --set dtype=fp8").exits(2).says("dtype");
}

#[test]
fn an_op_that_a_gpu_lacks_is_named() {
    let sandbox = Sandbox::new();
    let layers = "[{ op = 'conv2d', out = 2, kernel = 1 }, { op = 'upsample', mode = 'bilinear' }]";
    sandbox.write("net.toml", format!("input = [2, 2, 8, 8]\nlayers = {layers}"));
    sandbox.run("plan net.toml --backend cuda --by-rules").exits(0).says("will crash");
    assert!(!sandbox.run("plan net.toml --backend flex").stdout.contains("will crash"));
}
