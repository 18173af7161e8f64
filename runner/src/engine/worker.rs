//! Starts a worker, passes its events on, and turns every way that it can end into an event.

use super::backend::{Backend, Kind};
use super::order::Order;
use super::process::{Deadline, Output, Process};
use super::python;
use super::watchdog::{Watchdog, kernel_kills};
use burn_meter::Status;
use burn_meter::events::{Event, Failure};
use burn_repro_model::{Job, Variant};
use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// For a worker to report its last figures and leave by itself.
const GRACE: Duration = Duration::from_secs(1);
/// A GPU backend keeps every kernel that it has compiled, so a worker that serves many orders is replaced now and then.
const MOST_ORDERS: u32 = 200;

/// A driver's cache on disk would let a later variant's first step reuse an earlier one's kernels.
const NO_KERNEL_CACHES: [(&str, &str); 3] = [
    ("CUDA_CACHE_DISABLE", "1"),
    ("MESA_SHADER_CACHE_DISABLE", "true"),
    ("__GL_SHADER_DISK_CACHE", "0"),
];
/// glibc then reuses freed memory, where the system would clear fresh pages in every step.
const KEPT_HEAP: [(&str, &str); 2] =
    [("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "68719476736")];

/// How to start a worker.
pub struct Worker<'a> {
    pub python: Option<&'a Path>,
    /// One run may span several workers.
    pub deadline: Deadline,
    /// Where a worker waits for its next order, if it may serve several.
    pub waiting: Option<&'a Waiting>,
}

/// Workers between two orders, by what they have opened.
pub type Waiting = RefCell<HashMap<(Backend, String, bool), Started>>;

pub struct Started {
    process: Process,
    /// Python's files.
    _folder: Option<TempDir>,
    orders_left: u32,
}

impl Worker<'_> {
    /// The last event is always `Finished` or `Failed`, or the figures of the phase that failed.
    pub fn run(&self, order: &Order, on_event: &mut dyn FnMut(&Event)) {
        if let Err(error) = self.try_run(order, on_event) {
            on_event(&Event::Failed(Failure::new(Status::Crashed, error.to_string())));
        }
    }

    fn start(&self, order: &Order) -> io::Result<Started> {
        let (mut command, _folder) = match order.backend.is_pytorch() {
            true => python::worker(self.python).map(|(command, folder)| (command, Some(folder)))?,
            false => (own_command()?, None),
        };
        set_environment(&mut command, order);
        let process = Process::start(command).map_err(io::Error::other)?;
        Ok(Started {
            process,
            _folder,
            orders_left: if self.waiting.is_some() { MOST_ORDERS } else { 1 },
        })
    }

    fn try_run(&self, order: &Order, on_event: &mut dyn FnMut(&Event)) -> io::Result<()> {
        let (kills_before, key) = (
            kernel_kills(),
            (order.backend, order.precision.to_string(), order.uses_driver_pool()),
        );
        let waiting = self.waiting.and_then(|all| all.borrow_mut().remove(&key));
        let mut started = waiting.map_or_else(|| self.start(order), Ok)?;
        started.orders_left -= 1;
        let (order, process) = (
            &Order { awaits_more: started.orders_left > 0, ..order.clone() },
            &mut started.process,
        );
        process.send(&(serde_json::to_string(order)? + "\n"));

        let mut watchdog = Watchdog::new(process.id(), order);
        let (mut ended_at, mut diagnostics) = (None::<Instant>, Vec::new());
        while ended_at.is_none_or(|at| at.elapsed() < GRACE) {
            match process.poll() {
                Output::Stderr(line) if !line.trim().is_empty() => {
                    diagnostics.drain(..diagnostics.len().saturating_sub(2));
                    diagnostics.push(line);
                }
                Output::Stderr(_) => {}
                Output::Stdout(line) => match serde_json::from_str::<Event>(&line) {
                    Ok(event) if ended_at.is_none() || matches!(event, Event::PhaseCut { .. }) => {
                        watchdog.observe(&event);
                        on_event(&event);
                        if let Some(all) =
                            self.waiting.filter(|_| order.awaits_more && event == Event::Finished)
                        {
                            all.borrow_mut().insert(key, started);
                            return Ok(());
                        }
                        if matches!(event, Event::Finished | Event::Failed(_)) {
                            ended_at = Some(Instant::now());
                        }
                    }
                    _ => {}
                },
                Output::Idle => watchdog.poll(),
                Output::Closed => break,
            }
            let reason = self.deadline.check().err().or_else(|| watchdog.failure());
            if let Some(failure) = reason.filter(|_| ended_at.is_none()) {
                on_event(&Event::Failed(failure));
                ended_at = Some(Instant::now());
                process.close_input();
            }
        }
        if ended_at.is_none() {
            on_event(&Event::Failed(match process.wait(self.deadline) {
                Err(stopped) => stopped,
                Ok(status) if status.code().is_none() && kernel_kills() > kills_before => {
                    Failure::new(Status::Oom, "out of memory: the kernel killed the worker")
                }
                Ok(status) => Failure::from_device(&format!(
                    "the worker ended with {status}\n{}",
                    diagnostics.join("\n")
                )),
            }));
        }
        Ok(())
    }
}

fn set_environment(command: &mut Command, order: &Order) {
    command.env("RUST_BACKTRACE", "0");
    if order.backend.is_unfused() {
        command.env("BURN_FUSION_MAX_EXPLORATIONS", "0");
    }
    let Some(work) = &order.work else { return };
    if work.exchange.is_none() {
        command.envs(NO_KERNEL_CACHES);
    }
    let keeps_heap = |job: &Job| match order.backend.kind() {
        Kind::BurnCpu => job.is_lean(),
        Kind::PytorchCpu => job.is_lean() || job.variant == Variant::COMPILED.name,
        Kind::BurnGpu { .. } | Kind::PytorchGpu => false,
    };
    if keeps_heap(&work.job) && work.exchange.is_none() {
        command.envs(KEPT_HEAP.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
    }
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
