//! A user's own loop that ends badly leaves a row, and `report` explains it.
#![cfg(target_os = "linux")]

mod common;

use burn::prelude::*;
use burn::tensor::Distribution;
use burn_meter::{CountingAllocator, Meter, Phase, RunRow, Status};
use common::Sandbox;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// The user's program: it keeps `KEEP` MiB each step, and ends in step 40 as `END` says.
#[test]
#[ignore = "the other tests run it"]
#[inline(never)]
fn program() {
    let Ok(end) = std::env::var("END") else { return };
    // SAFETY: no handler is set. A shell's background job would inherit an ignored Ctrl-C.
    unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
    let (device, keep) =
        (Device::flex(), std::env::var("KEEP").map_or(1, |keep| keep.parse().unwrap()));
    let builder = Meter::builder(&device).name("gpt").setting("batch", 8).results("results");
    let meter =
        if end == "limit" { builder.memory_limit(30 << 20) } else { builder }.start().unwrap();
    let mut kept = Vec::new();
    for step in 1..=40 {
        meter.step(|| {
            meter.phase(Phase::Forward, || {
                kept.push(Tensor::<1>::random([keep << 18], Distribution::Default, &device))
            });
            meter.phase(Phase::Backward, || match (step, end.as_str()) {
                (40, "panic") => panic!("a bad batch"),
                // SAFETY: it only sends a signal.
                (40, "kill") => _ = unsafe { libc::raise(libc::SIGKILL) },
                (40, "ctrl-c") => _ = unsafe { libc::raise(libc::SIGINT) },
                (40, "huge") => drop(std::hint::black_box(vec![1u8; 8 << 30])),
                _ => {}
            });
        });
    }
}

/// `setup` is a line of shell before the program.
fn run(sandbox: &Sandbox, setup: &str) -> RunRow {
    let mut shell = std::process::Command::new("sh");
    shell
        .arg("-c")
        .arg(format!("{setup}; exec \"$0\" program --exact --ignored"))
        .arg(std::env::current_exe().unwrap());
    shell.current_dir(sandbox.path("")).output().unwrap();
    sandbox.records().pop().unwrap().run
}

#[test]
fn each_way_of_ending_leaves_a_true_row() {
    for (setup, status, cause) in [
        ("export END=panic", Status::Crashed, "a bad batch"),
        ("export END=kill", Status::Crashed, "it was killed"),
        ("export END=ctrl-c", Status::Interrupted, "Ctrl-C"),
        ("export END=huge; ulimit -v 2000000", Status::Oom, "asked for 8.00 GiB"),
    ] {
        let sandbox = Sandbox::new();
        let row = run(&sandbox, setup);
        assert_eq!(
            (row.status, row.failed_step, row.failed_phase, row.steps_done),
            (status, Some(40), Some(Phase::Backward), Some(39)),
            "{setup}: {row:?}"
        );
        assert_eq!(row.peak_bytes.unwrap() >> 20, 40, "{setup}");
        let report = sandbox
            .run("report")
            .exits(0)
            .says(cause)
            .says("batch=8")
            .says("grows by 1.0 MiB a step");
        assert!(
            !report.says("own_loop::program").says("no line tables").stdout.contains("stands out")
        );

        // The next run takes a killed one into the CSV files.
        assert_eq!(run(&sandbox, "export END=well").status, Status::Ok);
        let left = std::fs::read_dir(sandbox.path("results/unfinished")).unwrap().count();
        assert_eq!((left, &sandbox.records()[0].run), (0, &row));
    }
}

#[test]
fn a_smaller_machine_is_imitated_and_says_what_was_alive() {
    let sandbox = Sandbox::new();
    let row = run(&sandbox, "export END=limit");
    assert_eq!(
        (row.status, row.failed_step, row.failed_phase),
        (Status::Oom, Some(30), Some(Phase::Forward))
    );
    sandbox
        .run("report")
        .exits(0)
        .says("over the limit of 30.0 MiB")
        .says("Alive when memory ran out");
}

#[test]
fn runs_that_differ_are_not_merged() {
    let sandbox = Sandbox::new();
    [1, 3, 1].iter().for_each(|keep| drop(run(&sandbox, &format!("export END=well KEEP={keep}"))));
    sandbox.run("compare --from results").exits(0).says("40.0 MiB").says("120 MiB").says("2 rows");
}
