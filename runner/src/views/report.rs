//! Runs written up under the headings of Burn's issue template.

use super::document::Document;
use super::{breakdown, by_layer, charts, comparison, diagnosis, ending, runs, sweep};
use crate::analysis::growth::{self, Series};
use crate::analysis::summary::{self, Summary, label};
use crate::analysis::{self, first_and_later_launches, grouped, scenario_of};
use crate::engine::{Backend, Kind};
use burn_meter::ledger::Breakdown;
use burn_meter::rows::scrub;
use burn_meter::{Record, RunRow, Status};
use burn_repro_model::Table;
use burn_repro_model::text::{bytes, count, milliseconds, some_of};

/// More scenarios, verdicts or phase tables than this would not fit into an issue.
const MOST_DETAILED_RUNS: usize = 16;
const MOST_PROGRAM_BYTES: usize = 20_000;

/// Adds the cures for a run that has a breakdown.
pub type Advise<'a> = &'a dyn Fn(&mut Document, &RunRow, &Breakdown);

/// The files of a run's exported program, if it has one.
pub type Export<'a> = &'a dyn Fn(&RunRow) -> Option<Vec<(&'static str, String)>>;

pub fn document(
    mut records: Vec<Record>,
    history: &[Record],
    advise: Advise,
    export: Export,
    depth: Option<usize>,
) -> Document {
    records.iter_mut().for_each(|record| anonymise(&mut record.run));
    let by_scenario = grouped(records.clone(), |record| record.run.scenario.clone());
    let series: Vec<Vec<Series>> = by_scenario
        .iter()
        .take(MOST_DETAILED_RUNS)
        .map(|runs| growth::series(runs, scenario_of(&runs[0].run).as_ref()))
        .collect();
    let summaries = summary::summarise(&records);
    let mut document = Document::default();

    document.heading("Summary");
    document.list(summary_lines(&summaries));
    if series.iter().all(Vec::is_empty) {
        charts::side_by_side(&summaries).into_iter().for_each(|picture| document.picture(picture));
        comparison::tables(&mut document, &summaries, &[], None);
        document.list(summary::warnings(&summaries));
        let compared = analysis::by_layer::comparisons(&summaries, &records, depth);
        let compared = compared.iter().filter(|comparison| comparison.sides.len() > 1);
        compared
            .take(MOST_DETAILED_RUNS)
            .for_each(|comparison| by_layer::show(&mut document, comparison));
    }
    document.heading("Describe the bug");
    by_scenario
        .iter()
        .zip(&series)
        .for_each(|(runs, series)| describe(&mut document, runs, series, history, advise, depth));
    if by_scenario.len() > series.len() {
        document.paragraph(format!(
            "{} more scenarios are only in the tables.",
            by_scenario.len() - series.len()
        ));
    }
    document.heading("To Reproduce");
    program(&mut document, &records, export);
    reproduce(&mut document, &records);
    document.heading("Expected behavior");
    document.list(expectations(&records, &summaries));
    document.heading("Additional context");
    environment(&mut document, &records);
    phases(&mut document, &records);
    document
}

/// For each scenario and size: what failed, and the lowest and the highest peak.
fn summary_lines(summaries: &[Summary]) -> Vec<String> {
    let line = |rows: Vec<&Summary>| {
        let figures = |(peak, row): (u64, &Summary)| {
            let step = row.step().filter(|step| !step.was_busy);
            let time = step.map_or_else(String::new, |step| {
                format!(" and takes {} a step", milliseconds(step.median))
            });
            format!("{} peaks at {}{time}", label(row.first()), bytes(peak))
        };
        let mut peaks = Vec::from_iter(
            rows.iter().filter_map(|row| Some((row.bytes(|run| run.peak_bytes)?, *row))),
        );
        peaks.sort_by_key(|(peak, _)| *peak);
        let ends = [peaks.pop(), peaks.first().copied()].into_iter().flatten().map(figures);
        let failed = rows
            .iter()
            .filter_map(|row| row.failure())
            .map(|run| format!("{} ends as {}", label(run), ending(run)));
        let first = rows[0].first();
        format!(
            "{}: {}.",
            super::titled(&first.scenario, first),
            Vec::from_iter(failed.take(3).chain(ends)).join("; ")
        )
    };
    grouped(summaries, |row| (&row.first().scenario, &row.first().settings))
        .into_iter()
        .take(MOST_DETAILED_RUNS)
        .map(line)
        .collect()
}

/// Rows may come from any version or machine, so this trusts nothing that wrote them.
fn anonymise(run: &mut RunRow) {
    let user = std::env::var("USER").or_else(|_| std::env::var("USERNAME")).ok();
    let names = [(user, "USER"), (sysinfo::System::host_name().ok(), "HOST")];
    for text in [
        &mut run.command,
        &mut run.error,
        &mut run.note,
        &mut run.scenario,
        &mut run.warnings,
        &mut run.runtime_config,
        &mut run.settings,
    ] {
        *text = scrub(text);
    }
    run.scenario_file = without_paths(&run.scenario_file);
    for text in [&mut run.error, &mut run.note, &mut run.warnings] {
        let hide = |piece: &str| {
            let word = piece.trim_end_matches(|c: char| !c.is_alphanumeric());
            let known =
                names.iter().find(|(name, _)| name.as_deref() == Some(word) && !word.is_empty());
            known
                .map_or_else(|| piece.to_owned(), |(_, stand_in)| piece.replacen(word, stand_in, 1))
        };
        *text = text
            .split_inclusive(|c: char| !c.is_alphanumeric() && !"-_.".contains(c))
            .map(hide)
            .collect();
    }
}

/// Scrubs a scenario file's title, its report and its comments. A line of the net itself stays, since
/// an expression such as `"width /heads/2"` can look like a path.
fn without_paths(source: &str) -> String {
    let net = |text: &str| {
        let mut table = text.parse::<toml::Table>().ok()?;
        table.retain(|key, _| !["title", "reported"].contains(&key));
        Some(table)
    };
    let (original, scrubbed) = (net(source), scrub(source));
    if net(&scrubbed) == original {
        return scrubbed;
    }
    let mut lines = Vec::from_iter(source.split_inclusive('\n').map(str::to_owned));
    for at in 0..lines.len() {
        let line = lines[at].clone();
        let (code, comment) = line.split_at(line.find('#').unwrap_or(line.len()));
        let attempts = [scrub(&line), code.to_owned() + &scrub(comment), line.clone()];
        for attempt in attempts {
            lines[at] = attempt;
            if lines[at] == line || net(&lines.concat()) == original {
                break;
            }
        }
    }
    lines.concat()
}

fn distinct<'a>(records: &'a [Record], column: fn(&'a RunRow) -> &'a String) -> Vec<&'a String> {
    let values = records.iter().map(|record| column(&record.run)).filter(|value| !value.is_empty());
    grouped(values, |value| *value).into_iter().map(|equal| equal[0]).collect()
}

