use crate::Exit;
use crate::cli::{HuntArgs, RandomNetArgs};
use crate::hunt::{Finding, Hunt, State, nets};
use crate::views::{self, document::Document, print, progress::tell};
use anyhow::Result;
use burn_meter::Status;
use burn_repro_model::{Table, text::count};

pub fn hunt(args: &HuntArgs) -> Result<Exit> {
    let (engine, mut backends) = (super::engine(&args.machine), Vec::new());
    for &choice in &args.backends {
        let backend = engine.resolve(choice, Default::default())?;
        backends.extend((!backends.contains(&backend)).then_some(backend));
    }
    let mut hunt = Hunt::new(args, &engine, backends)?;
    let stop = hunt.run()?;
    if let Some(stop) = &stop {
        let reason = if stop.status == Status::Timeout {
            "--timeout has passed"
        } else {
            "it was interrupted"
        };
        tell(format_args!(
            "The hunt ends early, since {reason}. The same command goes on with it."
        ));
    }
    if args.json {
        let mut object = serde_json::to_value(&hunt.state)?;
        (object["output"], object["finished"]) =
            (args.output.to_string_lossy().into(), stop.is_none().into());
        views::print_json(&object);
    } else {
        print(document(&hunt.state, &args.output.to_string_lossy()).to_terminal());
    }
    // Findings are what a hunt is for, and a time limit is a way to say how much is enough.
    Ok(if stop.is_some_and(|stop| stop.status != Status::Timeout) {
        Exit::Failed
    } else {
        Exit::Measured
    })
}

fn document(State { tried, unusable, findings, .. }: &State, output: &str) -> Document {
    let (mut document, mut table) =
        (Document::default(), Table::new(&["folder", "nets", "known", "finding"]));
    for Finding { folder, seeds, known, summary, .. } in findings {
        let is_known = if known.is_some() { "known" } else { "new" };
        table.rows.push(vec![
            folder.clone(),
            count(seeds.len() as u64),
            is_known.to_owned(),
            summary.clone(),
        ]);
    }
    if !findings.is_empty() {
        document.table(table);
    }
    document.paragraph(format!(
        "Nets tried: {}, of which {} could show nothing. Findings: {}, of which {} are new. They are in {output}.",
        count((*tried).into()),
        count((*unusable).into()),
        findings.len(),
        findings.iter().filter(|finding| finding.known.is_none()).count(),
    ));
    document
}

pub fn random_net(args: &RandomNetArgs) -> Exit {
    let make = if args.convolution { nets::one_convolution } else { nets::for_survey };
    print(make(args.seed, args.elements as usize).trim_end());
    Exit::Measured
}
