//! The training loop as Python. It calls a `session`, which either measures it for `run` and `verify`, or is the
//! small one that an exported script carries.

use crate::template::mentions;
use crate::training::{Statement, describe};
use burn_repro_model::{Keep, LoopCode, Mode, Schedule};

pub struct Training {
    pub schedule: Schedule,
    pub code: LoopCode,
    /// The variables that `code.batch` binds.
    pub batch: Vec<String>,
    /// The context managers around the forward pass.
    pub contexts: Vec<String>,
    /// Whether what the loop keeps leaves its graph behind.
    pub detaches: bool,
}

fn under(head: &str, body: &str) -> String {
    format!("{head}\n") + &String::from_iter(body.lines().map(|line| format!("    {line}\n")))
}

impl Training {
    /// Defines `train(session)`.
    pub fn print(&self) -> String {
        let rule =
            self.schedule.optimizer.map_or("None".to_owned(), |rule| format!("{:?}", rule.name()));
        let kept = (self.schedule.keep != Keep::Nothing).then(|| "kept".to_owned());
        let lasting = Vec::from_iter(self.built(false).into_iter().chain(kept));
        let teardown = match lasting.is_empty() {
            true => String::new(),
            false => format!("everything = [{0}]\ndel {0}\n", lasting.join(", ")),
        };
        let finish = format!(
            "session.finish({rule}{})",
            if lasting.is_empty() { "" } else { ", everything" }
        );
        let body =
            [&*self.code.prepare, &self.block(&describe(&self.schedule)), &teardown, &finish]
                .concat();
        under("def train(session: Session) -> None:", &body)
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
        let Self { schedule, code, .. } = self;
        match statement {
            Statement::SetUp(statements) => under("with session.setup():", &self.block(statements)),
            Statement::ReleaseCache => "torch.cuda.empty_cache()".to_owned(),
            Statement::DrawBatch => code.batch.clone(),
            Statement::BuildModel if schedule.mode == Mode::Eval => {
                format!("{}\nmodel.eval()", code.model)
            }
            Statement::BuildModel => code.model.clone(),
            Statement::BuildOptimizer(rule) => {
                let whole_steps =
                    if schedule.accumulate > 1 { ", may_step_early=False" } else { "" };
                format!("optimizer = session.optimizer({:?}, model{whole_steps})", rule.name())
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
                    &(shapes + &under("with session.step():", &body)),
                )
            }
            Statement::MicroBatches(pass) => {
                under(&format!("for _ in range({}):", schedule.accumulate), &self.block(pass))
            }
            Statement::Forward => self.forward(),
            Statement::Backward => "session.backward(losses)".to_owned(),
            Statement::Abandon => "session.abandon(losses)".to_owned(),
            Statement::Update if schedule.optimizer.is_none() => {
                "session.update([], model)".to_owned()
            }
            Statement::Update => "session.update(optimizer, model)".to_owned(),
        }
    }

    /// It is a function, so that its variables are freed within the phase.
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
        under("def forward() -> Tensor:", &(body + "return loss"))
            + "losses = [session.step_forward(forward)]"
    }
}
