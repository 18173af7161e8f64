//! Each way that a run can fail, provoked for real.

mod common;

use burn_meter::{Phase, Status};
use common::Sandbox;

#[test]
fn the_giant_filter_runs_out_in_its_second_step_and_lean_still_runs() {
    // A hundredth of the thread's sizes, and of its card.
    let sandbox = Sandbox::new();
    let outcome =
        sandbox.run("run giant-conv1d --set length=1000000 --memory-limit 123MiB --backend flex");
    outcome.exits(0).says("Adam's moments from the first step").says("Verdict: reproduces");
    let [stock, lean] = &sandbox.records()[..] else { panic!("two runs") };
    assert_eq!(
        (stock.run.status, stock.run.steps_done, stock.run.failed_step),
        (Status::Oom, Some(1), Some(2))
    );
    assert!(
        stock.phase(1, Phase::Optimizer).unwrap().time_ms.is_some()
            && stock.run.peak_bytes <= Some(123 << 20)
    );
    assert_eq!(lean.run.status, Status::Ok);
}

#[test]
fn an_oversized_run_ends_as_oom_without_a_limit() {
    let sandbox = Sandbox::new();
    sandbox
        .run("run giant-conv1d --set length=1e12 --variant stock --backend flex")
        .exits(0)
        .says("the host had available");
    assert_eq!(sandbox.records()[0].run.failed_phase, Some(Phase::Setup));
}

#[test]
fn a_timeout_is_a_row_and_the_next_variant_runs() {
    let sandbox = Sandbox::new();
    sandbox
        .run("run pixelcnn3d --steps 1000000 --timeout 1s --backend flex")
        .exits(1)
        .says("raise --timeout");
    let records = sandbox.records();
    assert_eq!(
        Vec::from_iter(records.iter().map(|record| record.run.status)),
        [Status::Timeout; 2]
    );
    assert!(records.iter().all(|record| record.run.failed_phase.is_some()));
}

#[test]
#[cfg(target_os = "linux")]
fn a_panic_is_a_row_without_this_machines_paths() {
    // No thread can have such a stack, so Rayon panics in the worker.
    let sandbox = Sandbox::new();
    let output = sandbox
        .command("run pixelcnn3d --backend flex")
        .env("RUST_MIN_STACK", (1u64 << 60).to_string())
        .output();
    common::Outcome::from(output.unwrap()).exits(1);
    let records = sandbox.records();
    assert_eq!(
        Vec::from_iter(records.iter().map(|record| record.run.status)),
        [Status::Crashed; 2]
    );
    let error = &records[0].run.error;
    assert!(error.contains("thread pool") && error.contains("(rayon-core-"), "{error}");
}

#[cfg(target_os = "linux")]
mod signals {
    use super::*;
    use std::process::{Child, Stdio};
    use std::time::{Duration, Instant};

    fn wait_until<T>(mut found: impl FnMut() -> Option<T>) -> T {
        let started = Instant::now();
        loop {
            if let Some(found) = found() {
                return found;
            }
            assert!(started.elapsed() < Duration::from_secs(120), "gave up waiting");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// The fields of `/proc/PID/stat` from the state on.
    fn stat(pid: u32) -> Option<Vec<String>> {
        let text = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        Some(text.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect())
    }

    /// The runner's worker, once it has computed for half a second.
    fn busy_worker(runner: &Child, other_than: u32) -> u32 {
        let is_it = |pid: &u32| {
            stat(*pid).is_some_and(|s| {
                s[1] == runner.id().to_string() && s[11].parse::<u32>().unwrap() > 50
            })
        };
        wait_until(|| {
            let pids = std::fs::read_dir("/proc")
                .unwrap()
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            pids.filter(|pid| *pid != other_than).find(is_it)
        })
    }

    fn start(sandbox: &Sandbox) -> Child {
        let mut command =
            sandbox.command("run pixelcnn3d --steps 1000000 --timeout 5m --backend flex");
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    fn signal(pid: u32, signal: i32) {
        assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
    }

    #[test]
    fn a_killed_worker_and_then_ctrl_c_each_leave_a_row() {
        let sandbox = Sandbox::new();
        let mut runner = start(&sandbox);
        let first = busy_worker(&runner, 0);
        signal(first, libc::SIGKILL);
        let second = busy_worker(&runner, first);
        signal(runner.id(), libc::SIGINT);
        assert_eq!(runner.wait().unwrap().code(), Some(1));
        assert!(stat(second).is_none());

        let records = sandbox.records();
        assert_eq!(
            Vec::from_iter(records.iter().map(|record| record.run.status)),
            [Status::Crashed, Status::Interrupted]
        );
        assert!(records[0].run.error.contains("SIGKILL"));
        assert!(
            records.iter().all(|record| record.run.steps_done > Some(0) && record.phases.len() > 3)
        );
    }

    #[test]
    fn no_worker_outlives_a_killed_runner() {
        let sandbox = Sandbox::new();
        let mut runner = start(&sandbox);
        let worker = busy_worker(&runner, 0);
        runner.kill().unwrap();
        runner.wait().unwrap();
        wait_until(|| stat(worker).is_none_or(|stat| stat[0] == "Z").then_some(()));
    }
}

#[test]
fn no_stored_row_comes_from_the_stand_in() {
    let stored = burn_meter::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../results")).unwrap();
    assert!(!stored.is_empty());
    assert!(stored.iter().all(|record| !record.run.device.to_lowercase().contains("stand-in")));
}
