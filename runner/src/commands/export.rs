use crate::cli::{ExportArgs, Framework};
use crate::export::{Project, script};
use crate::stamp::{Stamp, refusal};
use crate::views::{self, print, progress::tell};
use crate::{Exit, jobs, shell};
use anyhow::Result;
use burn_repro_scenarios::Scenario;
use std::path::Path;

pub fn export(args: &ExportArgs) -> Result<Exit> {
    let (scenario, output) = (Scenario::load(&args.scenario)?, &args.output);
    let job = jobs::stock(&scenario, &args.workload)?;
    // A path that starts with a dash would be taken for a flag.
    let word = |path: &Path| {
        Path::new(if path.to_string_lossy().starts_with('-') { "." } else { "" })
            .join(path)
            .to_string_lossy()
            .into_owned()
    };
    let command = if args.to == Framework::Pytorch {
        let stamp = Stamp("Exported");
        stamp.check_output(output)?;
        stamp.write(output, &script(&scenario, &job))?;
        shell::line(["python3", &word(output)])
    } else {
        Project::check_output(output)?;
        let project = Project::new(&scenario, &job)?;
        project.write(output).map_err(|error| refusal(output, error))?;
        if let Some(cause) = project.unformatted {
            tell(format_args!(
                "warning: the source is not formatted, since rustfmt failed: {cause}"
            ));
        }
        shell::line([
            "cargo",
            "run",
            "--release",
            "--manifest-path",
            &word(&output.join("Cargo.toml")),
        ])
    };
    if args.json {
        views::print_json(
            &serde_json::json!({ "output": output.to_string_lossy(), "command": command }),
        );
    } else {
        print(format_args!("Wrote {}. Next: {command}", output.display()));
    }
    Ok(Exit::Measured)
}
