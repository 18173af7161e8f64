#![allow(dead_code, reason = "each test file uses its own share")]

use burn_meter::Record;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Output};

/// An empty working folder for the binary.
pub struct Sandbox {
    folder: tempfile::TempDir,
    threads: Option<usize>,
}

pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    /// On either stream.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no `{text}` in:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

impl Sandbox {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), threads: None }
    }

    /// For a test that sets a measured peak beside another figure. Each thread has a workspace of its own,
    /// and on a busy machine it is chance whether two hold theirs at the same moment.
    pub fn on_one_thread(self) -> Self {
        self.on_threads(1)
    }

    pub fn on_threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), text).unwrap();
    }

    /// Copies one of the described nets in `tests/nets` here.
    pub fn with_net(self, name: &str) -> Self {
        std::fs::copy(format!("{}/tests/nets/{name}", env!("CARGO_MANIFEST_DIR")), self.path(name))
            .unwrap();
        self
    }

    pub fn command(&self, args: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_burn-repro"));
        command.args(shlex::split(args).unwrap());
        command
    }

    pub fn program(&self, path: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(path);
        command.current_dir(&self.folder);
        command.envs(self.threads.map(|count| ("RAYON_NUM_THREADS", count.to_string())));
        command
    }

    pub fn run(&self, args: &str) -> Outcome {
        self.command(args).output().unwrap().into()
    }

    pub fn records(&self) -> Vec<Record> {
        burn_meter::read(self.path("results")).unwrap()
    }
}
