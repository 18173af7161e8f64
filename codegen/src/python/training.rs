//! The training loop as Python.

use super::runtime::{Runtime, under};
use crate::template::mentions;
use crate::training::{Statement, describe};
use burn_repro_model::{Keep, LoopCode, Mode, Schedule};

pub struct Training<'a> {
    pub runtime: &'a dyn Runtime,
    pub schedule: Schedule,
    pub code: LoopCode,
    /// The variables that `code.batch` binds.
    pub batch: Vec<String>,
    /// The context managers around the forward pass.
    pub contexts: Vec<String>,
    /// Whether what the loop keeps leaves its graph behind.
    pub detaches: bool,
}

impl Training<'_> {
    /// Defines `train`.
    pub fn print(&self) -> String {
        let kept = (self.schedule.keep != Keep::Nothing).then(|| "kept".to_owned());
        let lasting = Vec::from_iter(self.built(false).into_iter().chain(kept));
        let body = self.code.prepare.clone() + &self.block(&describe(&self.schedule));
        self.runtime.train(&body, self.schedule.optimizer, &lasting)
    }

    /// The variables that each step builds anew, or else those that are built once.
    fn built(&self, in_each_step: bool) -> Vec<String> {
        let batch =
            self.batch.iter().filter(|_| self.schedule.renews_batch() == in_each_step).cloned();
        let learner = ["model"].into_iter().chain(self.schedule.optimizer.map(|_| "optimizer"));
        batch
            .chain(
                learner.filter(|_| self.schedule.rebuilds_model == in_each_step).map(str::to_owned),
            )
            .collect()
    }

    fn block(&self, statements: &[Statement]) -> String {
        statements
            .iter()
            .map(|statement| format!("{}\n", self.statement(statement).trim_end()))
            .collect()
    }

    fn statement(&self, statement: &Statement) -> String {
        let Self { runtime, schedule, code, .. } = self;
        match statement {
            Statement::SetUp(statements) => runtime.set_up(&self.block(statements)),
            Statement::ReleaseCache => "torch.cuda.empty_cache()".to_owned(),
            Statement::DrawBatch => code.batch.clone(),
            Statement::BuildModel if schedule.mode == Mode::Eval => {
                format!("{}\nmodel.eval()", code.model)
            }
            Statement::BuildModel => code.model.clone(),
            Statement::BuildOptimizer(rule) => {
                format!("optimizer = {}", runtime.optimizer(*rule, schedule.accumulate > 1))
            }
            Statement::StartKeeping => "kept = []".to_owned(),
            Statement::Steps(statements) => {
                let (mut body, spent) = (self.block(statements), self.built(true));
                if !spent.is_empty() {
                    body += &format!("del {}", spent.join(", "));
                }
                let (counter, shapes) = match mentions(&body, "shapes") {
                    true => ("step", format!("shapes = step % {}\n", schedule.input_shapes)),
                    false => ("_", String::new()),
                };
                under(
                    &format!("for {counter} in range({}):", schedule.steps),
                    &(shapes + &runtime.step(&body)),
                )
            }
            Statement::MicroBatches(pass) => {
                under(&format!("for _ in range({}):", schedule.accumulate), &self.block(pass))
            }
            Statement::Forward => self.forward(),
            Statement::Backward => runtime.backward().to_owned(),
            Statement::Abandon if code.loss.is_empty() => String::new(),
            Statement::Abandon => runtime.abandon().to_owned(),
            Statement::Update => runtime.update(schedule.optimizer.is_some()).to_owned(),
        }
    }

    fn forward(&self) -> String {
        let mut body = format!("{}\n{}\n", self.code.forward, self.code.loss);
        if !self.contexts.is_empty() {
            body = under(&format!("with {}:", self.contexts.join(", ")), &body);
        }
        let detached = if self.detaches { ".detach()" } else { "" };
        body += &match self.schedule.keep {
            Keep::Nothing => String::new(),
            Keep::Outputs => format!("kept.append(output{detached})\n"),
            Keep::Losses => format!("kept.append(loss{detached})\n"),
        };
        if self.code.loss.is_empty() {
            self.runtime.infer(&body)
        } else {
            self.runtime.forward(&body)
        }
    }
}
