//! What the commands print can be used as it is.

mod common;

use common::{Outcome, Sandbox};

const SMALL: &str = "input = [4, 8]\nlayers = [{ op = 'linear', out = 8 }, { op = 'relu' }, { op = 'linear', out = 2 }]";

fn with_net(net: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("net.toml", net);
    sandbox
}

#[test]
fn a_printed_command_runs_as_it_is() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("sub")).unwrap();
    sandbox.write("sub/my $net.toml", SMALL);
    for printer in ["plan 'sub/my $net.toml' --budget 1GiB", "new \"sub/it's new\""] {
        let printed = sandbox.run(printer).exits(0).stdout;
        let command =
            printed.lines().find_map(|line| line.split_once("burn-repro run ")).unwrap().1;
        sandbox.run(&format!("run {command} --quick --steps 1")).exits(0);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_cannot_be_written_is_a_failure() {
    let full = std::fs::File::create("/dev/full").unwrap();
    Outcome::from(Sandbox::new().command("list").stdout(full).output().unwrap())
        .exits(1)
        .says("could not be written");
}

#[test]
fn a_report_fits_into_an_issue_and_keeps_its_headings() {
    let sandbox = with_net(SMALL);
    sandbox.run("run net.toml --backend flex --steps 600").exits(0);
    let report =
        sandbox.run("report").exits(0).says("| 600 | optimizer |").says("## Expected behavior");
    assert!(report.stdout.len() < 65_536);

    let mut record = sandbox.records().remove(0);
    record.phases.clear();
    record.run.scenario_file += &"\n# filler".repeat(10_000);
    record.run.run_id += "0";
    burn_meter::append(sandbox.path("long"), &record).unwrap();
    let report = sandbox
        .run("report --results long")
        .exits(0)
        .says("left out")
        .says("burn-repro run net.toml");
    assert!(report.stdout.len() < 65_536);
}

#[test]
fn a_small_net_has_no_problem_and_a_doubtful_one_a_warning() {
    with_net(SMALL).run("run net.toml --backend flex").exits(0).says("nothing unusual shows");
    let logits = with_net(
        "input = [2, 4, 300]\nloss = 'cross_entropy'\nlayers = [{ op = 'linear', out = 300 }]",
    );
    logits.run("run net.toml --backend flex").exits(0).says("classes");
}

#[test]
fn verify_passes_a_net_whose_true_gradient_is_zero() {
    let twice = "input = [8, 3, 16, 16]\nlayers = [{ op = 'conv2d', out = 8, kernel = 3 }, { op = 'batch_norm', repeat = 2 }]";
    for net in [
        twice,
        "input = [1, 4, 96, 3]\nloss = 'mean'\nlayers = [{ op = 'linear', out = 3 }, { op = 'batch_norm', repeat = 2 }]",
        "input = [323, 1]\nloss = 'mean'\nlayers = [{ op = 'linear', out = 2 }, { op = 'batch_norm' }]",
        "input = [8, 3, 16, 16]\nloss = 'mean'\nlayers = [{ op = 'batch_norm' }]",
    ] {
        with_net(net).run("verify net.toml --seed 2").exits(0);
    }
}
