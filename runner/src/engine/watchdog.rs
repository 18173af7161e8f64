//! Watches a worker's resident memory from outside, for what its own counters cannot see:
//! PyTorch's tensors, and a software or integrated GPU's buffers.

use super::backend::Kind;
use super::order::Order;
use burn_meter::Status;
use burn_meter::events::{Event, Failure};
use burn_repro_model::text::bytes;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

pub struct Watchdog {
    system: Option<System>,
    pid: Pid,
    /// Resident bytes before the training began.
    idle: Option<u64>,
    most: u64,
    user_limit: Option<u64>,
    host_available: Option<u64>,
}

impl Watchdog {
    pub fn new(pid: u32, order: &Order) -> Self {
        // The kernel should pick the worker before anything of the user's.
        let _ = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "1000");
        let user_limit = order.memory_limit.filter(|_| order.backend.kind() == Kind::PytorchCpu);
        let (pid, host_available) = (Pid::from_u32(pid), order.host_available);
        Self { system: System::new().ok(), pid, idle: None, most: 0, user_limit, host_available }
    }

    /// The worker's own high-water mark covers what happened between two polls.
    pub fn observe(&mut self, event: &Event) {
        match event {
            Event::Idle { process_bytes } => self.idle = Some(*process_bytes),
            Event::PhaseEnded { reading, .. } if self.user_limit.is_some() => {
                self.most = self.most.max(reading.process_peak_bytes.unwrap_or(0));
            }
            _ => {}
        }
    }

    pub fn poll(&mut self) {
        let Some(system) = &mut self.system else { return };
        let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[self.pid]), false, memory);
        self.most = self.most.max(system.process(self.pid).map_or(0, |process| process.memory()));
    }

    pub fn failure(&self) -> Option<Failure> {
        let used = self.most.saturating_sub(self.idle.unwrap_or(self.most));
        let cause = match (self.user_limit, self.host_available) {
            (Some(limit), _) if used > limit => {
                format!(
                    "{} resident above the idle interpreter, over the limit of {}",
                    bytes(used),
                    bytes(limit)
                )
            }
            (_, Some(available)) if self.most > available => {
                format!(
                    "{} resident, over the {} that the host had available",
                    bytes(self.most),
                    bytes(available)
                )
            }
            _ => return None,
        };
        Some(Failure::new(Status::Oom, format!("out of memory: {cause}")))
    }
}

/// How many processes the kernel has killed for lack of memory, where it tells.
pub fn kernel_kills() -> Option<u64> {
    let statistics = std::fs::read_to_string("/proc/vmstat").ok()?;
    statistics.lines().find_map(|line| line.strip_prefix("oom_kill "))?.parse().ok()
}
