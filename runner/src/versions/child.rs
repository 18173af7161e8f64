//! Runs another program to its end, unless the user or a time limit stops it.

use crate::worker;
use burn_meter::Status;
use burn_meter::events::Failure;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

fn text_of(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn finish(command: &mut Command, timeout: Duration) -> Result<Ended, Failure> {
    worker::catch_interruptions();
    let name = command.get_program().display().to_string();
    let mut wait = || -> io::Result<Result<Ended, Failure>> {
        let (out, err, started) = (tempfile::tempfile()?, tempfile::tempfile()?, Instant::now());
        let mut child = command
            .stdin(Stdio::null())
            .stdout(out.try_clone()?)
            .stderr(err.try_clone()?)
            .spawn()?;
        loop {
            let status = child.try_wait()?;
            if let Some(failure) = worker::reason_to_stop(started, timeout) {
                let _ = child.kill();
                return child.wait().map(|_| Err(failure));
            }
            if let Some(status) = status {
                return Ok(Ok(Ended { status, stdout: text_of(out)?, stderr: text_of(err)? }));
            }
            std::thread::sleep(Duration::from_millis(25));
        }
    };
    wait()
        .map_err(|error| Failure::new(Status::Crashed, format!("cannot run `{name}`: {error}")))?
}
