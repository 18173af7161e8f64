//! Builds a project against one version of Burn, in a folder that lasts.

use crate::burn_version::Version;
use crate::engine::process::{self, Ended};
use crate::export::{OWN_BURN, Project};
use crate::views::progress::tell;
use anyhow::{Context, Result};
use burn_meter::Status;
use burn_meter::events::Failure;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

pub struct Built {
    /// The version, as exactly as it is known.
    pub name: String,
    pub outcome: Result<(), Failure>,
}

fn cache() -> Result<PathBuf> {
    let named =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = named.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    cache
        .map(|cache| cache.join("burn-repro/versions"))
        .context("there is no home folder to build in; set XDG_CACHE_HOME")
}

fn cargo(folder: &Path, args: &[&str]) -> Result<Ended, Failure> {
    let mut cargo = Command::new("cargo");
    cargo.args(args).current_dir(folder).env("CARGO_TERM_COLOR", "never");
    process::run(cargo, "", Duration::MAX)
}

/// The compiler's first error, or else Cargo's own.
fn first_error(ended: &Ended) -> Failure {
    let messages = ended
        .stdout
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let mut errors = messages.filter(|line| line["message"]["level"] == "error");
    let compilers = errors
        .find_map(|line| Some(line["message"]["rendered"].as_str()?.lines().next()?.to_owned()));
    let cargos = || {
        let lines = ended.stderr.lines().skip_while(|line| !line.starts_with("error"));
        // Its further lines may name the registry, and with it the user's employer.
        Vec::from_iter(
            lines.take(2).filter(|line| !line.contains("://") && !line.starts_with("location")),
        )
        .join(" ")
    };
    Failure::new(
        Status::Crashed,
        format!("it does not compile: {}", compilers.unwrap_or_else(cargos).trim()),
    )
}

fn locked(folder: &Path) -> Vec<toml::Value> {
    let lock = std::fs::read_to_string(folder.join("Cargo.lock")).unwrap_or_default();
    let packages = lock.parse::<toml::Table>().ok().and_then(|mut lock| lock.remove("package"));
    packages.and_then(|packages| packages.try_into().ok()).unwrap_or_default()
}

/// `burn` only re-exports other crates, and asks for their latest patch, which is not this release.
fn pin(folder: &Path, release: &str) -> Result<(), Failure> {
    let minor = |number: &str| Vec::from_iter(number.split('.').take(2).map(str::to_owned));
    let later = || {
        let name = |entry: &toml::Value| {
            let (name, number) = (entry.get("name")?.as_str()?, entry.get("version")?.as_str()?);
            (name.starts_with("burn-") && number != release && minor(number) == minor(release))
                .then(|| name.to_owned())
        };
        Vec::from_iter(locked(folder).iter().filter_map(name))
    };
    // A crate can go back only after those that depend on it.
    let mut left = later();
    while !left.is_empty() {
        for name in &left {
            cargo(folder, &["update", name, "--precise", release])?;
        }
        if std::mem::replace(&mut left, later()) == left {
            return Err(Failure::new(
                Status::Crashed,
                format!("Cargo cannot take {} at {release}", left.join(", ")),
            ));
        }
    }
    Ok(())
}

fn compile(
    folder: &Path,
    version: &Version,
    features: &[String],
    program: &Path,
) -> Result<(), Failure> {
    // A branch may have moved since the last time.
    let is_moving = matches!(version, Version::Git(_)) && !locked(folder).is_empty();
    let resolved = cargo(folder, &["update", if is_moving { "burn" } else { "--workspace" }])?;
    if !resolved.status.success() {
        return Err(first_error(&resolved));
    }
    if let Version::Release(release) = version {
        pin(folder, release)?;
    }
    if features.iter().any(|name| name == "cuda") {
        // Burn 0.22's CUDA compiler builds against no later 231.0; where another is locked, this fails and changes nothing.
        cargo(folder, &["update", "llvm-sys@231.0", "--precise", "231.0.0"])?;
    }
    let features = features.join(",");
    let built = cargo(
        folder,
        &[
            "build",
            "--release",
            "--message-format=json",
            "--target-dir=target",
            "--features",
            &features,
        ],
    )?;
    let messages = built
        .stdout
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let executable =
        messages.filter_map(|line| Some(PathBuf::from(line["executable"].as_str()?))).next_back();
    let executable =
        executable.filter(|_| built.status.success()).ok_or_else(|| first_error(&built))?;
    std::fs::copy(executable, program)
        .map(drop)
        .map_err(|error| Failure::new(Status::Crashed, error.to_string()))
}

/// Leaves a copy of the program at `program`.
pub fn build(
    project: &Project,
    version: &Version,
    features: &[String],
    program: &Path,
) -> Result<Built> {
    let folder = cache()?.join(version.folder());
    let mut project = project.clone();
    project.files[0].1 = project.files[0].1.replace(OWN_BURN, &version.source());
    let prepare = || {
        std::fs::create_dir_all(&folder)?;
        // Another invocation must not swap the source in the middle of this build.
        let lock = std::fs::File::create(folder.join("lock"))?;
        lock.lock()?;
        project.write(&folder).map(|()| lock)
    };
    let _lock = prepare().with_context(|| format!("cannot build in {}", folder.display()))?;
    tell(format_args!(
        "Building against {} in {}; the first time takes minutes.",
        version.name(None),
        folder.display()
    ));
    let outcome = compile(&folder, version, features, program);
    let all = locked(&folder);
    let name = version.name(
        all.iter().find(|entry| entry.get("name").and_then(toml::Value::as_str) == Some("burn")),
    );
    Ok(Built { name, outcome })
}
