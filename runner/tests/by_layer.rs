//! Figures and differences down to the layer.

mod common;

use common::Sandbox;
use serde_json::Value;

/// Ninety layers, which is more than a row's `breakdown` keeps.
const NET: &str = "input = [16, 64, 64]
layers = [{ op = 'block', repeat = 18, name = 'body' }]
[blocks.block]
layers = [
  { op = 'layer_norm', name = 'norm' },
  { op = 'linear', out = 128, name = 'mlp.up' },
  { op = 'gelu', name = 'mlp.gelu' },
  { op = 'linear', out = 64, name = 'mlp.down' },
  { op = 'add', with = 'input' },
]";

fn with_net(text: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("net.toml", text);
    sandbox
}

/// The saved bytes of a stored run's layers, as a share of what its last forward pass added.
fn assert_accounted_for(sandbox: &Sandbox, rows: &Value) {
    for (row, record) in rows.as_array().unwrap().iter().zip(sandbox.records()) {
        let layers = row["layers"].as_array().unwrap();
        let forward =
            record.phases.iter().rposition(|row| row.phase == burn_meter::Phase::Forward).unwrap();
        let [before, after] =
            [forward - 1, forward].map(|at| record.phases[at].live_bytes.unwrap() as f64);
        let saved: f64 = layers.iter().map(|layer| layer["kept_bytes"].as_f64().unwrap()).sum();
        assert!(
            layers.len() > 90 && (saved / (after - before) - 1.0).abs() < 0.03,
            "{saved} of {}",
            after - before
        );
        let up = layers.iter().find(|layer| layer["name"] == "body.7.mlp.up").unwrap();
        assert!(
            up["params"] == 8320 && up["forward_ms"].is_f64() && up["backward_ms"].is_f64(),
            "{up}"
        );
    }
}

#[test]
fn stored_layers_account_for_the_saved_bytes_and_come_back_whole() {
    let sandbox = with_net(NET);
    let rows = sandbox
        .run("compare net.toml --backends flex --set keep_percent=100 --by-layer --repeat 1 --json")
        .exits(0)
        .json();
    assert_eq!(sandbox.run("compare --from results --by-layer --json").exits(0).json(), rows);
    assert_accounted_for(&sandbox, &Value::from(&rows.as_array().unwrap()[..1]));

    let table = sandbox
        .run("compare --from results --by-layer")
        .exits(0)
        .says("A is flex/stock, B is flex/lean");
    let last = table.stdout.trim_end().lines().last().unwrap();
    assert!(
        last.starts_with("flex/stock saves") && last.contains("`body.*.norm (18 layers)`"),
        "{last}"
    );
    sandbox.run("compare --from results --by-layer --depth 2").exits(0).says("body.17 (5 layers)");
    sandbox.run("compare --from results --depth 2").exits(2).says("--by-layer");

    sandbox.run("report --html page.html").exits(0);
    let page = std::fs::read_to_string(sandbox.path("page.html")).unwrap();
    let at = |text: &str| page.find(text).expect(text);
    assert!([at("Summary"), at("<svg"), at("By layer"), at("Describe the bug")].is_sorted());
    assert!(page.contains("<code>body.*.norm (18 layers)</code>"));
}

