use crate::cli::DoctorArgs;
use crate::engine::{Backend, Choice, Probed, process};
use crate::views::{document::Document, print, print_json};
use crate::{Exit, cuda_release};
use burn_meter::events::available_memory;
use burn_meter::rows::blank_run;
use burn_repro_model::text::bytes;
use serde_json::json;
use std::process::Command;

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
        None => Backend::all().filter(|backend| !backend.is_unfused()).collect(),
        Some(Choice::Auto) => vec![Backend::Cuda, Backend::Flex],
        Some(Choice::Named(backend)) => vec![backend],
    };
    let (mut lines, mut any_works) = (Vec::new(), false);
    let engine = super::engine(&args.machine);
    for backend in backends {
        let (works, detail, mut warnings) = match engine.probe(backend, Default::default()) {
            Ok(probed) => (true, describe(&probed, &host.cpu), probed.warnings),
            Err(cause) => (false, cause.to_string(), Vec::new()),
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
    let mut nvcc = Command::new("nvcc");
    nvcc.arg("--version");
    let text = process::output_of(nvcc)?;
    let release = text.split_once("release ")?.1.split(',').next()?;
    let number = cuda_release::parse(release)?;
    let remedy = match cuda_release::buildable(number) {
        Some(known) if known == number => return None,
        Some(known) => format!("build with CUDARC_CUDA_VERSION={known}, as `just` does"),
        None => "install a newer toolkit".to_owned(),
    };
    Some(format!("nvcc is release {release}, which stops the build of cudarc; {remedy}"))
}
