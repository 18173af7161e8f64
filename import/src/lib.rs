//! Turns a trace from `burn_meter::capture` into a scenario file.
//!
//! The trace has the model at several sizes. Each of those runs becomes a graph, in which `recognize` puts Burn's
//! composite ops together again. `lower` makes a draft of layers from the graph. `unify` compares the drafts to find
//! each number's formula, `fold` finds the blocks that repeat, and `text` writes the file.

mod draft;
mod fold;
mod formula;
mod graph;
mod lower;
mod names;
mod pattern;
mod recognize;
mod replay;
mod text;
mod unify;

pub use replay::{Original, Tensors};

use burn_meter::captured::Trace;
use graph::Graph;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Each entry is an op and its module.
    #[error("the model uses what a scenario file cannot express:\n  {}", .0.join("\n  "))]
    Unsupported(Vec<String>),
    #[error("the model has no input tensor")]
    NoInput,
}

pub struct Imported<'a> {
    pub text: String,
    /// Where the file departs from the model.
    pub notes: Vec<String>,
    /// What the file must give at each of the sizes that were captured.
    pub expected: Vec<Expected>,
    pub original: Original<'a>,
}

pub struct Expected {
    pub sizes: Vec<(String, u64)>,
    pub output: Vec<usize>,
    /// The number of trainable values.
    pub params: u64,
}

/// `optimizer` is the file's key, since a trace has none.
pub fn import<'a>(trace: &'a Trace, optimizer: &str) -> Result<Imported<'a>, Error> {
    let fixed_shapes = graph::shapes_of_leaves_in_every_run(&trace.runs);
    let draft_of = |run| {
        let mut graph = Graph::new(run, &trace.runs[0], &fixed_shapes);
        recognize::composite_ops(&mut graph);
        lower::draft(&mut graph)
    };
    let first = draft_of(&trace.runs[0])?;
    let others = trace.runs[1..].iter().map(|run| draft_of(run).ok());
    let drafts = Vec::from_iter([Some(first)].into_iter().chain(others));
    let unified = unify::unify(trace, &drafts);

    let used =
        || unified.runs.iter().filter_map(|at| Some((&trace.runs[*at], drafts[*at].as_ref()?)));
    let sizes_of = |run: &burn_meter::captured::Run| {
        Vec::from_iter(unified.sizes.iter().map(|at| (trace.sizes[*at].0.clone(), run.sizes[*at])))
    };
    let expected = used().map(|(run, draft)| Expected {
        sizes: sizes_of(run),
        output: draft.output_dims.clone(),
        params: run
            .weights
            .iter()
            .filter(|own| own.is_trainable)
            .map(|own| own.dims.iter().product::<usize>() as u64)
            .sum(),
    });
    let cost = |(run, draft): &(&burn_meter::captured::Run, &draft::Draft)| {
        (!run.has_backward, draft.data.iter().map(draft::Data::elements).sum::<usize>())
    };
    let (cheapest, its_draft) = used().min_by_key(cost).expect("the first run is always used");
    let original = Original::new(cheapest, its_draft, sizes_of(cheapest));

    let (expected, mut draft) = (expected.collect(), unified.draft);
    names::give_names(&mut draft);
    let defaults = Vec::from_iter(unified.sizes.iter().map(|at| trace.sizes[*at].clone()));
    let text = text::write(&draft, &trace.model, optimizer, &defaults);
    Ok(Imported { text, notes: draft.notes, expected, original })
}