#[test]
fn rows_without_layers_are_refused() {
    let sandbox = with_net("input = [2, 4]\nlayers = [{ op = 'linear', out = 2 }]");
    sandbox.run("run net.toml --backend flex").exits(0);
    sandbox.run("compare --from results --by-layer").exits(2).says("measured by layer");
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_has_the_same_layers() {
    let sandbox = with_net(NET);
    let rows = sandbox
        .run(
            "compare net.toml --backends flex,pytorch --variant stock --by-layer --repeat 1 --json",
        )
        .exits(0)
        .json();
    assert_accounted_for(&sandbox, &rows);
    let names = |row: &Value| {
        Vec::from_iter(row["layers"].as_array().unwrap().iter().map(|layer| layer["name"].clone()))
    };
    assert_eq!(names(&rows[0]), names(&rows[1]));
    sandbox
        .run("explain net.toml --backend pytorch --variant lean")
        .exits(0)
        .says("body.*.recomputed");
    sandbox
        .run("explain c3d-256 --quick --backend pytorch")
        .exits(0)
        .says("conv")
        .says("saved activations");
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_names_the_layer_where_flex_is_wrong() {
    let checks = Sandbox::new()
        .with_net("buried.toml")
        .run("verify buried.toml --backends pytorch --json")
        .exits(1)
        .json();
    assert!(
        checks.as_array().unwrap().iter().all(|check| check["origin"]["op"] == "conv1d"),
        "{checks}"
    );
}

#[test]
fn verify_names_the_layer_of_burns_grouped_convolution() {
    let sandbox = with_net(
        "input = [2, 4, 10]\nlayers = [{ op = 'conv1d', out = 4, kernel = 1 }, { op = 'relu' },
        { op = 'conv1d', out = 4, kernel = 1, stride = 2, groups = 2, name = 'down' }, { op = 'linear', out = 3 }]",
    );
    let checks =
        sandbox.run("verify net.toml --backends flex --variant lean --json").exits(1).json();
    assert_eq!(checks[0]["first_layer"], "down");
    let said = "backward pass of `down` (conv1d of [2, 4, 10], giving [2, 4, 5])";
    sandbox
        .run("verify net.toml --backends flex")
        .exits(1)
        .says(said)
        .says("gradient of down.weight");
}

#[test]
fn inference_needs_no_loss() {
    let sandbox =
        with_net("loss = 'none'\ninput = [1024, 256]\nlayers = [{ op = 'linear', out = 4096 }]");
    sandbox.run("run net.toml --backend flex").exits(0);
    for record in sandbox.records() {
        let (run, mib) =
            (record.run, |bytes: Option<u64>| bytes.unwrap() as f64 / f64::from(1 << 20));
        assert!(
            run.loss.is_none() && (mib(run.peak_bytes) - mib(run.predicted_bytes)).abs() < 1.0,
            "{run:?}"
        );
        assert!(run.variant == "stock" || mib(run.peak_bytes) < 24.0);
    }
    sandbox.run("verify net.toml --backends flex").exits(0);
    sandbox.write(
        "net.toml",
        "loss = 'none'\ninput = [2, 4]\nlayers = [{ op = 'relu' }]\n[loop]\nmode = 'train'",
    );
    sandbox.run("run net.toml").exits(2).says("no loss to train on");
}

/// The workspace of each named layer of `stock`, in KiB.
fn workspaces<const N: usize>(layers: &str, names: [&str; N]) -> [u64; N] {
    let stem = "{ op = 'conv2d', out = 16, kernel = 1, name = 'stem' }";
    let sandbox =
        with_net(&format!("input = [4, 16, 64, 64]\nlayers = [{stem}, {layers}]")).on_one_thread();
    let found = sandbox.run("explain net.toml --backend flex --json").exits(0).json();
    names.map(|name| {
        let mut rows = found["layers"].as_array().unwrap().iter();
        rows.find(|row| row["name"] == name).expect(name)["scratch_bytes"].as_u64().unwrap() >> 10
    })
}

#[test]
fn a_branch_has_its_own_backward_workspace() {
    // A convolution's backward pass needs far more workspace than its forward pass.
    let conv = "{ op = 'conv2d', from = 'stem', out = 16, kernel = 5, padding = 2, name = 'conv' }";
    let negated = "{ op = 'mul', from = 'stem', value = -1.0, name = 'negated' }";
    let [alone] = workspaces(conv, ["conv"]);
    for (branches, first) in [([conv, negated], "conv"), ([negated, conv], "negated")] {
        let layers = format!("{}, {{ op = 'add', with = '{first}' }}", branches.join(", "));
        let [conv, negated] = workspaces(&layers, ["conv", "negated"]);
        // Adding the branches' gradients takes one tensor of 1 MiB.
        assert!(conv.abs_diff(alone) < 1100 && negated < 1100, "{conv} {negated}, alone {alone}");
    }
}
