use crate::Exit;
use crate::cli::NewArgs;
use crate::views::print;
use anyhow::{Context, Result};
use burn_repro_results::atomic_file::Draft;

pub fn new(args: &NewArgs) -> Result<Exit> {
    let has_extension = args.name.extension().is_some_and(|extension| extension == "toml");
    let path =
        if has_extension { args.name.clone() } else { args.name.with_added_extension("toml") };
    let written = Draft::new(&path, burn_repro_scenarios::STARTER).and_then(Draft::commit_new);
    written.with_context(|| format!("cannot create {}", path.display()))?;
    let command = crate::shell::run(&path.to_string_lossy(), "");
    print(format_args!("Wrote {}. Edit it, then: {command}", path.display()));
    Ok(Exit::Measured)
}
