//! `plan` and the cures against measurements. `just survey` does the same on random nets.

mod common;

use common::Sandbox;

const MIB: f64 = 1048576.0;

/// One for each kind of net that is easy to get wrong.
const NETS: &[&str] = &[
    "input = [2, 2048]\noptimizer = 'adamw'\nlayers = [{ op = 'linear', out = 2048 }]",
    "input = [1, 1, 4000000]\nloss = 'mean'\noptimizer = 'sgd'\nlayers = [{ op = 'conv1d', out = 1, kernel = 3 }]",
    "input = [2, 9]\nlayers = [{ op = 'embedding', count = 30000, out = 256 }]",
    "input = [170, 8, 9000]\ndtype = 'bf16'\nlayers = [{ op = 'conv1d', out = 8, kernel = 1, stride = 2 }]",
    "input = [95, 1, 25, 9, 9]\nlayers = [{ op = 'conv3d', out = 32, kernel = [4, 5, 5], stride = 3, padding = [2, 2, 4], bias = false }]",
    "input = [4, 32, 97, 128]\nlayers = [{ op = 'batch_norm', name = 't' }, { op = 'relu', from = 't' }, { op = 'relu', from = 't' }]",
    "input = [512, 1024]\nlayers = [{ op = 'relu', name = 't' }, { op = 'tanh' }, { op = 'linear', out = 2 }, { op = 'layer_norm', from = 't' }]\n[loop]\nsteps = 20",
    "input = [8, 16, 96, 96]\nlayers = [{ op = 'batch_norm', name = 't' }, { op = 'conv2d', out = 16, kernel = 1 }, { op = 'batch_norm' }, { op = 'layer_norm', from = 't' }]",
    "input = [96, 12, 802, 2]\nlayers = [{ op = 'dropout', p = 0.25, name = 't' }, { op = 'layer_norm', axes = 2 }, { op = 'add', with = 't' }]",
    "input = [58, 45, 14, 38]\ndtype = 'bf16'\nlayers = [{ op = 'group_norm', groups = 3 }, { op = 'tanh' }, { op = 'silu' }, { op = 'global_avg_pool' }]",
    "input = [10, 1, 72051]\ndtype = 'bf16'\nlayers = [{ op = 'sigmoid' }, { op = 'max_pool1d', kernel = 2, stride = 1 }, { op = 'batch_norm' }]",
    "input = [1, 12, 400, 500]\ndtype = 'f16'\nlayers = [{ op = 'conv2d', out = 16, kernel = 3 }, { op = 'batch_norm' }, { op = 'max_pool2d', kernel = 2 }, { op = 'upsample', scale = 2 }]",
    "input = [3000, 900]\ndtype = 'f16'\nlayers = [{ op = 'linear', out = 1200 }, { op = 'layer_norm' }, { op = 'linear', out = 5 }]",
    "input = [1, 8, 400, 400]\ndtype = 'f16'\nlayers = [{ op = 'conv2d', out = 8, kernel = 3 }, { op = 'layer_norm', axes = 3 }]",
    "input = [4, 700]\ndtype = 'bf16'\nlayers = [{ op = 'embedding', count = 30000, out = 256, name = 't' }, { op = 'attention', with = ['t', 't'], heads = 4 }]",
    "input = [2, 500000]\nlayers = [{ op = 'batch_norm' }]",
    "input = [64, 4096]\nlayers = [{ op = 'layer_norm' }, { op = 'tanh' }]\n[loop]\nmode = 'forward'\nsteps = 12",
    "input = [8, 500, 32]\nlayers = [{ op = 'lstm', out = 32, repeat = 2 }, { op = 'linear', out = 4 }]",
    "input = [2, 300, 8]\nlayers = [{ op = 'gru', out = 16, bias = false }]\n[loop]\nmode = 'forward'\nsteps = 5",
    "input = [1, 2048, 256]\nlayers = [{ op = 'attention', with = ['input', 'input'], heads = 8, causal = true }]\n[loop]\nmode = 'eval'\nsteps = 1",
    "input = [2000, 500]\nlayers = [{ op = 'linear', out = 500 }, { op = 'tanh' }, { op = 'silu' }, { op = 'linear', out = 2, from = 'input' }]\n[loop]\nrebuild = true\nsteps = 9",
    "input = [1, 300, 1500]\nlayers = [{ op = 'layer_norm' }, { op = 'concat', axis = 1, with = 'input' }, { op = 'layer_norm', axes = 2 }]\n[loop]\nmode = 'eval'\nkeep = 'outputs'\nsteps = 6",
    "input = [1, 4, 117832, 2]\nlayers = [{ op = 'relu', name = 'a' }, { op = 'concat', with = 'a' }, { op = 'batch_norm' }, { op = 'max', axes = [-1] }, { op = 'hard_swish' }]",
    "input = [1, 2, 44601, 13]\nloss = 'cross_entropy'\ndtype = 'bf16'\nlayers = [{ op = 'rms_norm' }]",
    "input = [1112, 102, 4]\nlayers = [{ op = 'pad', padding = [1, 2] }, { op = 'silu' }, { op = 'selu' }, { op = 'silu' }, { op = 'layer_norm' }]",
    "input = [11, 2, 59724, 1]\nlayers = [{ op = 'layer_norm', name = 'a' }, { op = 'batch_norm' }, { op = 'sub', with = 'a' }, { op = 'tanh' }]",
    "input = [55, 54, 244]\nlayers = [{ op = 'conv1d', out = 13, kernel = 5, stride = 2 }]",
    "input = [490, 85, 24]\nlayers = [{ op = 'silu' }, { op = 'gru', out = 1 }]",
    "input = [20, 11, 12, 32, 20]\nlayers = [{ op = 'conv3d', out = 20, kernel = 3, stride = [2, 1, 1] }, { op = 'reshape', shape = [0, 100, -1] }, { op = 'lstm', out = 8 }]",
    "input = [2000, 500]\nloss = 'bce'\nlayers = [{ op = 'linear', out = 1000 }]\n[loop]\ncleanup = true",
    "input = [3]\nloss = 'bce'\noptimizer = 'none'\nlayers = [{ op = 'embedding', count = 30000, out = 64 }]\n[loop]\nkeep = 'outputs'",
];

