//! The training loop as Rust.

use crate::template::mentions;
use crate::training::{Statement, describe};
use burn_repro_model::{Keep, LEARNING_RATE, Mode, Program, Rule, Training};

const PRINT_LOSS: &str = r#"println!("loss={}", loss.clone().into_scalar::<f32>());"#;
const PRINT_SHAPE: &str = r#"println!("output={:?}", output.dims());"#;
const GRADIENTS: &str = "burn::optim::GradientsParams::from_grads(loss.backward(), &model)";

/// Defines `fn train(device: &Device, meter: &mut Meter)`, which also takes the weights' `file` if the program loads one.
pub fn print(Program { training, is_lean, tensor_names, .. }: &Program) -> String {
    let (mut code, mut file) = (training.code.clone(), "");
    if let Some((binding, model)) =
        training.code.model.split_once(" = ").filter(|_| tensor_names.is_some())
    {
        let or_refuse = "unwrap_or_else(|e| meter::refuse(&e))";
        (code.model, file) = (
            format!(
                "{binding} = file.into_iter().try_fold({}, weights::load).{or_refuse};",
                model.trim_end_matches(';')
            ),
            ", file: Option<&str>",
        );
    }
    let training = &Training { code, ..*training };
    let body = Printer(training, *is_lean).block(&describe(&training.schedule));
    format!(
        "fn train(device: &Device, meter: &mut Meter{file}) {{\n{}}}\n",
        lines([&training.code.prepare, &body])
    )
}

/// Those that are not empty, each with one line break.
fn lines<const N: usize>(parts: [&str; N]) -> String {
    parts
        .iter()
        .map(|part| part.trim())
        .filter(|part| !part.is_empty())
        .map(|part| format!("{part}\n"))
        .collect()
}

fn when(holds: bool, line: &str) -> &str {
    if holds { line } else { "" }
}

/// The loop, and whether it is `lean`'s.
struct Printer<'a>(&'a Training, bool);

impl Printer<'_> {
    fn block(&self, statements: &[Statement]) -> String {
        statements.iter().map(|statement| lines([&self.statement(statement)])).collect()
    }

    fn statement(&self, statement: &Statement) -> String {
        let Training { schedule, code, .. } = self.0;
        let (trains, is_lean) = (schedule.mode == Mode::Train, self.1);
        let keep = |what: Keep, name: &str| match schedule.keep == what {
            true => format!("kept.push({name}.clone(){});", when(is_lean, ".inner()")),
            false => String::new(),
        };
        match statement {
            Statement::SetUp(statements) => self.block(statements),
            Statement::ReleaseCache => "device.memory_cleanup();".to_owned(),
            Statement::DrawBatch => code.batch.clone(),
            Statement::BuildModel => lines([
                &code.model,
                when(schedule.rebuilds_model, "meter.params = 0;"),
                "model.visit(meter);",
                when(schedule.mode == Mode::Eval, "let model = model.valid();"),
                when(schedule.mode == Mode::Forward && is_lean, "let model = model.no_grad();"),
            ]),
            Statement::BuildOptimizer(rule) => format!(
                "let mut optimizer = {};",
                if is_lean { Rule::lean_rust } else { Rule::rust }(*rule)
            ),
            Statement::StartKeeping => "let mut kept = Vec::new();".to_owned(),
            Statement::Steps(statements) => self.steps(statements),
            Statement::MicroBatches(pass) => lines([
                when(trains, "let mut total = burn::optim::GradientsAccumulator::new();"),
                &format!("for _ in 0..{} {{\n{}}}", schedule.accumulate, self.block(pass)),
                when(trains, "let gradients = total.grads();"),
            ]),
            Statement::Forward => lines([
                &code.forward,
                &keep(Keep::Outputs, "output"),
                &code.loss,
                if code.loss.is_empty() { PRINT_SHAPE } else { PRINT_LOSS },
                &keep(Keep::Losses, "loss"),
            ]),
            Statement::Backward if schedule.accumulate > 1 => {
                format!("total.accumulate(&model, {GRADIENTS});")
            }
            Statement::Backward if is_lean && schedule.optimizer.is_some() => {
                "let gradients = optimizer.backward(loss, &model);".to_owned()
            }
            Statement::Backward if is_lean => {
                "let gradients = burn_lean::backward(loss, &model);".to_owned()
            }
            Statement::Backward => format!("let gradients = {GRADIENTS};"),
            // The end of its scope drops it.
            Statement::Abandon => String::new(),
            Statement::Update if schedule.optimizer.is_none() => "drop(gradients);".to_owned(),
            Statement::Update => format!(
                "{} = {};",
                if schedule.rebuilds_model { "let _" } else { "model" },
                update()
            ),
        }
    }

    fn steps(&self, statements: &[Statement]) -> String {
        let Training { schedule, population, .. } = self.0;
        let mut body =
            population.map_or_else(|| self.block(statements), |size| self.generation(size));
        if mentions(&body, "shapes") {
            body = format!("let shapes = step % {};\n{body}", schedule.input_shapes);
        }
        let counter = if mentions(&body, "step") { "step" } else { "_" };
        lines([
            when(population.is_some(), "let mut population = Vec::new();"),
            &format!(
                "for {counter} in 0..{} {{\nlet started = Instant::now();\n{body}meter.end_step(started, device);\n}}",
                schedule.steps
            ),
        ])
    }

    /// One step of a search, which has all its models' graphs alive at once.
    fn generation(&self, size: usize) -> String {
        let optimizer = self.0.schedule.optimizer.expect("a search trains its models").rust();
        format!(
            "let new = |_| {{\n{}(model, {optimizer})\n}};
            // The old generation goes only once the new one is there.
            drop(std::mem::replace(&mut population, (0..{size}).map(new).collect()));
            let losses = Vec::from_iter(population.iter().map(|(model, _)| {{\n{}loss\n}}));
            for ((model, mut optimizer), loss) in std::mem::take(&mut population).into_iter().zip(losses) {{
                {}population.push(({}, optimizer));
            }}\n",
            self.block(&[Statement::BuildModel]),
            self.block(&[Statement::Forward]),
            self.block(&[Statement::Backward]),
            update(),
        )
    }
}

fn update() -> String {
    format!("optimizer.step({LEARNING_RATE:?}, model, gradients)")
}
