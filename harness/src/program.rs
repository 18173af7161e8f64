//! What `export` needs to write a model's `stock` as a Rust program. The `codegen` crate prints it.

use crate::job::Job;
use crate::optimizer::Rule;
use crate::schedule::Schedule;
use std::fmt::Display;

/// In all its source, a path into Burn may be written whole, and becomes a `use`. Burn's prelude is in scope.
pub struct Program {
    pub model: ModelSource,
    pub training: Training,
    /// The source of `fn is_right(device: &Device) -> bool`, for a program that checks its gradients.
    pub check: Option<String>,
    /// Whether it depends on `burn-lean`, and trains with that crate's optimizer.
    pub is_lean: bool,
    /// The table by which it loads a checkpoint, if it can. `runner/src/export/template/weights.rs` reads it.
    pub tensor_names: Option<String>,
    /// What a user of the program has to know.
    pub notes: Vec<String>,
}

pub enum ModelSource {
    /// A model crate's own file, which may use `burn_meter::layer` and [`max_pool3d`](crate::max_pool3d).
    Handwritten(String),
    /// Items that need only Burn, with no imports yet.
    Generated(String),
}

/// A training loop: what it does, and the statements that only the model can supply.
pub struct Training {
    pub schedule: Schedule,
    pub code: LoopCode,
    /// Each step replaces a population of so many models, computes all their losses, and then trains each.
    pub population: Option<usize>,
}

/// Statements in one language. They see the model's public items, and in Rust `device`.
#[derive(Clone, Default)]
pub struct LoopCode {
    /// Runs once, before the rest.
    pub prepare: String,
    /// Binds the inputs and targets.
    pub batch: String,
    /// Binds `model`. A model that is built in each step may use `step`, which counts from 0.
    pub model: String,
    /// Binds `output`, if the loop is to keep that.
    pub forward: String,
    /// Binds `loss`.
    pub loss: String,
}

impl Program {
    /// From a crate's own file of its model.
    pub fn of_stock(source: &str, training: Training) -> Self {
        Self {
            model: ModelSource::Handwritten(source.to_owned()),
            training,
            check: None,
            is_lean: false,
            tensor_names: None,
            notes: Vec::new(),
        }
    }

    /// The loop of [`Session::train`](crate::Session::train). `setup` binds `mut model` and the
    /// batch, and `forward` binds `loss`.
    pub fn usual_loop(job: &Job, rule: Rule, setup: &str, forward: &str) -> Training {
        let code =
            LoopCode { prepare: setup.to_owned(), loss: forward.to_owned(), ..Default::default() };
        Training { schedule: Schedule::usual(job.steps, rule), code, population: None }
    }

    /// An expression for standard normal values of a shape.
    pub fn normal(shape: impl Display) -> String {
        format!("Tensor::random({shape}, burn::tensor::Distribution::Normal(0.0, 1.0), device)")
    }

    /// An expression for labels below `classes`, which is an expression of type `usize`.
    pub fn labels(shape: impl Display, classes: impl Display) -> String {
        let bound = match classes.to_string() {
            number if number.parse::<u64>().is_ok() => format!("{number}.0"),
            name if name.chars().all(|c| c.is_alphanumeric() || c == '_') => {
                format!("{name} as f64")
            }
            expression => format!("({expression}) as f64"),
        };
        Self::uniform(shape, "0.0", bound)
    }

    /// An expression for uniform values between two expressions of type `f64`.
    pub fn uniform(shape: impl Display, least: impl Display, most: impl Display) -> String {
        format!(
            "Tensor::random({shape}, burn::tensor::Distribution::Uniform({least}, {most}), device)"
        )
    }
}
