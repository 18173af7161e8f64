//! The CUDA build on the stand-in driver: real pools, compiler and errors, and no real kernel.
#![cfg(feature = "nvrtc")]

mod cards;
#[path = "../common/mod.rs"]
mod common;
mod cost;

use burn_meter::{Phase, RunRow, Status};
use common::{Outcome, Sandbox};
use std::process::Command;

const MIB: u64 = 1 << 20;
const TINY: &str = "input = [4, 8]\nlayers = [{ op = 'relu' }, { op = 'linear', out = 2 }]\n";
/// Each layer keeps several tensors of 256 MiB.
const DEEP: &str =
    "input = [64, 1048576]\nloss = 'mean'\nlayers = [{ op = 'layer_norm', repeat = 12 }]\n";

/// `settings` are the stand-in's, and `inside` changes the environment that it has made.
fn on_stand_in(
    sandbox: &Sandbox,
    settings: &[(&str, &str)],
    inside: &[&str],
    args: &str,
) -> Outcome {
    let tool = sandbox.command(args);
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../stand-in/run"));
    command.current_dir(sandbox.path("")).arg("env").args(inside);
    command.arg(tool.get_program()).args(tool.get_args());
    command.envs(settings.iter().map(|(name, value)| (format!("STAND_IN_{name}"), value)));
    command.output().unwrap().into()
}

fn run(net: &str, settings: &[(&str, &str)], flags: &str) -> (Outcome, RunRow) {
    let sandbox = Sandbox::new();
    sandbox.write("net.toml", net);
    let args = format!("run net.toml --backend cuda --variant stock --steps 2 {flags}");
    (on_stand_in(&sandbox, settings, &[], &args), sandbox.records().remove(0).run)
}

fn doctor(settings: &[(&str, &str)], inside: &[&str]) -> Outcome {
    on_stand_in(&Sandbox::new(), settings, inside, "doctor --backend cuda")
}

#[test]
fn the_probe_is_apart_from_the_peak_and_trips_no_limit() {
    let (outcome, run) = run(TINY, &[], "--memory-limit 1GiB");
    let outcome = outcome.exits(0);
    assert_eq!(run.status, Status::Ok, "{}", run.error);
    assert!(run.device.starts_with("Stand-in") && run.peak_bytes < Some(MIB), "{run:?}");
    assert!(run.process_bytes >= run.reserved_bytes && !run.driver.is_empty(), "{run:?}");
    if cfg!(feature = "autotune") {
        assert!(run.tuning_bytes >= Some(2048 * MIB));
        outcome.says("while tuning");
    } else {
        assert_eq!(run.tuning_bytes, None);
    }
}

#[test]
fn a_full_card_is_oom_with_its_cause_first() {
    let (outcome, run) = run(DEEP, &[("MIB", "4096")], "");
    outcome.exits(0);
    assert_eq!(run.status, Status::Oom);
    assert!(run.error.starts_with("out of device memory allocating"), "{}", run.error);
}

#[test]
fn a_buffer_above_a_quarter_is_refused_by_a_card_and_by_the_limit() {
    // A card reports it at the first read, which is the loss.
    for (settings, flags, message, phase) in [
        (&[("MIB", "1000")][..], "", "can't allocate buffer of size: 268435456", Phase::Forward),
        (&[], "--memory-limit 1000MiB", "one buffer may take a quarter", Phase::Setup),
    ] {
        let (outcome, run) = run(DEEP, settings, flags);
        outcome.exits(0).says(message);
        assert_eq!((run.status, run.failed_phase), (Status::Oom, Some(phase)));
    }
}

#[test]
fn an_error_in_mid_step_is_a_crash_that_names_it() {
    let (outcome, run) = run(TINY, &[("FAIL", "cuLaunchKernel:9:719")], "");
    outcome.exits(1);
    assert_eq!((run.status, run.failed_step), (Status::Crashed, Some(1)));
    assert!(run.error.contains("unspecified launch failure"), "{}", run.error);
}