fn describe(
    document: &mut Document,
    records: &[Record],
    series: &[Series],
    history: &[Record],
    advise: Advise,
    depth: Option<usize>,
) {
    let (name, scenario) = (&records[0].run.scenario, scenario_of(&records[0].run));
    let title = scenario.as_ref().map(|scenario| &scenario.title).filter(|title| !title.is_empty());
    document.subheading(title.map_or_else(|| name.clone(), |title| format!("{name}: {title}")));
    distinct(records, |run| &run.note)
        .into_iter()
        .for_each(|note| document.paragraph(format!("Note: {note}")));

    if series.is_empty() {
        let alike = grouped(records.iter().cloned(), |record| {
            (record.run.backend.clone(), record.run.settings.clone())
        });
        if alike.len() > MOST_DETAILED_RUNS {
            document.paragraph(format!(
                "These are the first {MOST_DETAILED_RUNS} of {} sizes and backends.",
                alike.len()
            ));
        }
        for mut runs in alike.into_iter().take(MOST_DETAILED_RUNS) {
            runs.truncate(MOST_DETAILED_RUNS);
            match &scenario {
                Some(scenario) => runs::verdict(document, scenario, &runs, history),
                None => runs::side_by_side(document, "", &runs),
            }
        }
    }
    let detailed = records
        .iter()
        .map(|record| (record, breakdown::stored(record), analysis::diagnosis(&record.run)));
    let detailed = detailed.filter(|(_, found, diagnosed)| found.is_some() || diagnosed.is_some());
    // The repeats of one job hold the same.
    let job = |run: &RunRow| {
        (
            label(run),
            run.settings.clone(),
            run.status.to_string(),
            analysis::is_own_loop(run).then(|| run.run_id.clone()),
        )
    };
    let jobs = grouped(detailed, |(record, ..)| job(&record.run))
        .into_iter()
        .map(|mut repeats| repeats.remove(0));
    for (record, found, diagnosed) in jobs.take(MOST_DETAILED_RUNS) {
        document.subheading(format!("What {} holds", label(&record.run)));
        diagnosed.iter().for_each(|diagnosed| diagnosis::show(document, &record.run, diagnosed));
        let Some(found) = found else { continue };
        breakdown::by_kind(document, &found, Some(record));
        document.picture(charts::by_kind(
            &format!("{name} {}: memory by kind", label(&record.run)),
            &found,
        ));
        let is_pytorch = record.run.backend.parse().is_ok_and(Backend::is_pytorch);
        let show = if is_pytorch { breakdown::causes_on_pytorch } else { breakdown::causes };
        show(document, &crate::analysis::causes::find(&found, Some(record)));
        advise(document, &record.run, &found);
        if !found.layers.is_empty() {
            document.folded("By layer".into(), breakdown::by_layer(&found, depth));
        }
    }
    document.list(series.iter().flat_map(Series::findings).collect());
    series.iter().for_each(|series| sweep::table(document, series));
    charts::sweeps(series).into_iter().for_each(|picture| document.picture(picture));
    if let Some(run) = records.iter().map(|record| &record.run).find(|run| run.status != Status::Ok)
    {
        document.paragraph(format!("The first error: {} ended as {}.", label(run), ending(run)));
        document.code("text", &run.error);
    }
}

