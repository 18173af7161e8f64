//! Describes the machine, the build and the device.

use crate::RunRow;
use crate::event::Platform;
use crate::gauge::heap;
use burn::tensor::{DType, Device};
use burn_repro_results::SCHEMA;
use burn_repro_results::id::{new_id, time_of_id};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

/// The manifest pins this exact version.
const FRAMEWORK: &str = "burn 0.22.1";

/// A row for a run that starts now on this machine.
pub fn blank_run() -> RunRow {
    let cpus = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(cpus).ok();
    let cpu = system.as_ref().and_then(|system| system.cpus().first());
    let os = System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.to_owned());
    let mut run = RunRow::default();
    run.schema = SCHEMA;
    run.run_id = new_id();
    run.started_at = time_of_id(&run.run_id).unwrap_or_default();
    run.invocation_id.clone_from(&run.run_id);
    run.tool_version = env!("CARGO_PKG_VERSION").to_owned();
    run.os = format!("{os} {}", std::env::consts::ARCH);
    run.cpu = cpu.map_or("", |cpu| cpu.brand().trim()).to_owned();
    run
}

fn features() -> Vec<&'static str> {
    let all = [
        ("cuda", cfg!(feature = "cuda")),
        ("nvrtc", cfg!(feature = "nvrtc")),
        ("wgpu", cfg!(feature = "wgpu")),
        ("vulkan", cfg!(feature = "vulkan")),
        ("metal", cfg!(feature = "metal")),
        ("rocm", cfg!(feature = "rocm")),
        ("fusion", cfg!(feature = "fusion")),
        ("autotune", cfg!(feature = "autotune")),
    ];
    all.into_iter().filter_map(|(name, enabled)| enabled.then_some(name)).collect()
}

impl Platform {
    pub fn of(device: &Device) -> Self {
        describe(device)
    }
}

pub(crate) fn describe(device: &Device) -> Platform {
    let host = Platform {
        backend: "flex".to_owned(),
        dtype: DType::from(device.settings().float_dtype).name().to_owned(),
        framework_version: FRAMEWORK.to_owned(),
        features: features().join(" "),
        memory_source: if heap::is_installed() { "counting-allocator" } else { "" }.to_owned(),
        runtime_config: crate::runtime_config::changed(false),
        threads: u32::try_from(rayon::current_num_threads()).ok(),
        ..Default::default()
    };
    #[cfg(feature = "cubecl")]
    if let Some(gpu) = crate::gauge::gpu::Gpu::of(device) {
        return gpu.describe(host);
    }
    host
}
