//! A Cargo project whose only dependency is Burn.

use super::{caption, imports};
use crate::stamp::{Stamp, refusal};
use crate::{Fallible, output_file};
use burn_repro_model::Job;
use burn_repro_scenarios::Scenario;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};

/// Where the exported manifest takes Burn from.
pub const OWN_BURN: &str = "version = \"=0.22.1\"";
const STAMP: Stamp = Stamp("Exported");
const MANIFEST: &str = "Cargo.toml";
const STYLE: &str = include_str!("template/rustfmt.toml");
const OTHER_FILES: [&str; 5] =
    ["src/main.rs", "src/model.rs", "src/meter.rs", "src/check.rs", "rustfmt.toml"];

#[derive(Clone)]
pub struct Project {
    /// The manifest comes first.
    pub files: Vec<(&'static str, String)>,
    /// Why the source is not formatted, if it is not.
    pub unformatted: Option<String>,
}

fn formatted(source: &str) -> io::Result<String> {
    let style = STYLE.replace([' ', '"'], "").trim().replace('\n', ",");
    let mut rustfmt = Command::new("rustfmt")
        .args(["--edition", "2024", "--config", &style])
        .current_dir(std::env::temp_dir())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    // It reads all of its input before it writes.
    rustfmt.stdin.take().map_or(Ok(()), |mut input| input.write_all(source.as_bytes()))?;
    let output = rustfmt.wait_with_output()?;
    match output.status.success() {
        true => String::from_utf8(output.stdout).map_err(io::Error::other),
        false => Err(io::Error::other(output.status.to_string())),
    }
}

impl Project {
    pub fn new(scenario: &Scenario, job: &Job) -> Fallible<Self> {
        let program = scenario.model.program(job);
        let program = program.ok_or_else(|| {
            format!("the model of {} does not implement `Model::program`", scenario.name)
        })?;
        let (check, verdict) =
            if program.checks_gradients { ("mod check;\n", "&& is_right") } else { ("", "") };
        let main = format!(
            "// {}\n\n{check}mod meter;\nmod model;\n\n{}\n
            fn main() -> ExitCode {{
                let Some(limit) = meter::limit() else {{
                    eprintln!(\"the only flag is --fail-above SIZE, such as 500MiB\");
                    return ExitCode::from(2);
                }};
                let (device, mut meter) = (Device::default().autodiff(), Meter::default());
                {}train(&device, &mut meter);
                if meter.report(limit) {verdict} {{ ExitCode::SUCCESS }} else {{ ExitCode::FAILURE }}
            }}",
            caption(scenario, job),
            imports::of_rust(&program.training, "use {meter::Meter, model::*, std::process::ExitCode, std::time::Instant};\n"),
            if program.checks_gradients { "let is_right = is_right(&device);\n" } else { "" },
        );
        let has_imports = program.model.contains("\nuse ");
        let model = if has_imports { program.model } else { imports::of_rust(&program.model, "") };
        let mut project = Self {
            files: vec![(MANIFEST, include_str!("template/manifest.toml").to_owned())],
            unformatted: None,
        };
        for (name, source) in OTHER_FILES.into_iter().zip([main, model]) {
            let text = formatted(&source)
                .inspect_err(|error| project.unformatted = Some(error.to_string()));
            project.files.push((name, text.unwrap_or(source)));
        }
        project.files.push((OTHER_FILES[2], include_str!("template/meter.rs").to_owned()));
        project.files.extend(
            program
                .checks_gradients
                .then(|| (OTHER_FILES[3], include_str!("template/check.rs").to_owned())),
        );
        project.files.push((OTHER_FILES[4], STYLE.to_owned()));
        Ok(project)
    }

    /// Refuses a folder that holds anything but an unedited export.
    pub fn check_output(folder: &Path) -> Fallible<()> {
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
        let draft = |(name, text): &(&str, String)| {
            let path = folder.join(name);
            Ok((output_file::draft(&path, text)?, path))
        };
        let drafts: io::Result<Vec<_>> = others.iter().chain([&manifest]).map(draft).collect();
        // That removes `src` only if it is empty.
        let drafts = drafts.inspect_err(|_| drop(std::fs::remove_dir(folder.join("src"))))?;
        for name in OTHER_FILES {
            if others.iter().all(|(own, _)| *own != name) && folder.join(name).exists() {
                std::fs::remove_file(folder.join(name))?;
            }
        }
        drafts.into_iter().try_for_each(|(draft, path)| Ok(draft.persist(path).map(drop)?))
    }
}
