//! This process's resident memory, now and at its highest.

#[cfg(target_os = "linux")]
pub(super) fn now_and_most() -> (Option<u64>, Option<u64>) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = |name: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(name))?;
        Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    };
    (field("VmRSS:"), field("VmHWM:"))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn now_and_most() -> (Option<u64>, Option<u64>) {
    let now = sysinfo::get_current_pid().ok().and_then(|pid| {
        let mut system = sysinfo::System::new().ok()?;
        system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), false);
        Some(system.process(pid)?.memory())
    });
    #[cfg(target_os = "macos")]
    // SAFETY: `rusage` is plain data, which the call fills in.
    let most = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_SELF, &mut usage) == 0).then_some(usage.ru_maxrss as u64)
    };
    #[cfg(not(target_os = "macos"))]
    let most = None;
    (now, most)
}