/// Of the first run on Burn that failed, or else of the one with the highest peak.
fn program(document: &mut Document, records: &[Record], export: Export) {
    let on_burn = records
        .iter()
        .map(|record| &record.run)
        .filter(|run| !run.backend.parse().is_ok_and(Backend::is_pytorch));
    let telling = on_burn.rev().max_by_key(|run| {
        (
            run.variant == "stock",
            run.status != Status::Ok,
            run.peak_bytes.filter(|_| run.status == Status::Ok),
        )
    });
    let Some((run, files)) = telling.and_then(|run| Some((run, export(run)?))) else { return };
    let name = super::titled(&run.scenario, run);
    if files.iter().map(|(_, text)| text.len()).sum::<usize>() > MOST_PROGRAM_BYTES {
        return document.paragraph(format!(
            "As a program that needs only Burn, {name} is too long for an issue. `burn-repro export` writes it, and `burn-repro shrink` makes it shorter."
        ));
    }
    let features = run.features.split(' ').filter(|name| {
        Some(*name) == run.backend.split(':').next()
            || ["fusion", "autotune"].contains(name) && Backend::kind_of(run) != Some(Kind::BurnCpu)
    });
    let is_unfused = run.backend.parse().is_ok_and(Backend::is_unfused);
    let features =
        Vec::from_iter(features.filter(|name| !(is_unfused && *name == "fusion"))).join(",");
    document.paragraph(format!("This is stock of {name} as a program that needs only Burn. Its last line has the peak and the time."));
    document.files("The program".into(), files);
    document.code(
        "sh",
        format!(
            "cargo run --release{}{features}",
            if features.is_empty() { "" } else { " --features " }
        ),
    );
}

fn reproduce(document: &mut Document, records: &[Record]) {
    for runs in
        grouped(records.iter().filter(|record| !record.run.scenario_file.is_empty()), |record| {
            &record.run.scenario_file
        })
    {
        document.paragraph(format!("Save this as {}:", runs[0].run.scenario));
        document.code("toml", &runs[0].run.scenario_file);
    }
    let commands = distinct(records, |run| &run.command);
    if commands.is_empty() {
        return document.paragraph(
            "These rows come from a training loop measured with burn-meter. Add that loop here.",
        );
    }
    let features = distinct(records, |run| &run.features)
        .first()
        .map(|list| format!(" --features {}", list.replace(' ', ",")));
    let commit = distinct(records, |run| &run.git_commit)
        .first()
        .map(|commit| format!(" at commit {commit}"));
    document.paragraph(format!("In a checkout of burn-repro{}:", commit.unwrap_or_default()));
    let install = format!("cargo install --locked --path runner{}", features.unwrap_or_default());
    document
        .code("sh", commands.into_iter().fold(install, |script, command| script + "\n" + command));
}