fn with_net(net: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("net.toml", net);
    sandbox
}

/// The measured and the predicted peak in MiB, of `stock` and then of `lean`.
fn peaks(sandbox: &Sandbox, net: &str) -> Vec<[f64; 2]> {
    sandbox.run("run net.toml --backend flex").exits(0);
    let of = |record: &burn_meter::Record| {
        [record.run.peak_bytes, record.run.predicted_bytes]
            .map(|bytes| bytes.expect(net) as f64 / MIB)
    };
    sandbox.records().iter().map(of).collect()
}

fn tolerance(measured: f64) -> f64 {
    (0.03 * measured).max(1.0)
}

#[test]
fn predictions_hold_and_lean_is_never_above_stock() {
    for net in NETS {
        let peaks = peaks(&with_net(net).on_one_thread(), net);
        let is_near =
            |&[measured, predicted]: &[f64; 2]| (measured - predicted).abs() <= tolerance(measured);
        assert!(
            peaks.iter().all(is_near) && peaks[1][0] <= peaks[0][0] + 1.0,
            "{peaks:.1?} for\n{net}"
        );
    }
}

/// A prediction is for threads that all work at once. A busy machine can only lower the peak.
#[test]
fn two_threads_stay_within_their_prediction() {
    for net in NETS {
        let peaks = peaks(&with_net(net).on_threads(2), net);
        let is_within =
            |&[measured, predicted]: &[f64; 2]| measured - predicted <= tolerance(measured);
        assert!(peaks.iter().all(is_within), "{peaks:.1?} for\n{net}");
    }
}

#[test]
fn a_prediction_that_is_too_costly_ends_with_its_cause() {
    let sandbox =
        with_net("input = [2, 10000, 4]\nlayers = [{ op = 'lstm', out = 4, repeat = 9 }]");
    sandbox
        .run("plan net.toml --backend flex --timeout 200ms")
        .exits(2)
        .says("took more than 200ms");
    sandbox.run("plan net.toml --backend flex --timeout 10m").exits(2).says("too much memory");
}

#[test]
fn repeats_of_a_step_cost_the_prediction_nothing() {
    let sandbox = with_net(
        "input = [2, 4]\nlayers = [{ op = 'linear', out = 4, repeat = 10 }]\n[loop]\naccumulate = 10000",
    );
    sandbox
        .run("run net.toml --backend flex --variant stock --timeout 300ms --memory-limit 100MiB");
    let run = sandbox.records().remove(0).run;
    assert!(run.predicted_bytes.is_some_and(|bytes| bytes < 1 << 20), "{run:?}");
}

