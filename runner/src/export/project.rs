//! A Cargo project that depends on Burn, and for `lean` on `burn-lean`.

use super::caption;
use crate::engine::process;
use crate::stamp::{Stamp, refusal};
use anyhow::{Context, Result, anyhow, ensure};
use burn_repro_codegen::rust::{self, Files};
use burn_repro_model::{Job, Program};
use burn_repro_results::atomic_file::Draft;
use burn_repro_scenarios::Scenario;
use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

/// Where the exported manifest takes Burn from.
pub const OWN_BURN: &str = "version = \"=0.22.1\"";
const STAMP: Stamp = Stamp("Exported");
const MANIFEST: &str = "Cargo.toml";
const STYLE: &str = include_str!("template/rustfmt.toml");
const OTHER_FILES: [&str; 8] = [
    "src/main.rs",
    "src/model.rs",
    "src/meter.rs",
    "src/check.rs",
    "rustfmt.toml",
    "src/lib.rs",
    "src/weights.rs",
    "tensor-names.tsv",
];
/// `burn-lean` is in no registry, so a program takes it from the source that this tool was built from.
const RUNNER_FOLDER: &str = env!("CARGO_MANIFEST_DIR");

#[derive(Clone)]
pub struct Project {
    /// The manifest comes first.
    pub files: Vec<(&'static str, String)>,
    pub warnings: Vec<String>,
}

fn manifest(program: &Program, lean_folder: &Path) -> String {
    let mut text = include_str!("template/manifest.toml").to_owned();
    if program.tensor_names.is_some() {
        text = text.replace("\"rayon\"]", "\"rayon\", \"safetensors\"]");
    }
    if program.is_lean {
        let path = toml::Value::from(&*lean_folder.to_string_lossy());
        text = text.replacen(
            "\n\n# With none",
            &format!("\nburn-lean = {{ path = {path} }}\n\n# With none"),
            1,
        );
        for (backend, kernels) in [
            ("wgpu", "wgpu"),
            ("vulkan", "wgpu"),
            ("metal", "wgpu"),
            ("rocm", "rocm"),
            ("cuda", "cuda"),
        ] {
            text = text.replace(
                &format!("\"burn/{backend}\""),
                &format!("\"burn/{backend}\", \"burn-lean/{kernels}\""),
            );
        }
    }
    text
}

fn formatted(source: &str) -> Result<String> {
    let (style, mut rustfmt) =
        (STYLE.replace([' ', '"'], "").trim().replace('\n', ","), Command::new("rustfmt"));
    rustfmt.args(["--edition", "2024", "--config", &style]).current_dir(std::env::temp_dir());
    let ended = process::run(rustfmt, source, Duration::from_secs(120))
        .map_err(|failure| anyhow!(failure.error))?;
    ensure!(ended.status.success(), "{}", ended.status);
    Ok(ended.stdout)
}

impl Project {
    /// The least that shows a problem: it cannot load weights.
    pub fn new(scenario: &Scenario, job: &Job) -> Result<Self> {
        Self::of(
            Program { tensor_names: None, ..Self::program(scenario, job)? },
            &caption(scenario, job),
        )
    }

    /// With the model as a library that loads weights, where it can be.
    pub fn with_library(scenario: &Scenario, job: &Job) -> Result<Self> {
        Self::of(Self::program(scenario, job)?, &caption(scenario, job))
    }

    fn program(scenario: &Scenario, job: &Job) -> Result<Program> {
        let program = scenario.model.program(job);
        program.with_context(|| {
            format!("the model of {} does not implement `Model::program`", scenario.name)
        })
    }

    fn of(program: Program, caption: &str) -> Result<Self> {
        let Files { main, model } =
            rust::files(&program, caption).context("the model's source is not valid Rust")?;
        let lean_folder = Path::new(RUNNER_FOLDER).with_file_name("lean");
        let mut project = Self {
            files: vec![(MANIFEST, manifest(&program, &lean_folder))],
            warnings: program.notes,
        };
        if program.is_lean && !lean_folder.join(MANIFEST).exists() {
            project.warnings.push(format!(
                "{} is gone, so give Cargo.toml the path of `lean` in a checkout of burn-repro",
                lean_folder.display()
            ));
        }
        for (name, source) in OTHER_FILES.into_iter().zip([main, model]) {
            let text = formatted(&source).inspect_err(|cause| {
                project
                    .warnings
                    .push(format!("{name} is not formatted, since rustfmt failed: {cause}"))
            });
            project.files.push((name, text.unwrap_or(source)));
        }
        project.files.push((OTHER_FILES[2], include_str!("template/meter.rs").to_owned()));
        project.files.extend(
            program
                .check
                .is_some()
                .then(|| (OTHER_FILES[3], include_str!("template/check.rs").to_owned())),
        );
        project.files.push((OTHER_FILES[4], STYLE.to_owned()));
        if let Some(names) = program.tensor_names {
            let library = [
                "pub mod model;\npub mod weights;\n".to_owned(),
                include_str!("template/weights.rs").to_owned(),
                names,
            ];
            project.files.extend(OTHER_FILES[5..].iter().copied().zip(library));
        }
        Ok(project)
    }

    /// Refuses a folder that holds anything but an unedited export.
    pub fn check_output(folder: &Path) -> Result<()> {
        let is_empty = match std::fs::read_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            entries => entries.map_err(|error| refusal(folder, error))?.next().is_none(),
        };
        let read = |name: &str| {
            String::from_utf8_lossy(&std::fs::read(folder.join(name)).unwrap_or_default())
                .into_owned()
        };
        match is_empty || STAMP.is_on(&read(MANIFEST), &OTHER_FILES.map(read).concat()) {
            true => Ok(()),
            false => Err(refusal(
                folder,
                "it exists, and is not an unedited export; remove it or name another folder",
            )),
        }
    }

    /// Every file is drafted before any is replaced, so a full disk leaves the folder as it was.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        std::fs::create_dir_all(folder.join("src"))?;
        let (manifest, others) = (&self.files[0].1, &self.files[1..]);
        let beside = String::from_iter(others.iter().map(|(_, text)| text.as_str()));
        let manifest = (MANIFEST, STAMP.on(manifest, &beside));
        let draft = |(name, text): &(&str, String)| Draft::new(&folder.join(name), text);
        let drafts: io::Result<Vec<_>> = others.iter().chain([&manifest]).map(draft).collect();
        // That removes `src` only if it is empty.
        let drafts = drafts.inspect_err(|_| drop(std::fs::remove_dir(folder.join("src"))))?;
        for name in OTHER_FILES {
            if others.iter().all(|(own, _)| *own != name) && folder.join(name).exists() {
                std::fs::remove_file(folder.join(name))?;
            }
        }
        drafts.into_iter().try_for_each(|draft| draft.commit().map(drop))
    }
}