fn expectations(records: &[Record], summaries: &[Summary]) -> Vec<String> {
    let mut lines = Vec::new();
    let failed = summaries.iter().filter_map(Summary::failure);
    lines.extend(failed.map(|run| {
        format!(
            "{} finishes its steps.",
            super::titled(&format!("{} {}", run.scenario, label(run)), run)
        )
    }));

    lines.extend(records.iter().filter_map(|record| {
        let ([from, to], run) = (analysis::piling_up(record)?.map(bytes), &record.run);
        Some(format!(
            "{} {} holds about {from} after every step. Here that grows to {to}.",
            super::titled(&run.scenario, run),
            label(run)
        ))
    }));

    let storm = |record: &'_ Record| {
        let (first, later) = first_and_later_launches(record);
        first.zip(later).filter(|(first, later)| first / 10 > *later)
    };
    if let Some((record, (first, later))) =
        records.iter().filter_map(|r| Some((r, storm(r)?))).max_by_key(|(_, counts)| counts.0)
    {
        let has_autotune = record.run.features.contains("autotune");
        lines.push(format!(
            "The first step launches a bounded number of kernels{}. With {} it launches {}, and a later step {}.",
            if has_autotune { ", autotuning included" } else { "" },
            record.run.settings,
            count(first),
            count(later)
        ));
    }
    for rows in grouped(summaries, |summary| (&summary.first().scenario, &summary.first().settings))
    {
        let peaks = || rows.iter().filter_map(|row| Some((row.bytes(|run| run.peak_bytes)?, *row)));
        let Some(((least, best), (most, worst))) =
            peaks().min_by_key(|p| p.0).zip(peaks().max_by_key(|p| p.0))
        else {
            continue;
        };
        if most > least + least / 10 {
            let time = |row: &Summary| {
                row.step().filter(|step| !step.was_busy).map_or_else(String::new, |step| {
                    format!(" and {} a step", milliseconds(step.median))
                })
            };
            let (name, [of_best, of_worst]) = (
                super::titled(&best.first().scenario, best.first()),
                [best, worst].map(|row| label(row.first())),
            );
            lines.push(format!(
                "{name} needs about what {of_best} does, {}{}; {of_worst} takes {}{}.",
                bytes(least),
                time(best),
                bytes(most),
                time(worst)
            ));
        }
    }
    if lines.is_empty() {
        let sizes = grouped(
            summaries.iter().map(|row| super::titled(&row.first().scenario, row.first())),
            String::clone,
        );
        let sizes = some_of(&Vec::from_iter(sizes.iter().map(|equal| &equal[0])));
        lines.push(format!("Nothing in these runs of {sizes} failed or stands out against the others; say here what you expected."));
    }
    lines
}

fn environment(document: &mut Document, records: &[Record]) {
    let mut table = Table::new(&[
        "backend",
        "framework",
        "features",
        "device",
        "driver",
        "host",
        "dtype",
        "configuration",
        "memory from",
        "burn-repro",
    ]);
    let row = |Record { run, .. }: &Record| {
        let threads =
            run.threads.map_or_else(String::new, |threads| format!(", {threads} threads"));
        let (host, tool) = (
            format!("{}, {}{threads}", run.os, run.cpu),
            format!("{} {}", run.tool_version, run.git_commit),
        );
        let cells = [
            &run.backend,
            &run.framework_version,
            &run.features,
            &run.device,
            &run.driver,
            &host,
            &run.dtype,
            &run.runtime_config,
            &run.memory_source,
            &tool,
        ];
        cells.map(String::clone).to_vec()
    };
    table.rows = grouped(records.iter().map(row), Vec::clone)
        .into_iter()
        .map(|mut equal| equal.remove(0))
        .collect();
    document.subheading("Environment");
    document.table(table);
}

fn phases(document: &mut Document, records: &[Record]) {
    let name = |Record { run, .. }: &Record| {
        super::titled(&format!("{} {}", run.scenario, label(run)), run)
    };
    let jobs =
        grouped(records.iter().filter(|record| !record.phases.is_empty()), |record| name(record));
    if !jobs.is_empty() {
        document.subheading("Phases");
    }
    for repeats in jobs.iter().take(MOST_DETAILED_RUNS) {
        let record =
            repeats.iter().find(|record| record.run.status != Status::Ok).unwrap_or(&repeats[0]);
        document.picture(charts::timeline(&name(record), record));
        document
            .folded(format!("{}, run {}", name(record), record.run.run_id), runs::phases(record));
    }
    if jobs.len() > MOST_DETAILED_RUNS {
        document.paragraph(format!("{} more are in phases.csv.", jobs.len() - MOST_DETAILED_RUNS));
    }
}
