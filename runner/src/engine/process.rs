//! The one supervisor of child processes: workers, the importer, Cargo and other tools.
//!
//! A child gets a process group of its own (on Windows a job), and the whole group is killed when its [`Process`] is
//! dropped. So whatever the child has started ends with it, and Ctrl-C reaches only the runner, which can store the
//! run first.

use burn_meter::Status;
use burn_meter::events::Failure;
use process_wrap::std::{ChildWrapper, CommandWrap};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(25);
/// How long the output of a child that has ended may stay open. A daemon that it started may hold it for ever.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn is_interrupted() -> bool {
    IS_INTERRUPTED.load(SeqCst)
}

/// A limit on time, which Ctrl-C also ends.
#[derive(Clone, Copy)]
pub struct Deadline {
    started: Instant,
    timeout: Duration,
}

impl Deadline {
    /// From now on, Ctrl-C only sets [`is_interrupted`].
    pub fn after(timeout: Duration) -> Self {
        // This fails when the handler is already there.
        let _ = ctrlc::set_handler(|| IS_INTERRUPTED.store(true, SeqCst));
        Self { started: Instant::now(), timeout }
    }

    pub fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.started.elapsed())
    }

    /// The error is the reason to stop.
    pub fn check(&self) -> Result<(), Failure> {
        if is_interrupted() {
            return Err(Failure::new(Status::Interrupted, "stopped by the user"));
        }
        if self.time_left().is_zero() {
            let time = humantime::format_duration(self.timeout);
            return Err(Failure::new(
                Status::Timeout,
                format!("not finished after {time}; raise --timeout"),
            ));
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot start `{program}`: {cause}")]
pub struct StartError {
    program: String,
    cause: io::Error,
}

pub enum Output {
    /// A line, without its line break.
    Stdout(String),
    Stderr(String),
    /// Nothing has come for a moment.
    Idle,
    /// No more will come.
    Closed,
}

pub struct Process {
    child: Box<dyn ChildWrapper>,
    input: Option<ChildStdin>,
    output: Receiver<Output>,
    ended_at: Option<Instant>,
}

impl Process {
    pub fn start(mut command: Command) -> Result<Self, StartError> {
        let program = command.get_program().display().to_string();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self::spawn(command.into()).map_err(|cause| StartError { program, cause })
    }

    fn spawn(mut command: CommandWrap) -> io::Result<Self> {
        #[cfg(unix)]
        command.wrap(process_wrap::std::ProcessGroup::leader());
        #[cfg(windows)]
        command.wrap(process_wrap::std::JobObject);
        // For a runner that is killed, and so drops nothing.
        #[cfg(target_os = "linux")]
        command.wrap(process_wrap::std::PropagateThreadDeath::default());
        let ((sender, output), mut child) = (mpsc::channel(), command.spawn()?);
        let mut process = Self { input: child.stdin().take(), child, output, ended_at: None };
        forward(process.child.stdout().take(), sender.clone(), Output::Stdout)?;
        forward(process.child.stderr().take(), sender, Output::Stderr)?;
        Ok(process)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// A failure to write is ignored: a child that has ended shows that, and its reason, in its output.
    pub fn send(&mut self, text: &str) {
        let _ = self.input.as_mut().map(|input| input.write_all(text.as_bytes()));
    }

    pub fn close_input(&mut self) {
        self.input = None;
    }

    /// Waits a moment for the next line.
    pub fn poll(&mut self) -> Output {
        match self.output.recv_timeout(POLL) {
            Ok(line) => line,
            Err(RecvTimeoutError::Disconnected) => Output::Closed,
            Err(RecvTimeoutError::Timeout) => match self.ended_at {
                Some(at) if at.elapsed() > LAST_OUTPUT => Output::Closed,
                None if matches!(self.child.try_wait(), Ok(Some(_))) => {
                    // What it has left running would keep its pipes open.
                    let _ = self.child.start_kill();
                    self.ended_at = Some(Instant::now());
                    Output::Idle
                }
                _ => Output::Idle,
            },
        }
    }

    /// For a child whose output has closed.
    pub fn wait(&mut self, deadline: Deadline) -> Result<ExitStatus, Failure> {
        loop {
            deadline.check()?;
            match self.child.try_wait() {
                Ok(Some(status)) => return Ok(status),
                Ok(None) => std::thread::sleep(Duration::from_millis(1)),
                Err(error) => return Err(Failure::new(Status::Crashed, error.to_string())),
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.start_kill();
        let _ = self.child.wait();
    }
}

fn forward(
    pipe: Option<impl Read + Send + 'static>,
    sender: Sender<Output>,
    wrap: fn(String) -> Output,
) -> io::Result<()> {
    let read = move || {
        for line in pipe
            .into_iter()
            .flat_map(|pipe| BufReader::new(pipe).split(b'\n'))
            .map_while(Result::ok)
        {
            let _ = sender.send(wrap(String::from_utf8_lossy(&line).into_owned()));
        }
    };
    std::thread::Builder::new().stack_size(1 << 20).spawn(read).map(drop)
}

pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a program to its end, unless the user or the timeout stops it.
pub fn run(command: Command, input: &str, timeout: Duration) -> Result<Ended, Failure> {
    let deadline = Deadline::after(timeout);
    let mut process = Process::start(command)
        .map_err(|error| Failure::new(Status::Crashed, error.to_string()))?;
    process.send(input);
    process.close_input();
    let (mut stdout, mut stderr) = (String::new(), String::new());
    loop {
        deadline.check()?;
        match process.poll() {
            Output::Stdout(line) => stdout += &(line + "\n"),
            Output::Stderr(line) => stderr += &(line + "\n"),
            Output::Idle => {}
            Output::Closed => return Ok(Ended { status: process.wait(deadline)?, stdout, stderr }),
        }
    }
}

/// What a quick tool prints, or `None` if it is missing or fails.
pub fn output_of(command: Command) -> Option<String> {
    let ended = run(command, "", Duration::from_secs(30)).ok()?;
    ended.status.success().then_some(ended.stdout)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// The script gets a file in which to leave the id of a process that it starts.
    fn with_grandchild(script: &str, timeout: Duration) -> Result<Ended, Failure> {
        let (file, mut command) = (tempfile::NamedTempFile::new().unwrap(), Command::new("sh"));
        command.args(["-c", &format!("sleep 600 & echo $! > \"$0\"; {script}")]).arg(file.path());
        let outcome = run(command, "", timeout);
        let state = format!("/proc/{}/stat", std::fs::read_to_string(file.path()).unwrap().trim());
        let is_gone = || std::fs::read_to_string(&state).map_or(true, |stat| stat.contains(") Z "));
        let ends = (0..1000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            is_gone()
        });
        assert!(ends, "the grandchild is still running");
        outcome
    }

    #[test]
    fn a_timeout_ends_the_child_and_what_it_started() {
        assert_eq!(
            with_grandchild("wait", Duration::from_secs(2)).err().unwrap().status,
            Status::Timeout
        );
    }

    #[test]
    fn a_child_that_ends_leaves_nothing_running() {
        let ended =
            with_grandchild("echo out; echo err >&2; exit 3", Duration::from_secs(60)).unwrap();
        assert_eq!(
            (ended.status.code(), &*ended.stdout, &*ended.stderr),
            (Some(3), "out\n", "err\n")
        );
    }
}
