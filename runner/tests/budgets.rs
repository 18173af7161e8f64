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
        "input = [8, 150, 32]\nlayers = [{ op = 'lstm', out = 32, repeat = 2 }]",
    );
    for mib in [9, 18] {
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
fn padding_takes_a_prediction_no_memory() {
    let sandbox = Sandbox::new();
    let layers = "[{ op = 'pad', padding = [1, 2] }, { op = 'conv1d', out = 8, kernel = 2, padding = 'same' }]";
    sandbox.write("net.toml", format!("input = [4096, 8, 65536]\nlayers = {layers}"));
    let planned = sandbox.run("plan net.toml --backend flex --json").exits(0).json();
    assert!(planned["peak_bytes"].as_u64() > Some(3 * (8 << 30)), "{planned}");
}

#[test]
fn an_op_that_a_gpu_lacks_is_named() {
    let sandbox = Sandbox::new();
    let layers = "[{ op = 'conv2d', out = 2, kernel = 1 }, { op = 'upsample', mode = 'bilinear' }]";
    sandbox.write("net.toml", format!("input = [2, 2, 8, 8]\nlayers = {layers}"));
    sandbox.run("plan net.toml --backend cuda --by-rules").exits(0).says("will crash");
    for other in ["--backend flex", "--backend cuda --by-rules --variant lean"] {
        let planned = sandbox.run(&format!("plan net.toml {other}"));
        assert!(!planned.exits(0).stdout.contains("will crash"));
    }
}

#[test]
fn the_search_agrees_with_trying_every_size_on_small_nets() {
    use burn_repro_model::Job;
    use burn_repro_plan::{Target, budget::Search, predict_best};
    let layers = [
        "{ op = 'conv1d', out = 24, kernel = 3, padding = 1 }",
        "{ op = 'linear', out = 96 }",
        "{ op = 'max_pool1d', kernel = 2 }",
        "{ op = 'gelu' }",
        "{ op = 'layer_norm' }",
        "{ op = 'reshape', shape = [0, -1, 4] }",
    ];
    let (mut rng, mut searched) = (fastrand::Rng::with_seed(0), 0);
    while searched < 50 {
        let chosen = Vec::from_iter((0..3).map(|_| rng.choice(layers).unwrap())).join(", ");
        let net = format!(
            "input = [64, 7, 'n']\nlayers = [{chosen}, {}]\nsizes.n = 16\nlimits.n.max = 40",
            layers[1]
        );
        let scenario = burn_repro_scenarios::Scenario::parse("", &net).unwrap();
        let job = |variant: &str, more: &[String]| {
            let settings = scenario
                .settings(false, more)
                .map_err(|error| burn_repro_plan::Error::Settings(error.into()))?;
            Ok(Job::new(variant, settings, 2, 0))
        };
        let peak = |n: u64| {
            let job: Result<Job, _> = job("stock", &[format!("n={n}")]);
            Some(predict_best(&*scenario.model, &job.ok()?, Target::Flex).ok()?.peak())
        };
        let peaks = Vec::from_iter((1..=40).filter_map(|n| Some((n, peak(n)?))));
        let Some(&(_, allowed)) = rng.choice(&peaks).filter(|_| peak(16).is_some()) else {
            continue;
        };
        let expected = peaks.iter().rfind(|(_, peak)| *peak <= allowed).map(|(n, _)| *n);
        // The margin is a thirty-second, and at least 1.5 MiB. Which of them applies depends on the host's caches.
        let (model, budget) = (&*scenario.model, allowed + (allowed / 32).max(3 << 19));
        let search = Search {
            model,
            job: &job,
            target: Target::Flex,
            budget,
            on_try: &|_, _| {},
            as_given: None,
        };
        assert_eq!(search.largest("n", "stock").map(|largest| largest.size), expected, "{net}");
        searched += 1;
    }
}
