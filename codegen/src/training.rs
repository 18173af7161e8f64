//! The one description of a training loop, which each language prints.

use burn_repro_model::{Keep, Mode, Rule, Schedule};

pub enum Statement {
    /// Statements that build things, and are not part of a pass.
    SetUp(Vec<Statement>),
    ReleaseCache,
    DrawBatch,
    BuildModel,
    BuildOptimizer(Rule),
    /// Makes the list into which each pass puts its output or its loss.
    StartKeeping,
    /// The timed steps. Whatever a step's own statements build is dropped at its end.
    Steps(Vec<Statement>),
    /// Repeats a pass. Where the pass has a backward part, the gradients add up.
    MicroBatches(Vec<Statement>),
    /// Computes the loss, reports it, and keeps what the schedule asks for.
    Forward,
    Backward,
    /// Drops a loss that gets no backward pass.
    Abandon,
    /// Gives the gradients to the optimizer, if there is one.
    Update,
}

pub fn describe(schedule: &Schedule) -> Vec<Statement> {
    use Statement::*;
    let (mut once, mut each_step) =
        (Vec::new(), Vec::from_iter(schedule.releases_cache.then_some(ReleaseCache)));
    if schedule.renews_batch() { &mut each_step } else { &mut once }.push(DrawBatch);
    let model = [BuildModel].into_iter().chain(schedule.optimizer.map(BuildOptimizer));
    if schedule.rebuilds_model { &mut each_step } else { &mut once }.extend(model);

    let trains = schedule.mode == Mode::Train;
    let pass = vec![Forward, if trains { Backward } else { Abandon }];
    let mut step = Vec::from_iter((!each_step.is_empty()).then_some(SetUp(each_step)));
    step.extend(if schedule.accumulate > 1 { vec![MicroBatches(pass)] } else { pass });
    step.extend(trains.then_some(Update));

    let mut all = Vec::from_iter((!once.is_empty()).then_some(SetUp(once)));
    all.extend((schedule.keep != Keep::Nothing).then_some(StartKeeping));
    all.push(Steps(step));
    all
}
