use crate::cli::ReportArgs;
use crate::views::{self, print, progress::tell};
use crate::{Exit, Fallible};
use burn_meter::{Record, RunRow};

pub fn report(args: &ReportArgs) -> Fallible<Exit> {
    let paths = if args.from.is_empty() { std::slice::from_ref(&args.results) } else { &args.from };
    let history = super::stored(paths)?;
    let chosen = choose(&history, &args.ids)?;
    let document = views::report::document(chosen, &history);
    if let Some(path) = &args.html {
        super::check_output(path, "--html")?;
        std::fs::write(path, document.to_html())
            .map_err(|error| format!("--html {}: {error}", path.display()))?;
        tell(format_args!("Wrote {}", path.display()));
    }
    print(document.to_markdown());
    Ok(Exit::Measured)
}

fn choose(history: &[Record], ids: &[String]) -> Fallible<Vec<Record>> {
    let Some(latest) = history.last().map(|record| &record.run) else { return Ok(Vec::new()) };
    let names =
        |run: &RunRow, id: &String| run.run_id.starts_with(id) || run.invocation_id.starts_with(id);
    if let Some(id) = ids.iter().find(|id| !history.iter().any(|record| names(&record.run, id))) {
        return Err(format!("no stored run has the id `{id}`; the latest is `{}`", latest.run_id));
    }
    let is_chosen = |run: &RunRow| match ids {
        [] if latest.invocation_id.is_empty() => run.run_id == latest.run_id,
        [] => run.invocation_id == latest.invocation_id,
        _ => ids.iter().any(|id| names(run, id)),
    };
    Ok(history.iter().filter(|record| is_chosen(&record.run)).cloned().collect())
}
