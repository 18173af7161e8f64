//! Records the commit that the binary is built from.

use std::process::Command;

fn git(args: &[&str]) -> Option<String> {
    let output =
        Command::new("git").args(args).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

fn packaged_commit() -> Option<String> {
    let info = std::fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(info.split_once("\"sha1\"")?.1.split('"').nth(1)?.get(..12)?.to_owned())
}

fn checked_out_commit() -> Option<String> {
    // A copy of the sources inside some other repository must not take that one's commit.
    git(&["ls-files", "--error-unmatch", "build.rs"])?;
    let sources = [
        ".",
        "../files",
        "../graph",
        "../harness",
        "../lean",
        "../meter",
        "../models",
        "../plan",
        "../scenarios",
    ];
    let head = ["HEAD", "logs/HEAD"]
        .into_iter()
        .filter_map(|file| git(&["rev-parse", "--git-path", file]));
    for path in
        head.chain(sources.map(str::to_owned)).filter(|path| std::path::Path::new(path).exists())
    {
        println!("cargo::rerun-if-changed={path}");
    }
    let is_edited = !git(&[&["status", "--porcelain", "--"], &sources[..]].concat())?.is_empty();
    Some(git(&["rev-parse", "--short=12", "HEAD"])? + if is_edited { "-dirty" } else { "" })
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let commit = packaged_commit().or_else(checked_out_commit).unwrap_or_default();
    println!("cargo::rustc-env=BURN_REPRO_COMMIT={commit}");
}
