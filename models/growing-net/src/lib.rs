//! An architecture search whose networks grow every epoch, and its largest candidate alone.

mod lean;
mod search;
mod stock;
mod verdict;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::*;
use burn_repro_model::{
    Evidence, Job, LoopCode, Model, Program, Remedy, Rule, Schedule, Session, Settings, Training,
    Variant, Verdict,
};
use stock::{CLASSES, Candidate, IMAGE};

const KEPT: Variant = Variant::different(
    "kept",
    "keeps a tracked validation output of every old candidate: a true leak",
);
const SHRINKING: Variant = Variant::different("shrinking", "the biggest generation first");
const FRESH: Variant = Variant::different("fresh", "the last generation alone, in its own process");

const MOST_BLOCKS: u64 = 1000;
const PYTORCH_REFERENCE: &str = include_str!("growing_net.py");

fn images(session: &Session, name: &str, batch: usize) -> Tensor<4> {
    session.normal(name, [batch, IMAGE[0], IMAGE[1], IMAGE[2]])
}

struct Batch {
    images: Tensor<4>,
    classes: Tensor<1, Int>,
}

impl Batch {
    fn new(session: &Session) -> Self {
        let size = session.size("batch");
        Self {
            images: images(session, "images", size),
            classes: session.labels("classes", [size], CLASSES),
        }
    }

    fn loss(&self, candidate: &Candidate, is_lean: bool) -> Tensor<1> {
        let forward = if is_lean { Candidate::forward_lean } else { Candidate::forward };
        let loss = CrossEntropyLossConfig::new().init(&self.images.device());
        loss.forward(forward(candidate, self.images.clone()), self.classes.clone())
    }
}

fn check_batch(settings: &Settings) -> Result<(), String> {
    settings.check_tensor(32 * 32 * 32, &["batch"])
}

fn program(job: &Job, model: String, schedule: Schedule, population: Option<usize>) -> Program {
    let size = job.settings.get("batch");
    let batch = format!(
        "let images = {};\nlet classes = {};",
        Program::normal(format!("[{size}, IMAGE[0], IMAGE[1], IMAGE[2]]")),
        Program::labels(format!("[{size}]"), "CLASSES"),
    );
    let code = LoopCode {
        prepare: "let criterion = burn::nn::loss::CrossEntropyLossConfig::new().init(device);"
            .to_owned(),
        batch,
        model,
        forward: "let output = model.forward(images.clone());".to_owned(),
        loss: "let loss = criterion.forward(output, classes.clone());".to_owned(),
    };
    Program::of_stock(include_str!("stock.rs"), Training { schedule, code, population })
}

const LEAN_CHANGES: [&str; 3] = [
    "run each block's conv through `burn_lean::conv`",
    "run each block's norm, pool and relu through `burn_lean::Fused`",
    Remedy::IN_PLACE,
];

pub struct Search;

impl Model for Search {
    fn variants(&self) -> &'static [Variant] {
        &[Variant::STOCK, KEPT, SHRINKING, FRESH, Variant::LEAN]
    }

    fn check(&self, settings: &Settings) -> Result<(), String> {
        settings.check_at_most("to", MOST_BLOCKS, "for one network")?;
        settings.check_at_most("from", settings.get("to") as u64, "as it is beyond `to`")?;
        settings.check_at_most("population", 1000, "for one search")?;
        check_batch(settings)
    }

    fn fixed_steps(&self, variant: &str, settings: &Settings) -> Option<u32> {
        Some(search::generations(variant, settings).len() as u32)
    }

    fn remedy(&self, _: &Job) -> Remedy {
        Remedy::of(&LEAN_CHANGES)
    }

    fn train(&self, session: &Session) {
        search::run(session);
    }

    fn program(&self, job: &Job) -> Option<Program> {
        let model =
            format!("let model = Candidate::new({} + step, device);", job.settings.get("from"));
        let schedule = Schedule { rebuilds_model: true, ..Schedule::usual(job.steps, Rule::Adam) };
        Some(program(job, model, schedule, Some(job.settings.get("population"))))
    }

    fn verdict(&self, evidence: &Evidence) -> Verdict {
        verdict::of_search(evidence)
    }

    fn twin(&self) -> &'static str {
        PYTORCH_REFERENCE
    }
}

pub struct OneCandidate;

impl Model for OneCandidate {
    fn variants(&self) -> &'static [Variant] {
        &[Variant::STOCK, Variant::LEAN]
    }

    fn check(&self, settings: &Settings) -> Result<(), String> {
        settings.check_at_most("blocks", MOST_BLOCKS, "for one network")?;
        check_batch(settings)
    }

    fn remedy(&self, _: &Job) -> Remedy {
        Remedy::of(&LEAN_CHANGES)
    }

    fn train(&self, session: &Session) {
        let build =
            || (Candidate::new(session.size("blocks"), &session.device), Batch::new(session));
        session.train(Rule::Adam, build, |candidate, batch| {
            batch.loss(candidate, session.job.is_lean())
        });
    }

    fn program(&self, job: &Job) -> Option<Program> {
        let model =
            format!("let mut model = Candidate::new({}, device);", job.settings.get("blocks"));
        Some(program(job, model, Schedule::usual(job.steps, Rule::Adam), None))
    }

    fn verdict(&self, evidence: &Evidence) -> Verdict {
        verdict::of_candidate(evidence)
    }

    fn twin(&self) -> &'static str {
        PYTORCH_REFERENCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use burn_repro_model::testing::{assert_loss_falls, train};

    #[test]
    fn has_the_chosen_parameters_and_learns() {
        assert_eq!(train(&OneCandidate, "stock", "batch=2 blocks=15", 1).params, Some(3_733_322));
        assert_loss_falls(&OneCandidate, "batch=4 blocks=5", 10, 0.7);
    }

    #[test]
    fn a_step_is_a_generation_and_params_are_the_largest_candidates() {
        let run = train(&Search, "shrinking", "batch=2 population=2 from=13 to=15", 3);
        assert_eq!((run.steps_done, run.params), (Some(3), Some(3_733_322)));
    }
}
