//! The PyTorch worker. These need an interpreter with `torch`, so they run with `--ignored`.

mod common;

use burn_meter::{Phase, Status};
use common::{Outcome, Sandbox};

#[test]
#[ignore = "needs PyTorch"]
fn the_profiler_sees_tensors_of_known_size() {
    let sandbox = Sandbox::new();
    sandbox
        .run("run giant-conv1d --set length=1000000 --variant matmul --backend pytorch")
        .exits(0);
    let record = &sandbox.records()[0];
    let tensors =
        |step, phase| (record.phase(step, phase).unwrap().live_bytes.unwrap() + 1000) / 20_000_000;
    assert_eq!(
        [(0, Phase::Setup), (1, Phase::Backward), (3, Phase::Optimizer), (3, Phase::Teardown)]
            .map(|(s, p)| tensors(s, p)),
        [2, 3, 4, 0]
    );
    assert!(record.run.step_ms.is_some() && record.run.process_bytes > record.run.peak_bytes);
}

#[test]
#[ignore = "needs PyTorch"]
fn the_limit_applies_above_the_idle_interpreter() {
    let sandbox = Sandbox::new();
    for length in ["1e5", "1e7"] {
        sandbox.run(&format!("run giant-conv1d --set length={length} --variant matmul --backend pytorch --memory-limit 150MiB")).exits(0);
    }
    assert_eq!(
        Vec::from_iter(sandbox.records().iter().map(|record| record.run.status)),
        [Status::Ok, Status::Oom]
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn every_variant_has_a_twin_with_the_same_parameters() {
    let sandbox = Sandbox::new();
    let names = "split-regressor c3d-256 nas-growth";
    let params = |backend: &str| {
        let rows = sandbox
            .run(&format!("run {names} --quick --steps 1 --variant all --json --backend {backend}"))
            .exits(0)
            .json();
        Vec::from_iter(
            rows.as_array()
                .unwrap()
                .iter()
                .map(|row| (row["params"].clone(), row["steps_done"].clone())),
        )
    };
    assert_eq!(params("pytorch"), params("flex"));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_wrong_gradient_in_one_layer_of_a_deep_net_fails() {
    let sandbox = Sandbox::new();
    let plant = "import torch.nn.functional as F\n\
                 pool = F.max_pool2d\n\
                 F.max_pool2d = lambda x, k: pool(0.998 * x + 0.002 * x.detach() if x.shape[-1] == 16 else x, k)\n";
    sandbox.write("sitecustomize.py", plant);
    let mut command = sandbox.command("verify nas-15 --quick --variant stock --backends pytorch");
    Outcome::from(command.env("PYTHONPATH", sandbox.path("")).output().unwrap())
        .exits(1)
        .says("FAILED");
}
