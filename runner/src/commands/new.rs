use crate::cli::NewArgs;
use crate::views::print;
use crate::{Exit, Fallible, output_file};

pub fn new(args: &NewArgs) -> Fallible<Exit> {
    let has_extension = args.name.extension().is_some_and(|extension| extension == "toml");
    let path =
        if has_extension { args.name.clone() } else { args.name.with_added_extension("toml") };
    let written = output_file::draft(&path, burn_repro_scenarios::STARTER)
        .and_then(|draft| Ok(draft.persist_noclobber(&path)?));
    written.map_err(|error| format!("cannot create {}: {error}", path.display()))?;
    let command = crate::shell::run(&path.to_string_lossy(), "");
    print(format_args!("Wrote {}. Edit it, then: {command}", path.display()));
    Ok(Exit::Measured)
}
