use crate::Exit;
use crate::backend::Backend;
use crate::cli::DoctorArgs;
use crate::views::{document::Document, print, print_json};
use burn_meter::internal::{available_memory, blank_run};
use burn_repro_model::text::bytes;
use serde_json::json;

pub fn doctor(args: &DoctorArgs) -> Exit {
    let (host, mut document, mut objects) = (blank_run(), Document::default(), Vec::new());
    let memory = available_memory().map_or_else(|| "unknown memory".into(), bytes);
    document.paragraph(format!(
        "burn-repro {} on {}, {}, {memory} available",
        env!("CARGO_PKG_VERSION"),
        host.os,
        host.cpu
    ));
    let mut lines = Vec::new();
    for backend in Backend::CONCRETE {
        let outcome = args.machine.probe(backend, Default::default()).map(|platform| {
            let device =
                if platform.device.is_empty() { host.cpu.clone() } else { platform.device };
            let threads =
                platform.threads.map_or_else(String::new, |threads| format!("{threads} threads"));
            let parts =
                [device, platform.driver, platform.framework_version, platform.features, threads];
            parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
        });
        let (Ok(detail) | Err(detail)) = &outcome;
        lines.push(format!(
            "{backend} {}: {detail}",
            if outcome.is_ok() { "works" } else { "is not available" }
        ));
        objects.push(json!({ "backend": backend, "works": outcome.is_ok(), "detail": detail }));
    }
    document.list(lines);
    if args.json {
        print_json(&objects)
    } else {
        print(document.to_terminal())
    }
    Exit::Measured
}
