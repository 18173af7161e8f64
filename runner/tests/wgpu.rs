//! The GPU code path, on any wgpu device.
#![cfg(feature = "wgpu")]

mod common;

use burn_meter::Status;
use common::Sandbox;

#[test]
fn a_failed_allocation_is_never_ok() {
    // The input fits. The first convolution's output, of 30 GiB, is beyond any device's buffers.
    let sandbox = Sandbox::new();
    sandbox.run("run pixelcnn3d --set side=200 --set channels=1024 --set blocks=1 --variant stock --backend wgpu").exits(0);
    let run = &sandbox.records()[0].run;
    assert_eq!((run.status, run.steps_done), (Status::Oom, Some(0)), "{}", run.error);
}

#[test]
fn the_limit_applies_and_a_run_has_memory_launches_and_times() {
    let sandbox = Sandbox::new();
    // The context is assumed to take 512 MiB, which leaves the second 500 KiB.
    for limit in ["1GiB", "524788KiB"] {
        sandbox
            .run(&format!(
                "run giant-conv1d --quick --variant matmul --backend wgpu --memory-limit {limit}"
            ))
            .exits(0);
    }
    let [fits, limited] = &sandbox.records()[..] else { panic!("two runs") };
    assert!(fits.run.peak_bytes > Some(640_000) && fits.run.reserved_bytes >= fits.run.peak_bytes);
    assert!(
        fits.run.step_ms.is_some()
            && fits.phases[1].launches > Some(0)
            && fits.run.features.contains("wgpu")
    );
    assert_eq!(limited.run.status, Status::Oom);
}

#[test]
fn a_device_that_is_not_there_is_bad_input() {
    Sandbox::new().run("run pixelcnn3d --backend wgpu --device 99").exits(2).says("--device 99");
}

/// These nets are so small that `lean` keeps Burn's other layers.
#[test]
fn lean_is_right_where_burn_has_a_known_fault() {
    let sandbox = Sandbox::new();
    for text in [
        include_str!("../../docs/findings/gpu-gelu.toml"),
        include_str!("../../docs/findings/gpu-one-channel.toml"),
        include_str!("../../docs/findings/gpu-strided-conv3d.toml"),
        include_str!("../../docs/findings/gpu-mean-backward.toml"),
        include_str!("../../docs/findings/gpu-repeat-backward.toml"),
        include_str!("../../docs/findings/gpu-permuted-sum.toml"),
        include_str!("../../docs/findings/gpu-bilinear-backward.toml"),
        // The gradient of a broadcast is a sum, here of a permuted tensor.
        "input = [4, 8, 8, 8]\nlayers = [{ op = 'parameter', shape = [1, 8, 8, 8] }, { op = 'add', with = 'input' }, { op = 'permute', axes = [0, 3, 2, 1] }, { op = 'linear', out = 8 }]",
        // Two harmless orders, of a convolution and of attention heads, make a harmful one.
        "input = [4, 8, 8, 8]\nlayers = [{ op = 'parameter', shape = [1, 8, 8, 8] }, { op = 'add', with = 'input' }, { op = 'permute', axes = [0, 2, 1, 3] }, { op = 'conv2d', out = 8, kernel = 1 }]",
        "input = [4, 8, 8, 8]\nlayers = [{ op = 'conv2d', out = 8, kernel = 1 }, { op = 'permute', axes = [0, 2, 1, 3] }, { op = 'softmax', axis = 0 }, { op = 'linear', out = 8 }]",
        // Fusion misreads some gradients that have axes of size 1.
        "input = [1, 8, 1, 4]\nlayers = [{ op = 'linear', out = 4, name = 'x' }, { op = 'parameter', shape = [1, 8, 1, 4] }, { op = 'mul', with = 'x' }, { op = 'permute', axes = [3, 1, 0, 2] }, { op = 'permute', axes = [3, 1, 2, 0] }, { op = 'permute', axes = [2, 1, 0, 3] }, { op = 'linear', out = 4 }]",
        "input = [6, 1, 8, 6]\nlayers = [{ op = 'linear', out = 4 }, { op = 'layer_norm' }, { op = 'softmax', axis = 2 }, { op = 'conv2d', out = 4, kernel = 1 }]",
        "input = [2, 2, 3, 4, 5]\nlayers = [{ op = 'conv3d', out = 3, kernel = 1 }, { op = 'upsample', mode = 'trilinear', size = [3, 9, 4], align_corners = true }]",
        "input = [1, 1, 4, 4]\nlayers = [{ op = 'group_norm', groups = 1 }, { op = 'sin' }]",
    ] {
        sandbox.write("net.toml", text);
        sandbox
            .run("verify net.toml --backends flex,wgpu --variant lean")
            .exits(0)
            .says("wgpu/lean");
    }
}

#[test]
fn verify_names_the_layer_of_each_finding_and_whether_fusion_is_its_cause() {
    let findings = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/findings");
    for (name, layer, is_from_fusion) in [
        ("gpu-gelu", "2:gelu", false),
        ("gpu-strided-conv3d", "2:conv3d", false),
        ("gpu-mean", "loss", false),
        ("gpu-mean-backward", "2:mean", false),
        ("gpu-repeat-backward", "2:tile", false),
        ("gpu-permuted-sum", "3:sum", false),
        ("gpu-one-channel", "1:conv2d", true),
        ("gpu-bilinear-backward", "2:upsample", false),
    ] {
        let sandbox = Sandbox::new();
        std::fs::copy(findings.join(format!("{name}.toml")), sandbox.path("net.toml")).unwrap();
        let check =
            &sandbox.run("verify net.toml --backends wgpu --variant stock --json").exits(1).json()
                [0];
        assert!(
            check["first_layer"] == layer && check["is_from_fusion"] == is_from_fusion,
            "{check}"
        );
    }
}

#[test]
fn an_unfused_run_launches_more_kernels_and_says_so_in_its_row() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "net.toml",
        "input = [8, 8]\nlayers = [{ op = 'linear', out = 8 }, { op = 'mish' }]",
    );
    let rows = sandbox.run("compare net.toml --backends wgpu,wgpu:unfused --variant stock --repeat 1 --by-layer --json").exits(0).json();
    let launches = |row: usize| rows[row]["layers"][1]["launches"].as_u64().unwrap();
    assert!(rows[1]["backend"] == "wgpu:unfused" && launches(1) > 2 * launches(0), "{rows}");
}

#[test]
fn layers_side_by_side_have_their_own_launches() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "net.toml",
        "input = [2, 8]\nlayers = [
          { op = 'embedding', count = 20, out = 8, name = 'words' },
          { op = 'embedding', from = 'input', count = 20, out = 8, name = 'kinds' },
          { op = 'add', with = 'words', name = 'sum' },
          { op = 'linear', out = 8, name = 'query' },
          { op = 'linear', from = 'sum', out = 8, name = 'key' },
          { op = 'mul', with = 'query' },
        ]",
    );
    let found = sandbox.run("explain net.toml --backend wgpu:unfused --json").exits(0).json();
    let launches = |name: &str| {
        let mut rows = found["layers"].as_array().unwrap().iter();
        rows.find(|row| row["name"] == name).expect(name)["launches"].as_u64().unwrap()
    };
    assert_eq!(launches("words"), launches("kinds"));
    // One of the two also adds up the gradients of their input.
    assert!(launches("query").abs_diff(launches("key")) <= 1, "{}", found["layers"]);
}
