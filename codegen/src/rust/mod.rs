//! The Rust printer.

mod handwritten;
mod imports;
mod modules;
mod net;
mod training;

pub use net::program;

use burn_repro_model::{ModelSource, Program};

/// The source of `main.rs` and of `model.rs`, unformatted. They use the modules `meter` and, if the program has a
/// check, `check`.
pub struct Files {
    pub main: String,
    pub model: String,
}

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
    let functions = program.check.clone().unwrap_or_default() + &training::print(&program.training);
    let functions = imports::gathered(
        &functions,
        "use {meter::Meter, model::*, std::process::ExitCode, std::time::Instant};\n",
    );
    let main = format!(
        "// {caption}\n\n{check_module}mod meter;\nmod model;\n\n{functions}\n
        fn main() -> ExitCode {{
            let Some(limit) = meter::limit() else {{
                eprintln!(\"the only flag is --fail-above SIZE, such as 500MiB\");
                return ExitCode::from(2);
            }};
            let (device, mut meter) = (Device::default().autodiff(), Meter::default());
            {run_check}train(&device, &mut meter);
            if meter.report(limit) {and_is_right} {{ ExitCode::SUCCESS }} else {{ ExitCode::FAILURE }}
        }}"
    );
    Ok(Files { main, model })
}
