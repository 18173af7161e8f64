//! `export` and `compare --burn`. `scripts/check_export.py` builds and runs the programs.

mod common;

use burn_meter::Status;
use common::{Outcome, Sandbox};

fn read(sandbox: &Sandbox, name: &str) -> String {
    std::fs::read_to_string(sandbox.path(name)).unwrap()
}

#[test]
fn every_scenario_exports_with_burn_as_its_only_dependency() {
    let sandbox = Sandbox::new();
    for scenario in sandbox.run("list --json").exits(0).json().as_array().unwrap() {
        let name = scenario["name"].as_str().unwrap();
        let outcome = sandbox.run(&format!("export {name} --output project")).exits(0);
        // A ViT has a weight for each patch, which fixes the size of its images.
        match name {
            "vit-b-16" => assert!(outcome.stderr.contains("takes only this `side`")),
            _ => assert_eq!(outcome.stderr, "", "{name}"),
        }
        let manifest: toml::Table = read(&sandbox, "project/Cargo.toml").parse().unwrap();
        assert_eq!(Vec::from_iter(manifest["dependencies"].as_table().unwrap().keys()), ["burn"]);
        let source = ["main", "model", "meter"]
            .map(|file| read(&sandbox, &format!("project/src/{file}.rs")))
            .concat();
        assert!(!source.contains("burn_"), "{name}: {source}");
        if ["c3d-512", "gpt2"].contains(&name) {
            assert!(source.lines().count() < 200, "{name}: {source}");
        }
    }
}

#[test]
fn a_cure_has_its_savings_and_a_command_that_exports_it() {
    let (sandbox, job) = (
        Sandbox::new(),
        "gpt2 --quick --set tokens=256 --set batch=8 --set depth=12 --set vocab=1000 --backend flex",
    );
    let printed = sandbox.run(&format!("explain {job}")).exits(0).says("h.*.ln_1").stdout;
    let command =
        printed.lines().find_map(|line| line.trim().strip_prefix("burn-repro export ")).unwrap();
    sandbox.run(&format!("export {command}")).exits(0);
    assert!(read(&sandbox, "cured/Cargo.toml").contains("burn-lean = "));
    assert!(read(&sandbox, "cured/src/model.rs").contains("burn_lean::checkpoint("));

    let cure = sandbox.run(&format!("explain {job} --json")).exits(0).json()["cures"][0].take();
    let savings = Vec::from_iter(
        cure["change_savings"].as_array().unwrap().iter().map(|bytes| bytes.as_i64().unwrap()),
    );
    assert_eq!(
        (savings.len(), Some(savings.iter().sum())),
        (cure["changes"].as_array().unwrap().len(), cure["saving_bytes"].as_i64())
    );
    assert!(savings.iter().filter(|bytes| **bytes > 1 << 20).count() > 2, "{cure}");
}

#[test]
fn lean_gpt2_is_short_and_pytorch_follows_the_same_flags() {
    let sandbox = Sandbox::new();
    sandbox.run("export gpt2 --variant lean --backend flex --output project").exits(0);
    let files = std::fs::read_dir(sandbox.path("project/src")).unwrap();
    let lines: usize = files
        .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap().lines().count())
        .sum();
    assert!(lines < 250, "{lines}");
    for (percent, recomputes) in [(100, false), (25, true)] {
        sandbox
            .run(&format!(
                "export gpt2 --variant lean --set keep_percent={percent} --to pytorch --output s.py"
            ))
            .exits(0);
        assert_eq!(read(&sandbox, "s.py").contains("recomputed(self"), recomputes);
    }
    sandbox.run("export c3d-512 --variant lean --output other").exits(2).says("model crate");
}

#[test]
fn only_an_unedited_export_is_overwritten() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("mine")).unwrap();
    sandbox.write("mine/notes.txt", "mine");
    sandbox.run("export c3d-512 --output mine").exits(2).says("not an unedited export");
    assert_eq!(std::fs::read_dir(sandbox.path("mine")).unwrap().count(), 1);

    for (flags, file) in
        [("--output project", "project/src/model.rs"), ("--to pytorch --output s.py", "s.py")]
    {
        sandbox.run(&format!("export c3d-512 {flags}")).exits(0);
        sandbox.run(&format!("export unet2d {flags}")).exits(0);
        let edited = read(&sandbox, file) + "\n";
        sandbox.write(file, &edited);
        sandbox.run(&format!("export c3d-512 {flags}")).exits(2).says("unedited");
        assert_eq!(read(&sandbox, file), edited);
    }
}

#[test]
fn a_title_stays_in_its_comment() {
    let sandbox = Sandbox::new();
    sandbox.write("net.toml", "title = \"a\\nBOOM()\\r\\\"\\\"\\\" BOOM()\"\ninput = [2, 4]\nlayers = [{ op = 'linear', out = 2 }]");
    sandbox.run("export net.toml --output project").exits(0);
    sandbox.run("export net.toml --to pytorch --output net.py").exits(0);
    for (file, comment) in [("project/src/main.rs", "// "), ("net.py", "# ")] {
        let text = read(&sandbox, file);
        let lines = Vec::from_iter(text.split(['\n', '\r']).filter(|line| line.contains("BOOM")));
        assert!(matches!(lines[..], [line] if line.starts_with(comment)), "{text}");
    }
}

#[test]
fn a_report_has_the_program_and_the_sizes() {
    let sandbox = Sandbox::new();
    sandbox.run("run c3d-512 --quick --set batch=3 --backend flex").exits(0);
    let report = sandbox.run("report").exits(0).stdout;
    let (reproduce, expected) = report.split_once("Expected behavior").unwrap();
    let program =
        reproduce.split_once("To Reproduce").unwrap().1.split_once("<details>").unwrap().1;
    assert!(program.contains("fn main()") && program.contains("[dependencies]"), "{report}");
    assert!(expected.split("\n#").next().unwrap().contains("batch=3"), "{report}");
}