/// Beyond 300 layers, the first step is predicted without its passes.
#[test]
fn a_deep_nets_prediction_is_in_line_with_a_shallower_ones() {
    let block = "{ op = 'linear', out = 130 }, { op = 'layer_norm' }, { op = 'tanh' }";
    for variant in ["stock", "lean"] {
        let [lower, middle, deep] = [80, 95, 110].map(|blocks| {
            let layers = format!("layers = [{{ op = 'block', repeat = {blocks} }}]");
            let sandbox = with_net(&format!(
                "input = [1024, 130]\n{layers}\nblocks.block.layers = [{block}]"
            ));
            let command = format!(
                "plan net.toml --backend flex --variant {variant} --set keep_percent=100 --json"
            );
            sandbox.run(&command).exits(0).json()["peak_bytes"].as_f64().unwrap()
        });
        assert!(
            ((2.0 * middle - lower) / deep - 1.0).abs() < 0.005,
            "{variant}: {lower}, {middle}, {deep}"
        );
    }
}

#[test]
fn a_fallback_is_in_the_row_and_is_verified() {
    let sandbox = with_net(
        "input = [2, 8, 200, 200]\nlayers = [{ op = 'max_pool2d', kernel = 8 }, { op = 'linear', out = 2 }]",
    );
    sandbox
        .run("run net.toml --backend flex --variant lean")
        .exits(0)
        .says("keeps Burn's own layers");
    let checks = sandbox.run("verify net.toml --variant lean --json").exits(0).json();
    assert_eq!((checks.as_array().unwrap().len(), &checks[0]["is_plain"]), (1, &true.into()));
}

#[test]
fn a_cure_names_this_nets_layers_and_saves_what_it_says() {
    let block = "{ op = 'layer_norm' }, { op = 'linear', out = 256 }, { op = 'gelu' },";
    let sandbox =
        with_net(&format!("input = [2048, 256]\nlayers = [{}]", block.repeat(6))).on_one_thread();
    let found = sandbox.run("explain net.toml --backend flex --json").exits(0).json();
    let cures = found["cures"].as_array().unwrap();
    let number = |value: &serde_json::Value| value.as_f64().unwrap();
    assert!(
        cures.is_sorted_by_key(|cure| cure["peak_bytes"].as_u64())
            && number(&cures[0]["extra_ms"]) > 0.0
    );
    for cure in cures {
        let changes = cure["changes"].to_string();
        assert!(changes.contains(":gelu") && !changes.contains("Conv"), "{changes}");
        let ran = sandbox
            .run(&format!("run net.toml --backend flex --json {}", cure["flags"].as_str().unwrap()))
            .json();
        let saved = number(&found["peak_bytes"]) - number(&ran[0]["peak_bytes"]);
        assert!((saved / number(&cure["saving_bytes"]) - 1.0).abs() < 0.05, "{saved} for {cure}");
    }
}

#[test]
fn where_nothing_exact_helps_it_names_what_would() {
    let sandbox =
        with_net("input = [4096, 1024]\nloss = 'mean'\nlayers = [{ op = 'linear', out = 2 }]");
    sandbox
        .run("explain net.toml --backend flex")
        .exits(0)
        .says("No exact cure")
        .says("--set batch=2048");
}

#[test]
fn the_ops_of_scenario_files_have_rules_on_every_backend() {
    let sandbox = Sandbox::new();
    let nets = [
        include_str!("nets/images.toml"),
        include_str!("nets/mixed.toml"),
        include_str!("nets/sequences.toml"),
        include_str!("nets/tokens.toml"),
        include_str!("nets/volumes.toml"),
        "input = [8, 8]\nlayers = [{ op = 'linear', out = 8 }, { op = 'abs' }]",
    ];
    for net in nets {
        sandbox.write("net.toml", net);
        for backend in ["flex", "wgpu", "cuda"] {
            let printed = sandbox.run(&format!("plan net.toml --backend {backend}")).exits(0);
            assert!(!printed.stdout.contains("no rule"), "{}", printed.stdout);
        }
    }
}
