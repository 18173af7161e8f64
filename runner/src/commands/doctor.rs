use crate::Exit;
use crate::backend::Backend;
use crate::cli::DoctorArgs;
use crate::machine::Probed;
use crate::views::{document::Document, print, print_json};
use burn_meter::events::available_memory;
use burn_meter::rows::blank_run;
use burn_repro_model::text::bytes;
use serde_json::json;
use std::process::Command;

/// The toolkits that cudarc's build script accepts. It panics on any other `nvcc`.
const KNOWN_TOOLKITS: [&str; 19] = [
    "11.4", "11.5", "11.6", "11.7", "11.8", "12.0", "12.1", "12.2", "12.3", "12.4", "12.5", "12.6",
    "12.8", "12.9", "13.0", "13.1", "13.2", "13.3", "13.4",
];

pub fn doctor(args: &DoctorArgs) -> Exit {
    let (host, mut document, mut objects) = (blank_run(), Document::default(), Vec::new());
    let memory = available_memory().map_or_else(|| "unknown memory".into(), bytes);
    document.paragraph(format!(
        "burn-repro {} on {}, {}, {memory} available",
        env!("CARGO_PKG_VERSION"),
        host.os,
        host.cpu
    ));
    let backends = match args.backend {
        None => Backend::CONCRETE.to_vec(),
        Some(Backend::Auto) => vec![Backend::Cuda, Backend::Flex],
        Some(backend) => vec![backend],
    };
    let (mut lines, mut any_works) = (Vec::new(), false);
    for backend in backends {
        let (works, detail, mut warnings) = match args.machine.probe(backend, Default::default()) {
            Ok(probed) => (true, describe(&probed, &host.cpu), probed.warnings),
            Err(cause) => (false, cause, Vec::new()),
        };
        warnings.extend((backend == Backend::Cuda).then(unknown_nvcc).flatten());
        any_works |= works;
        lines.push(format!(
            "{backend} {}: {detail}",
            if works { "works" } else { "is not available" }
        ));
        lines.extend(warnings.iter().map(|warning| format!("{backend}, warning: {warning}")));
        objects.push(
            json!({ "backend": backend, "works": works, "detail": detail, "warnings": warnings }),
        );
    }
    document.list(lines);
    if args.json {
        print_json(&objects)
    } else {
        print(document.to_terminal())
    }
    if args.backend.is_some() && !any_works { Exit::BadInput } else { Exit::Measured }
}

fn describe(Probed { platform, .. }: &Probed, cpu: &str) -> String {
    let device = if platform.device.is_empty() { cpu } else { &platform.device };
    let threads = platform.threads.map_or_else(String::new, |threads| format!("{threads} threads"));
    let parts: [&str; 6] = [
        device,
        &platform.driver,
        &platform.framework_version,
        &platform.features,
        &threads,
        &platform.runtime_config,
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}

fn unknown_nvcc() -> Option<String> {
    let output = Command::new("nvcc").arg("--version").output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let release = text.split_once("release ")?.1.split(',').next()?;
    let [.., newest] = KNOWN_TOOLKITS;
    (!KNOWN_TOOLKITS.contains(&release)).then(|| {
        format!(
            "nvcc is release {release}, which stops the build of cudarc; build with \
             CUDARC_CUDA_VERSION set to the nearest older release that it knows, such as 12060 \
             for 12.6 (the newest is {newest})"
        )
    })
}
