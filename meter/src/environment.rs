//! Describes the machine, the build and the device.

use crate::RunRow;
use crate::event::Platform;
use crate::gauge::heap;
use crate::record::SCHEMA;
use burn::tensor::{DType, Device};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

/// The manifest pins this exact version.
const FRAMEWORK: &str = "burn 0.22.1";
const ID_TIME: &str = "%Y%m%dT%H%M%SZ";

/// An identifier that sorts by time, and that no spreadsheet takes for a number or a date.
fn new_id() -> String {
    let now = Timestamp::now();
    let unique = fastrand::u32(..1 << 20);
    format!("{}-{:03}{unique:05x}", now.strftime(ID_TIME), now.subsec_millisecond())
}

/// When an identifier from [`new_id`] was made, in RFC 3339.
pub(crate) fn time_of_id(id: &str) -> Option<String> {
    let time = DateTime::strptime(ID_TIME, id.split_once('-')?.0).ok()?;
    Some(TimeZone::UTC.to_timestamp(time).ok()?.to_string())
}

/// Whether this is the start of an identifier from [`new_id`], and not all of it.
pub(crate) fn is_cut_id(text: &str) -> bool {
    const FORM: &str = "00000000T000000Z-00000000";
    let fits = |(found, wanted): (char, char)| {
        if wanted == '0' { found.is_ascii_hexdigit() } else { found == wanted }
    };
    text.len() < FORM.len()
        && "20".starts_with(text.get(..2).unwrap_or(text))
        && text.chars().zip(FORM.chars()).all(fits)
}

/// A row for a run that starts now on this machine.
pub fn blank_run() -> RunRow {
    let cpus = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(cpus).ok();
    let cpu = system.as_ref().and_then(|system| system.cpus().first());
    let os = System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.to_owned());
    let run_id = new_id();
    RunRow {
        schema: SCHEMA,
        started_at: time_of_id(&run_id).unwrap_or_default(),
        invocation_id: run_id.clone(),
        run_id,
        tool_version: env!("CARGO_PKG_VERSION").to_owned(),
        os: format!("{os} {}", std::env::consts::ARCH),
        cpu: cpu.map_or("", |cpu| cpu.brand().trim()).to_owned(),
        ..Default::default()
    }
}

fn features() -> Vec<&'static str> {
    let all = [
        ("cuda", cfg!(feature = "cuda")),
        ("nvrtc", cfg!(feature = "nvrtc")),
        ("wgpu", cfg!(feature = "wgpu")),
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
