//! `plan` against measurements, on seeded random nets. `just plan-check` prints every figure.

mod common;

use common::Sandbox;
use fastrand::Rng;

/// A net of up to a dozen layers with branches, whose peak is tens of MiB.
fn random_net(rng: &mut Rng) -> String {
    let axes = [1, 2, 2, 3][rng.usize(..4)];
    let (mut side, mut channels) = ([4096, 64, 16][axes - 1], rng.usize(1..24));
    let input = [vec![rng.usize(2..12), channels], vec![side; axes]].concat();
    let mut layers = Vec::new();
    for index in 0..rng.usize(1..9) {
        let (out, kernel) =
            (rng.usize(8..48), [1, 3, 3, 5][rng.usize(..if axes == 3 { 3 } else { 4 })]);
        let conv = |out: usize| {
            format!(
                "op = \"conv{axes}d\", out = {out}, kernel = {kernel}, padding = {}",
                kernel / 2
            )
        };
        let activation = format!(
            "op = \"{}\"",
            ["relu", "relu", "silu", "gelu", "sigmoid", "dropout"][rng.usize(..6)]
        );
        match rng.usize(..10) {
            0 | 1 => layers.push(activation),
            2 => layers.push(format!(
                "op = \"{}\"",
                if rng.usize(..3) > 0 { "batch_norm" } else { "layer_norm" }
            )),
            3 if side >= 8 => {
                layers.push(format!(
                    "op = \"{}_pool{axes}d\", kernel = 2",
                    if rng.bool() { "max" } else { "avg" }
                ));
                side /= 2;
            }
            4 if side.pow(axes as u32) < 4096 => {
                let transposed = format!(
                    "op = \"conv_transpose{axes}d\", out = {channels}, kernel = 2, stride = 2"
                );
                layers.push(if rng.bool() { transposed } else { "op = \"upsample\"".into() });
                side *= 2;
            }
            5 | 6 => {
                let join = if rng.bool() { "add" } else { "concat" };
                layers.extend([
                    format!("{}, name = \"fork{index}\"", conv(out)),
                    activation,
                    conv(out),
                    format!("op = \"{join}\", with = \"fork{index}\""),
                ]);
                channels = if join == "add" { out } else { 2 * out };
            }
            7 => {
                layers.extend([conv(out), "op = \"batch_norm\"".into(), "op = \"relu\"".into()]);
                channels = out;
            }
            _ => {
                layers.push(conv(out));
                channels = out;
            }
        }
    }
    let loss = ["mse", "mean", "cross_entropy"][rng.usize(..3)];
    if loss == "cross_entropy" {
        layers.extend([
            format!("op = \"{}\"", if rng.bool() { "global_avg_pool" } else { "flatten" }),
            "op = \"linear\", out = 10".into(),
        ]);
    }
    let (optimizer, mode) = (
        ["sgd", "momentum", "adam"][rng.usize(..3)],
        ["eval", "forward"].get(rng.usize(..10)).unwrap_or(&"train"),
    );
    let layers: String = layers.iter().map(|layer| format!("  {{ {layer} }},\n")).collect();
    format!(
        "input = {input:?}\nloss = \"{loss}\"\noptimizer = \"{optimizer}\"\nlayers = [\n{layers}]\n[loop]\nmode = \"{mode}\"\nsteps = 2\n"
    )
}

/// Counts the nets whose stock and lean predictions are both within `tolerance` or 1 MiB, and those
/// where lean needs more than stock.
fn survey(nets: u64, tolerance: f64) -> (u64, u64) {
    let (mut near, mut worse) = (0, 0);
    for seed in 0..nets {
        let (sandbox, net) = (Sandbox::new(), random_net(&mut Rng::with_seed(seed)));
        sandbox.write("net.toml", &net);
        sandbox.run("run net.toml --backend flex").exits(0);
        let peaks: Vec<[f64; 2]> = sandbox
            .records()
            .iter()
            .map(|r| {
                [r.run.peak_bytes, r.run.predicted_bytes].map(|b| b.expect(&net) as f64 / 1048576.0)
            })
            .collect();
        let is_near = peaks.iter().all(|[measured, predicted]| {
            (measured - predicted).abs() <= (tolerance * measured).max(1.0)
        });
        // The same ops give the same peak only to within the threads' timing and some bookkeeping.
        let is_worse = peaks[1][0] > peaks[0][0] * 1.01 + 0.0625;
        println!(
            "net {seed}: measured and predicted MiB, stock and lean: {peaks:.1?}\n{}",
            if is_near && !is_worse { "" } else { &net }
        );
        (near, worse) = (near + u64::from(is_near), worse + u64::from(is_worse));
    }
    println!("{near} of {nets} within {}%; lean above stock in {worse}", tolerance * 100.0);
    (near, worse)
}

#[test]
fn a_few_random_nets() {
    assert_eq!(survey(6, 0.1), (6, 0));
}

#[test]
#[ignore = "takes a minute"]
fn a_hundred_random_nets() {
    let (near, worse) = survey(100, 0.03);
    assert!(near >= 95 && worse == 0);
}
