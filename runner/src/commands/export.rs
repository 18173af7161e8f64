use crate::cli::{ExportArgs, Framework};
use crate::engine::{Backend, Options};
use crate::export::{Project, script};
use crate::stamp::{Stamp, refusal};
use crate::views::{self, print, progress::tell};
use crate::{Exit, jobs, shell};
use anyhow::{Result, anyhow, ensure};
use burn_repro_model::{Job, Variant};
use burn_repro_scenarios::Scenario;
use std::path::Path;
use std::time::Duration;

/// The longest that choosing `lean`'s ops may take.
const DECIDING: Duration = Duration::from_secs(600);

/// The job in the form in which `run` would train it on the backend.
fn job(scenario: &Scenario, args: &ExportArgs) -> Result<Job> {
    let (job, model) = (jobs::single(scenario, &args.workload)?, &scenario.model);
    ensure!(
        job.is_lean() || job.variant == Variant::STOCK.name,
        "only `stock` and `lean` can be exported, and not --variant {}",
        job.variant
    );
    ensure!(
        !job.is_lean() || model.can_export_lean(),
        "only a scenario file's `lean` can be exported; {} is a model crate, whose own source has its cure",
        scenario.name
    );
    if args.to == Framework::Pytorch {
        return model.unlike_pytorch(&job.settings).map_or(Ok(job), |cause| Err(anyhow!(cause)));
    }
    let backend = args
        .backend
        .named()
        .filter(|backend| !backend.is_pytorch())
        .unwrap_or(Backend::built_for());
    match job.is_lean() {
        true => Ok(super::engine(Options::unlimited(DECIDING))
            .decide(scenario, &job, backend)
            .map_err(|failure| anyhow!(failure.error))?
            .job),
        false => Ok(job),
    }
}

pub fn export(args: &ExportArgs) -> Result<Exit> {
    let (scenario, output) = (Scenario::load(&args.scenario)?, &args.output);
    let job = job(&scenario, args)?;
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
        let project = Project::with_library(&scenario, &job)?;
        project.write(output).map_err(|error| refusal(output, error))?;
        project.warnings.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
        let on_gpu = args.backend.named().filter(|backend| backend.is_cubecl());
        let features = on_gpu
            .into_iter()
            .flat_map(|backend| ["--features".to_owned(), backend.features().join(",")]);
        let run =
            ["cargo", "run", "--release", "--manifest-path", &word(&output.join("Cargo.toml"))]
                .map(str::to_owned);
        shell::line(run.into_iter().chain(features))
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
