//! The calls that make up one forward function, with repeats folded into loops.

use super::language::{Border, Member};
use burn_repro_graph::{Entry, Size, Value};
use std::sync::Arc;

pub struct Step<'a> {
    pub entry: &'a Arc<Entry>,
    /// `$m7` is the weights at place 7, which several nodes share.
    pub code: String,
    pub member: Option<Member>,
    /// The place of its member, if that is shared.
    pub lends: Option<usize>,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// The node after its last.
    pub end: usize,
    pub count: usize,
    /// For each copy, the paths from its member to the modules that have weights.
    pub paths: Vec<Vec<String>>,
    pub segment: Option<Inner<'a>>,
}

/// What a step that is a recomputed segment consists of. That step's `code` is all of theirs.
pub struct Inner<'a> {
    pub steps: Vec<Step<'a>>,
    pub border: Border,
    pub chunk: Option<usize>,
}

impl Step<'_> {
    /// Its count, which follows the entry's `repeat` only if all the copies are in this one step.
    pub fn repeats(&self) -> Size {
        self.entry.repeat.filter(|repeat| repeat.get() == self.count).unwrap_or(self.count.into())
    }
}

/// Joins the copies of an entry where they are alike, and each only hands its result to the next.
pub fn folded<'a>(
    steps: Vec<Step<'a>>,
    rank: impl Fn(Value) -> usize,
    last_uses: &[Option<usize>],
) -> Vec<Step<'a>> {
    let mut all: Vec<Step> = Vec::new();
    for next in steps {
        let continues = |step: &&mut Step| {
            let ([first, others @ ..], &[between], &[output]) =
                (&step.inputs[..], &step.outputs[..], &next.outputs[..])
            else {
                return false;
            };
            Arc::ptr_eq(step.entry, next.entry)
                && step.segment.is_none()
                && next.segment.is_none()
                && step.code == next.code
                && (step.member == next.member || step.lends.is_some() && next.member.is_none())
                && next.lends.is_none()
                && next.inputs.split_first() == Some((&between, others))
                && last_uses[between] < Some(next.end)
                && last_uses[output].is_some()
                && [rank(*first), rank(between)] == [rank(output); 2]
        };
        match all.last_mut().filter(continues) {
            Some(step) => {
                (step.outputs, step.end, step.count) = (next.outputs, next.end, step.count + 1);
                step.paths.extend(next.paths);
            }
            None => all.push(next),
        }
    }
    all
}
