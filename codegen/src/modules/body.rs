//! Turns steps into fields and lines: what each thing is called, and where a tensor is still needed.

use super::language::{Body, Border, Field, Language, Line, Recomputed, Repeat, Takes};
use super::names::{Names, snake};
use super::steps::{Inner, Step};
use crate::template::{Token, tokens};
use burn_repro_graph::{Element, Graph, Value};
use std::collections::{BTreeSet, HashMap};

/// The tensor that goes straight from one line into the next.
const PRESENT: &str = "x";

pub struct Writer<'a> {
    pub graph: &'a Graph,
    pub language: &'a Language,
    pub for_fields: BTreeSet<String>,
    pub for_variables: BTreeSet<String>,
    /// The name and the type of the weights that several nodes share, by their place.
    pub shared: HashMap<usize, (String, String)>,
    pub branches: bool,
}

/// A module's fields, while its lines are written.
struct Members<'a> {
    fields: Vec<Field>,
    names: Names<'a>,
    /// Of the modules that have weights, in order.
    paths: Vec<String>,
    /// The field with the weights at a place that several nodes share.
    lent: HashMap<usize, String>,
}

impl Writer<'_> {
    fn typed(&self, value: Value, name: &str) -> (String, Takes) {
        let of = &self.graph.types[0][value];
        (name.to_owned(), Takes::Tensor(of.dims.len(), of.element))
    }

    /// How often each tensor is read. A result counts as one reading.
    fn readings(steps: &[Step], border: &Border) -> HashMap<Value, usize> {
        let mut readings = HashMap::new();
        for value in steps.iter().flat_map(|step| &step.inputs).chain(&border.outputs) {
            *readings.entry(*value).or_default() += 1;
        }
        readings
    }

    fn variables(
        &self,
        steps: &[Step],
        border: &Border,
        names: &mut Names,
    ) -> HashMap<Value, String> {
        let readings = Self::readings(steps, border);
        let goes_to = |value: &Value, step: usize| {
            readings[value] == 1
                && steps[step..]
                    .iter()
                    .find(|step| !step.code.is_empty())
                    .map_or(&border.outputs, |step| &step.inputs)
                    .contains(value)
        };
        let mut variables = HashMap::new();
        for (at, value) in border.inputs.iter().enumerate() {
            let given =
                self.graph.names.get(value).filter(|_| at > 0 || *value < self.graph.inputs);
            let name = match at == 0 && goes_to(value, 0) {
                true => PRESENT.to_owned(),
                false => names.take(given.map_or("input".to_owned(), |name| snake(name))),
            };
            variables.insert(*value, name);
        }
        for (number, Step { outputs, entry, segment, .. }) in steps.iter().enumerate() {
            for (at, value) in outputs.iter().enumerate() {
                let name = match () {
                    () if !readings.contains_key(value) => "_".to_owned(),
                    () if outputs.len() == 1 && goes_to(value, number + 1) => PRESENT.to_owned(),
                    () if segment.is_some() => names.take(
                        self.graph
                            .names
                            .get(value)
                            .map_or("recomputed".to_owned(), |name| snake(name)),
                    ),
                    () => names.take(snake(entry.names.get(at).unwrap_or(&entry.name))),
                };
                variables.insert(*value, name);
            }
        }
        variables
    }

    /// A module's fields, the paths of those that have weights, and its forward function.
    pub fn write(&self, steps: &[Step], border: &Border) -> (Vec<Field>, Vec<String>, Body) {
        let names = Names::new(&self.for_fields, "_layer");
        let mut members =
            Members { fields: Vec::new(), names, paths: Vec::new(), lent: HashMap::new() };
        let body = self.body(steps, border, "self", &mut members);
        (members.fields, members.paths, body)
    }

    /// Gives the step's member a field, and returns that.
    fn add_field(&self, step: &Step, members: &mut Members) -> Option<Field> {
        let (member, name) = (step.member.clone()?, members.names.take(snake(&step.entry.name)));
        let count = (step.count > 1 && step.lends.is_none()).then_some(step.repeats());
        for (copy, paths) in step.paths.iter().enumerate() {
            let own = if count.is_some() { format!("{name}.{copy}") } else { name.clone() };
            members.paths.extend(
                paths.iter().map(|path| format!("{own}.{path}").trim_end_matches('.').to_owned()),
            );
        }
        members.lent.extend(step.lends.map(|place| (place, name.clone())));
        Some(members.fields.push_mut(Field { name, member, count }).clone())
    }

    /// A tensor that is needed again. As in `run`, it branches only if a later line needs it.
    fn copy(&self, value: Value, variable: &str, outlives_the_line: bool) -> String {
        let of = &self.graph.types[0][value];
        let branches = self.branches && outlives_the_line && of.element == Element::Float;
        match branches && self.graph.branches_at(of.dims.len()) {
            true => format!("burn_lean::layout::branch(&mut {variable})"),
            false => format!("{variable}{}", self.language.copy),
        }
    }

    /// `receiver` is what the function calls the module.
    fn body(&self, steps: &[Step], border: &Border, receiver: &str, members: &mut Members) -> Body {
        let mut names = Names::new(&self.for_variables, "_out");
        let (variables, mut left) =
            (self.variables(steps, border, &mut names), Self::readings(steps, border));
        let typed = |values: &[Value]| {
            Vec::from_iter(values.iter().map(|value| self.typed(*value, &variables[value])))
        };
        let mut body = Body {
            parameters: typed(&border.inputs),
            lines: Vec::new(),
            results: typed(&border.outputs),
        };
        let mut borrowed = HashMap::new();
        for place in &border.borrowed {
            let (name, kind) = &self.shared[place];
            let name = names.take(snake(name));
            body.parameters.push((name.clone(), Takes::Weights(kind.clone())));
            borrowed.insert(*place, name);
        }
        body.parameters.extend(border.context.iter().map(|name| (name.clone(), Takes::Context)));

        for step in steps {
            let mut repeat = (step.count > 1).then_some(Repeat::Times(step.repeats()));
            // Its module, and whether that is a reference already.
            let own = self.add_field(step, members).map(|Field { name, member, count }| {
                let (field, each) = (
                    format!("{receiver}.{name}"),
                    if member.kind.contains("nn") { "layer" } else { "block" },
                );
                if count.is_none() {
                    return (field, false);
                }
                repeat = Some(Repeat::Over(each.to_owned(), field));
                (each.to_owned(), true)
            });
            if step.code.is_empty() {
                continue;
            }
            let mut in_this_line = Self::readings(std::slice::from_ref(step), &Border::default());
            let mut read = |value: Value, may_move: bool| {
                let here = in_this_line.entry(value).or_default();
                *here = here.saturating_sub(1);
                let left = left
                    .entry(value)
                    .and_modify(|left| *left = left.saturating_sub(1))
                    .or_default();
                if *left == 0 && may_move {
                    variables[&value].clone()
                } else {
                    self.copy(value, &variables[&value], *left > *here || !may_move)
                }
            };
            let outputs = Vec::from_iter(step.outputs.iter().map(|value| variables[value].clone()));
            if let Some(Inner { steps, border, chunk }) = &step.segment {
                let recomputed = Recomputed {
                    tensors: border.inputs.iter().map(|value| read(*value, true)).collect(),
                    weights: border.borrowed.iter().map(|place| borrowed[place].clone()).collect(),
                    body: self.body(steps, border, self.language.in_segment, members),
                    chunk: *chunk,
                };
                body.lines.push(Line {
                    outputs,
                    recomputed: Some(recomputed.into()),
                    ..Line::default()
                });
                continue;
            }
            if repeat.is_some() {
                let start = Line::new(outputs.clone(), read(step.inputs[0], true));
                body.lines.extend((start.code != outputs[0]).then_some(start));
            }
            let mut code = String::new();
            for (token, text) in tokens(&step.code) {
                match token {
                    Token::Input(0) if repeat.is_some() => code += &outputs[0],
                    Token::Input(at) => code += &read(step.inputs[at], repeat.is_none()),
                    Token::Module(place) => {
                        let (module, is_reference) =
                            match place.map(|place| (borrowed.get(&place), place)) {
                                Some((Some(variable), _)) => (variable.clone(), true),
                                Some((None, place)) => {
                                    (format!("{receiver}.{}", members.lent[&place]), false)
                                }
                                None => own.clone().expect("a line that names its module has one"),
                            };
                        if is_reference && code.ends_with('&') {
                            code.pop();
                        }
                        code += &module;
                    }
                    _ => code += text,
                }
            }
            // Naming a tensor anew, as `identity` does, needs no line if the name stays.
            if outputs != [&*code] {
                body.lines.push(Line { repeat, ..Line::new(outputs, code) });
            }
            let spent =
                step.inputs.iter().skip(1).filter(|value| step.count > 1 && left[*value] == 0);
            for value in BTreeSet::from_iter(spent) {
                body.lines.push(Line::new(vec!["_".into()], variables[value].clone()));
            }
        }
        body
    }
}
