//! The commands of the introductory pages, as they are printed there.

mod common;

use burn_meter::Status;
use common::Sandbox;

fn code_blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language))
}

/// Saves the page's scenario as `file`, and runs each of its commands.
fn follow(page: &str, file: &str) -> Sandbox {
    // The pages' figures are for two threads.
    let sandbox = Sandbox::new().on_threads(2);
    sandbox.write(file, code_blocks(page, "toml\n").next().unwrap());
    let commands = Vec::from_iter(code_blocks(page, "sh\n").flat_map(str::lines));
    assert!(commands.len() > 2);
    for line in commands {
        sandbox.run(line.strip_prefix("burn-repro ").unwrap()).exits(0);
    }
    sandbox
}

#[test]
fn the_tutorial_runs_out_of_memory_and_is_then_cured() {
    let records = follow(include_str!("../../docs/tutorial.md"), "denoiser.toml").records();
    let outcomes =
        Vec::from_iter(records.iter().map(|found| (&*found.run.variant, found.run.status)));
    assert_eq!(outcomes, [("stock", Status::Oom), ("stock", Status::Ok), ("lean", Status::Ok)]);
}

#[test]
fn the_commands_of_the_page_on_memory_run() {
    follow(include_str!("../../docs/training-memory.md"), "mlp.toml");
}
