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

#[test]
fn a_trace_or_a_page_replaces_only_its_own_kind_of_file() {
    let sandbox = with_net(SMALL);
    for (command, file) in
        [("explain net.toml --backend flex --trace", "model.py"), ("report --html", "notes.md")]
    {
        sandbox.run(&format!("{command} own.out")).exits(0);
        sandbox.run(&format!("{command} own.out")).exits(0);
        std::fs::remove_file(sandbox.path("own.out")).unwrap();
        sandbox.write(file, "mine");
        sandbox.run(&format!("{command} {file}")).exits(2).says("this flag did not write it");
        assert_eq!(std::fs::read_to_string(sandbox.path(file)).unwrap(), "mine");
    }
}

#[test]
fn no_path_of_a_title_a_comment_or_a_note_is_published() {
    let about = "# From /srv/acme/secret plans/net.py\ntitle = 'Net of /home/ada/acme/a.toml'";
    let sandbox = with_net(&format!("{about}\n{SMALL}"));
    sandbox.run("run net.toml --backend flex --note 'see ~/acme/x, at 3/4 of the batch'").exits(0);
    sandbox.run("export net.toml --to pytorch --output net.py").exits(0);
    let report = sandbox.run("report").exits(0).says("at 3/4 of the batch").stdout;
    for text in [report, std::fs::read_to_string(sandbox.path("net.py")).unwrap()] {
        assert!(["acme", "/ada", "secret"].iter().all(|word| !text.contains(word)), "{text}");
    }
}

#[test]
fn a_busy_machines_times_keep_their_warning_and_get_no_ratio() {
    let sandbox = with_net(SMALL);
    sandbox.run("run net.toml --backend flex").exits(0);
    for (mut record, time) in sandbox.records().into_iter().zip([100.0, 37.0]) {
        record.phases.clear();
        let run = &mut record.run;
        [run.step_ms, run.step_ms_min, run.step_ms_max] = [Some(time); 3];
        run.warnings = if time < 50.0 { "the machine was busy: by half" } else { "" }.to_owned();
        burn_meter::append(sandbox.path("busy"), &record).unwrap();
    }
    for command in ["compare --from busy", "report --from busy"] {
        let printed = sandbox.run(command).exits(0).says("the machine was busy").stdout;
        assert!(!printed.contains("0.37"), "{printed}");
    }
}

#[test]
#[cfg(unix)]
fn a_write_that_fails_leaves_nothing_in_the_way() {
    let sandbox = with_net(SMALL);
    for args in [
        "new fresh",
        "export net.toml --output project",
        "export net.toml --to pytorch --output a.py",
    ] {
        let tool = sandbox.command(args);
        let mut full = std::process::Command::new("sh");
        full.args(["-c", "trap '' XFSZ; ulimit -f 0; exec \"$@\"", "sh"])
            .current_dir(sandbox.path(""));
        Outcome::from(full.arg(tool.get_program()).args(tool.get_args()).output().unwrap())
            .exits(2);
        sandbox.run(args).exits(0);
    }
}
