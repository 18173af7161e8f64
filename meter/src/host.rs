//! What this machine has to give.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Bytes that a new process can use without swapping, within this process's own cgroup too.
pub fn available_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    // On macOS, `available_memory` includes the pages that other programs are using.
    let on_host = match cfg!(target_os = "macos") {
        true => system.total_memory().saturating_sub(system.used_memory()),
        false => system.available_memory(),
    };
    let mut in_own_cgroup = || {
        let pid = sysinfo::get_current_pid().ok()?;
        let nothing = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
        let limits = system.process(pid)?.cgroup_limits()?;
        // Not `free_memory`, which counts as taken the file cache that the kernel would give up.
        Some(limits.total_memory.saturating_sub(limits.rss))
    };
    Some(on_host.min(in_own_cgroup().unwrap_or(u64::MAX))).filter(|bytes| *bytes > 0)
}