#[test]
fn a_refusal_that_cubecl_survives_ends_nothing() {
    let (outcome, run) = run(TINY, &[("FAIL", "cuMemAlloc_v2:1:2")], "");
    outcome.exits(0);
    assert_eq!(run.status, Status::Ok, "{}", run.error);
}

#[test]
fn doctor_names_what_is_missing() {
    doctor(&[], &[]).exits(0).says("cuda works: Stand-in");
    doctor(&[("DRIVER", "12040")], &[]).exits(2).says("CUDARC_CUDA_VERSION=12040");
    doctor(&[("DRIVER", "12070")], &[]).exits(2).says("CUDARC_CUDA_VERSION=12060");
    doctor(&[("FAIL", "cuInit:1:100")], &[]).exits(2).says("no device was found");
    doctor(&[], &["CUDA_PATH=/nowhere"]).exits(2).says("toolkit was not found");
    // Only a machine with no driver of its own can lose it.
    if Command::new("nvidia-smi").output().is_err() {
        doctor(&[], &["-u", "LD_LIBRARY_PATH"]).exits(2).says("libcuda was not found");
    }
}

#[test]
fn cubecls_settings_are_recorded() {
    let sandbox = Sandbox::new();
    sandbox.write("cubecl.toml", "[streaming]\nmax_streams = 7\n");
    on_stand_in(&sandbox, &[], &[], "doctor --backend cuda").says("cubecl.streaming.max_streams=7");
}

#[test]
#[cfg(not(feature = "autotune"))]
fn the_rules_order_a_batch_norms_backward_pass_as_fusion_does() {
    let net = "input = [8, 2, 128, 128]\nlayers = [{ op = 'conv2d', out = 8, kernel = 1 }, { op = 'batch_norm' }]";
    let row = run(net, &[], "").1;
    let (measured, predicted) = (row.peak_bytes.unwrap(), row.predicted_bytes.unwrap());
    assert!(predicted.abs_diff(measured) < measured / 20, "{predicted} against {measured}");
}

#[test]
#[cfg(not(feature = "autotune"))]
fn plan_has_the_padding_of_rows_with_and_without_the_backend() {
    let net = "input = [8, 3, 250, 250]\nlayers = [{ op = 'conv2d', out = 5, kernel = 3 }, { op = 'relu' }]";
    let sandbox = Sandbox::new();
    sandbox.write("net.toml", net);
    let measured = run(net, &[], "").1.peak_bytes.unwrap();
    let plan = |settings, flags| {
        let args = format!("plan net.toml --backend cuda --steps 2 --json {flags}");
        on_stand_in(&sandbox, settings, &[], &args).exits(0)
    };
    let counted = plan(&[], "").says("own count").json()["peak_bytes"].as_u64().unwrap();
    assert!(counted.abs_diff(measured) < 4096, "{counted} against {measured}");
    let by_rules = plan(&[], "--by-rules").json()["peak_bytes"].as_u64().unwrap();
    assert!(by_rules.abs_diff(measured) < measured / 20, "{by_rules} against {measured}");
    plan(&[("FAIL", "cuInit:1:100")], "").says("could not be asked: no device was found");
}

#[test]
#[cfg_attr(feature = "autotune", ignore = "tuning fills the card")]
fn lean_fills_a_large_output_in_place_while_the_driver_is_slow_to_allocate_it() {
    // The first convolution's output takes 224 MiB, and the card has 86 MiB to spare.
    let sandbox = Sandbox::new();
    let settings = [("MIB", "832"), ("MS_PER_GIB", "200"), ("MAY_FILL", "0"), ("COMPILE", "0")];
    let args = "run c3d-512 --backend cuda --variant lean --steps 4 --set batch=4 --set width=8 \
                --set checkpoints=4 --set workspace_kib=16384";
    on_stand_in(&sandbox, &settings, &[], args).exits(0);
    assert_eq!(sandbox.records()[0].run.status, Status::Ok);
}
