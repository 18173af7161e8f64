//! The Rust printer.

mod functions;
mod handwritten;
mod imports;
mod modules;
mod net;
mod tensor_names;
mod training;

pub use net::{Lean, program};

use burn_repro_model::{ModelSource, Program};

/// The source of `main.rs` and of `model.rs`, unformatted. They use the modules `meter` and, if the program has a
/// check, `check`. Where it has tensor names, `model` and `weights` are the modules of a library.
pub struct Files {
    pub main: String,
    pub model: String,
}

const LIMIT: &str = r#"let limit = meter::limit(std::env::args().skip(1)).unwrap_or_else(|| meter::refuse("usage: --fail-above SIZE"));"#;
const WEIGHTS_AND_LIMIT: &str = r#"let mut args = Vec::from_iter(std::env::args().skip(1));
let file = args.windows(2).position(|pair| pair[0] == "--weights").and_then(|at| args.drain(at..at + 2).nth(1));
let limit = meter::limit(args).unwrap_or_else(|| meter::refuse("usage: [--weights FILE] [--fail-above SIZE]"));"#;

/// `caption` is one line for a comment. It fails if a handwritten model is not valid Rust.
pub fn files(program: &Program, caption: &str) -> Result<Files, syn::Error> {
    let model = match &program.model {
        ModelSource::Handwritten(source) => handwritten::standalone(source)?,
        ModelSource::Generated(source) => imports::gathered(source, ""),
    };
    let (check_module, run_check, and_is_right) = match program.check {
        Some(_) => ("mod check;\n", "let is_right = is_right(&device);\n", "&& is_right"),
        None => ("", "", ""),
    };
    let loads_weights = program.tensor_names.is_some();
    let [model_module, model_items, flags, file] = match loads_weights {
        true => [
            "",
            "reproducer::model::*, reproducer::weights",
            WEIGHTS_AND_LIMIT,
            ", file.as_deref()",
        ],
        false => ["mod model;\n", "model::*", LIMIT, ""],
    };
    let (pool, train) = match (program.is_lean, format!("train(&device, &mut meter{file})")) {
        (true, train) => (
            "burn_lean::allocator::use_driver_pool();\n",
            format!("burn_lean::allocator::with_exact_sizes(&device, || {train})"),
        ),
        (false, train) => ("", train),
    };
    let functions = format!(
        "{}{}
        fn main() -> ExitCode {{
            {flags}
            {pool}let (device, mut meter) = (Device::default().autodiff(), Meter::default());
            {run_check}{train};
            if meter.report(limit) {and_is_right} {{ ExitCode::SUCCESS }} else {{ ExitCode::FAILURE }}
        }}",
        program.check.as_deref().unwrap_or_default(),
        training::print(program),
    );
    let functions = imports::gathered(
        &functions,
        &format!(
            "use {{meter::Meter, {model_items}, std::process::ExitCode, std::time::Instant}};\n"
        ),
    );
    Ok(Files {
        main: format!("// {caption}\n{check_module}mod meter;\n{model_module}{functions}"),
        model,
    })
}
