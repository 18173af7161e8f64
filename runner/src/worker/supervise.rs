//! Starts a worker, passes its events on, and turns every way that it can end into an event.

use super::watchdog::{Watchdog, kernel_kills};
use super::{Order, python};
use crate::backend::Backend;
use burn_meter::Status;
use burn_meter::events::{Event, Failure};
use burn_repro_model::{Job, Variant};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(25);
/// For a worker to report its last figures and leave by itself.
const GRACE: Duration = Duration::from_secs(1);

/// A driver's cache on disk would let a later variant's first step reuse an earlier one's kernels.
const NO_KERNEL_CACHES: [(&str, &str); 3] = [
    ("CUDA_CACHE_DISABLE", "1"),
    ("MESA_SHADER_CACHE_DISABLE", "true"),
    ("__GL_SHADER_DISK_CACHE", "0"),
];
/// glibc then reuses freed memory, where the system would clear fresh pages in every step.
const KEPT_HEAP: [(&str, &str); 2] =
    [("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "68719476736")];

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn is_interrupted() -> bool {
    IS_INTERRUPTED.load(SeqCst)
}

pub struct Supervisor<'a> {
    pub python: Option<&'a Path>,
    pub twin: &'a str,
    /// When the run began; it may span several workers.
    pub started: Instant,
    pub timeout: Duration,
}

enum Line {
    Output(String),
    Diagnostic(String),
}

/// Kills the worker on every path out.
struct Worker(Child);

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Supervisor<'_> {
    /// The last event is always `Finished` or `Failed`, or the figures of the phase that failed.
    pub fn run(&self, order: &Order, on_event: &mut dyn FnMut(&Event)) {
        catch_interruptions();
        if let Err(error) = self.try_run(order, on_event) {
            on_event(&Event::Failed(Failure::new(Status::Crashed, error.to_string())));
        }
    }

    fn try_run(&self, order: &Order, on_event: &mut dyn FnMut(&Event)) -> io::Result<()> {
        let (mut command, _folder) = match order.backend.is_pytorch() {
            true => python::command(self.python, self.twin)
                .map(|(command, folder)| (command, Some(folder)))?,
            false => (own_command()?, None),
        };
        if order.work.as_ref().is_some_and(|work| work.exchange.is_none()) {
            command.envs(NO_KERNEL_CACHES);
        }
        let is_tuned = |job: &Job| match order.backend {
            Backend::Flex => job.is_lean(),
            Backend::Pytorch => job.is_lean() || job.variant == Variant::COMPILED.name,
            _ => false,
        };
        if order.work.as_ref().is_some_and(|work| is_tuned(&work.job)) {
            command
                .envs(KEPT_HEAP.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
        }
        let kills_before = kernel_kills();
        let mut worker = spawn(command)?;
        let (sender, lines) = mpsc::channel();
        forward(worker.0.stdout.take(), sender.clone(), Line::Output)?;
        forward(worker.0.stderr.take(), sender, Line::Diagnostic)?;
        let mut lifeline = worker.0.stdin.take();
        if let Some(input) = &mut lifeline {
            // A worker that is already dead has left its reason on its error stream.
            let _ = input.write_all((serde_json::to_string(order)? + "\n").as_bytes());
        }

        let mut watchdog = Watchdog::new(worker.0.id(), order);
        let (mut ended_at, mut diagnostics) = (None::<Instant>, Vec::new());
        while ended_at.is_none_or(|at| at.elapsed() < GRACE) {
            match lines.recv_timeout(POLL) {
                Ok(Line::Diagnostic(line)) if !line.trim().is_empty() => {
                    diagnostics.drain(..diagnostics.len().saturating_sub(2));
                    diagnostics.push(line);
                }
                Ok(Line::Diagnostic(_)) => {}
                Ok(Line::Output(line)) => match serde_json::from_str::<Event>(&line) {
                    Ok(event) if ended_at.is_none() || matches!(event, Event::PhaseCut { .. }) => {
                        watchdog.observe(&event);
                        on_event(&event);
                        if matches!(event, Event::Finished | Event::Failed(_)) {
                            ended_at = Some(Instant::now());
                        }
                    }
                    _ => {}
                },
                Err(RecvTimeoutError::Timeout) => watchdog.poll(),
                Err(RecvTimeoutError::Disconnected) => break,
            }
            let reason = reason_to_stop(self.started, self.timeout).or_else(|| watchdog.failure());
            if let Some(failure) = reason.filter(|_| ended_at.is_none()) {
                on_event(&Event::Failed(failure));
                ended_at = Some(Instant::now());
                drop(lifeline.take());
            }
        }
        if ended_at.is_none() {
            let status = worker.0.wait()?;
            let failure = match status.code() {
                _ if is_interrupted() => interruption(),
                None if kernel_kills() > kills_before => {
                    Failure::new(Status::Oom, "out of memory: the kernel killed the worker")
                }
                _ => Failure::from_device(&format!(
                    "the worker ended with {status}\n{}",
                    diagnostics.join("\n")
                )),
            };
            on_event(&Event::Failed(failure));
        }
        Ok(())
    }
}

/// From now on Ctrl-C only sets [`is_interrupted`].
pub fn catch_interruptions() {
    // Fails when the handler is already there.
    let _ = ctrlc::set_handler(|| IS_INTERRUPTED.store(true, SeqCst));
}

pub fn reason_to_stop(started: Instant, timeout: Duration) -> Option<Failure> {
    if is_interrupted() {
        return Some(interruption());
    }
    let late =
        || format!("not finished after {}; raise --timeout", humantime::format_duration(timeout));
    (started.elapsed() > timeout).then(|| Failure::new(Status::Timeout, late()))
}

fn interruption() -> Failure {
    Failure::new(Status::Interrupted, "stopped by the user")
}

fn own_command() -> io::Result<Command> {
    // On Linux this still names the running program after a rebuild has replaced its file.
    let own = Path::new("/proc/self/exe");
    let mut command =
        Command::new(if own.exists() { own.to_owned() } else { std::env::current_exe()? });
    #[cfg(unix)]
    std::os::unix::process::CommandExt::arg0(&mut command, "burn-repro");
    command.arg("worker");
    Ok(command)
}

fn spawn(mut command: Command) -> io::Result<Worker> {
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .env("RUST_BACKTRACE", "0");
    // Ctrl-C then reaches the runner alone, which records the run before it stops the worker.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    let program = command.get_program().display().to_string();
    command
        .spawn()
        .map(Worker)
        .map_err(|error| io::Error::other(format!("cannot start `{program}`: {error}")))
}

fn forward(
    pipe: Option<impl Read + Send + 'static>,
    sender: Sender<Line>,
    wrap: fn(String) -> Line,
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
