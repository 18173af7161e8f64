use crate::cli::NewArgs;
use crate::views::print;
use crate::{Exit, Fallible};
use std::io::Write;

pub fn new(args: &NewArgs) -> Fallible<Exit> {
    let has_extension = args.name.extension().is_some_and(|extension| extension == "toml");
    let path =
        if has_extension { args.name.clone() } else { args.name.with_added_extension("toml") };
    let written = std::fs::File::create_new(&path)
        .and_then(|mut file| file.write_all(burn_repro_scenarios::STARTER.as_bytes()));
    written.map_err(|error| format!("cannot create {}: {error}", path.display()))?;
    let command = crate::shell::run(&path.to_string_lossy(), "");
    print(format_args!("Wrote {}. Edit it, then: {command}", path.display()));
    Ok(Exit::Measured)
}
