//! The search: each generation replaces the population by deeper candidates and trains each once.

use crate::stock::Candidate;
use crate::{Batch, FRESH, KEPT, SHRINKING};
use burn::prelude::*;
use burn_meter::Phase;
use burn_repro_model::{Optimizer, Rule, Session, Settings};

const VALIDATION_BATCH: usize = 16;

/// The number of blocks in each generation.
pub fn generations(variant: &str, settings: &Settings) -> Vec<usize> {
    let (from, to) = (settings.get("from"), settings.get("to"));
    match variant {
        _ if variant == FRESH.name => vec![to],
        _ if variant == SHRINKING.name => (from..=to).rev().collect(),
        _ => (from..=to).collect(),
    }
}

pub fn run(session: &Session) {
    let (job, size) = (session.job, session.size("population"));
    let (batch, validation) = session.phase(Phase::Setup, || {
        let validation = (job.variant == KEPT.name)
            .then(|| crate::images(session, "validation", VALIDATION_BATCH));
        (Batch::new(session), validation)
    });
    let mut population: Vec<(Candidate, Optimizer)> = Vec::new();
    let mut kept_outputs: Vec<Tensor<2>> = Vec::new();

    let mut generations = generations(&job.variant, &job.settings);
    if validation.is_none() {
        generations = session.independent_rounds(generations);
    }
    for blocks in generations {
        let select = |index: usize| session.about(format!("blocks{blocks}.candidate{index}."));
        session.step(|| {
            session.phase(Phase::Setup, || {
                if job.is_lean() {
                    population.clear();
                }
                let new = |index| {
                    select(index);
                    (
                        session.adopt(Candidate::new(blocks, &session.device)),
                        session.optimizer(Rule::Adam),
                    )
                };
                population = (0..size).map(new).collect();
            });

            let forward = |index, candidate: &Candidate| {
                select(index);
                session.forward(|| batch.loss(candidate, job.is_lean()))
            };
            // Every variant but lean has all the graphs alive at once.
            let ahead = population.iter().enumerate().take(if job.is_lean() { 0 } else { size });
            let mut losses = ahead
                .map(|(index, (candidate, _))| forward(index, candidate))
                .collect::<Vec<_>>()
                .into_iter();
            let train = |(index, (candidate, mut optimizer)): (usize, (Candidate, Optimizer))| {
                let loss = losses.next().unwrap_or_else(|| forward(index, &candidate));
                select(index);
                let gradients = session.backward(loss, &candidate);
                (session.update(&mut optimizer, candidate, gradients), optimizer)
            };
            population =
                std::mem::take(&mut population).into_iter().enumerate().map(train).collect();

            if let Some(images) = &validation {
                // Part of closing the generation, so that its last row shows what stays.
                let outputs = population.iter().map(|(candidate, _)| {
                    session.with_its_graph(candidate.forward(images.clone()))
                });
                session.phase(Phase::Optimizer, || kept_outputs.extend(outputs));
            }
        });
    }
    session.finish(Rule::Adam, (population, kept_outputs, batch, validation));
}