#[test]
fn a_version_that_does_not_compile_is_a_row_with_the_first_error() {
    let sandbox = Sandbox::new();
    std::fs::create_dir_all(sandbox.path("checkout/crates/burn/src")).unwrap();
    let features =
        "std optim autodiff flex simd rayon wgpu vulkan metal rocm cuda fusion autotune "
            .replace(' ', " = []\n");
    sandbox.write(
        "checkout/crates/burn/Cargo.toml",
        format!(
            "[package]\nname = 'burn'\nversion = '0.99.0'\n[workspace]\n[features]\n{features}"
        ),
    );
    sandbox.write(
        "checkout/crates/burn/src/lib.rs",
        "compile_error!(\"first\"); compile_error!(\"second\");",
    );
    let mut command =
        sandbox.command("compare c3d-512 --quick --backends flex --burn path:checkout");
    command.env("XDG_CACHE_HOME", sandbox.path("cache")).env("CARGO_NET_OFFLINE", "true");
    Outcome::from(command.output().unwrap()).exits(1);
    let [record] = &sandbox.records()[..] else { panic!("expected one row") };
    assert_eq!(record.run.status, Status::Crashed);
    assert_eq!(record.run.error, "it does not compile: error: first");
    assert!(record.run.framework_version.starts_with("burn 0.99.0 checkout"));
}

#[test]
fn a_version_out_of_scope_is_refused_before_any_build() {
    for (version, cause) in [
        ("0.21.0", "0.22 or later"),
        ("latest", "expected a whole release"),
        ("git:--upload-pack=x", "expected a whole release"),
        ("path:nowhere", "no checkout of Burn"),
    ] {
        Sandbox::new().run(&format!("compare c3d-512 --burn {version}")).exits(2).says(cause);
    }
}

#[test]
fn a_pools_stride_of_one_is_not_taken_for_a_convolutions_default() {
    let sandbox = Sandbox::new();
    let layers =
        "{ op = 'conv2d', out = 2, kernel = 1 }, { op = 'max_pool2d', kernel = 2, stride = 1 }";
    sandbox.write("net.toml", format!("input = [2, 2, 4, 4]\nlayers = [{layers}]"));
    sandbox.run("export net.toml --output project").exits(0);
    assert_eq!(read(&sandbox, "project/src/model.rs").matches("with_stride").count(), 1);
}

/// Editing a size's constant must give the program that exporting at that size gives.
#[test]
fn a_size_changes_only_its_constant() {
    let sandbox = Sandbox::new();
    for (to, output, files) in [
        ("burn", "project", &["project/src/main.rs", "project/src/model.rs"][..]),
        ("pytorch", "script.py", &["script.py"]),
    ] {
        // Without comments, which name the command, and without the formatter's choices.
        let exported = |given: &str| {
            let command = format!("export {given} --to {to} --output {output}");
            let status = sandbox.command(&command).output().unwrap().status;
            let source = String::from_iter(files.iter().map(|file| read(&sandbox, file)));
            let is_code = |line: &&str| !["//", "#"].iter().any(|mark| line.starts_with(mark));
            status
                .success()
                .then(|| Vec::from_iter(source.lines().filter(is_code).map(str::to_owned)))
        };
        let constant = |line: &str| {
            let (name, value) =
                line.trim_start_matches("pub ").trim_start_matches("const ").split_once(" = ")?;
            let name = name.trim_end_matches(": usize");
            let is_constant =
                name.chars().all(|letter| letter.is_ascii_uppercase() || letter == '_');
            Some((name.to_ascii_lowercase(), value.trim_end_matches(';').parse::<u64>().ok()?))
                .filter(|_| is_constant)
        };
        let mut compared = 0;
        for scenario in
            ["gpt2", "llama-135m-lora", "bert-base", "vit-b-16", "resnet50", "lstm-lm", "unet2d"]
        {
            let original = exported(scenario).unwrap();
            for (at, line) in original.iter().enumerate() {
                let Some((name, value)) = constant(line) else { continue };
                // The scenario's limits can forbid the size.
                let Some(doubled) = exported(&format!("{scenario} --set {name}={}", 2 * value))
                else {
                    continue;
                };
                let mut edited = original.clone();
                edited[at] = line.replace(&format!("= {value}"), &format!("= {}", 2 * value));
                assert_eq!(edited, doubled, "{scenario} to {to}, with twice the {name}");
                compared += 1;
            }
        }
        assert!(compared >= 15, "only {compared} sizes are constants in {to}");
    }
}

#[test]
fn lean_tracks_nothing_that_needs_no_gradient() {
    let sandbox = Sandbox::new();
    let layers = "{ op = 'relu' }, { op = 'sin' }, { op = 'linear', out = 512 }";
    sandbox.write("net.toml", format!("input = [4096, 512]\nlayers = [{layers}]"));
    sandbox.run("export net.toml --variant lean --set checkpoints=1 --output project").exits(0);
    let model = read(&sandbox, "project/src/model.rs");
    assert!(!model.contains("checkpoint("), "{model}");

    // The parameters are counted before they are frozen.
    let layers = "{ op = 'batch_norm' }, { op = 'gelu' }";
    sandbox.write(
        "net.toml",
        format!("input = [64, 8, 512]\nlayers = [{layers}]\nloop.mode = 'forward'"),
    );
    sandbox.run("export net.toml --variant lean --output forward").exits(0);
    let main = read(&sandbox, "forward/src/main.rs");
    assert!(main.split_once("model.visit(meter)").unwrap().1.contains("no_grad()"), "{main}");
}
