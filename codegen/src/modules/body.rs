//! Turns steps into fields and lines: what each thing is called, and where a tensor is still needed.

use super::language::{Body, Border, Field, Language, Line, Repeat, Takes};
use super::names::{Names, snake};
use super::steps::Step;
use crate::template::{Token, tokens};
use burn_repro_graph::{Graph, Value};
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
                && steps.get(step).map_or(&border.outputs, |step| &step.inputs).contains(value)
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
        for (number, Step { outputs, entry, .. }) in steps.iter().enumerate() {
            for (at, value) in outputs.iter().enumerate() {
                let name = match () {
                    () if !readings.contains_key(value) => "_".to_owned(),
                    () if outputs.len() == 1 && goes_to(value, number + 1) => PRESENT.to_owned(),
                    () => names.take(snake(entry.names.get(at).unwrap_or(&entry.name))),
                };
                variables.insert(*value, name);
            }
        }
        variables
    }

    pub fn write(&self, steps: &[Step], border: &Border) -> (Vec<Field>, Body) {
        let (mut names, mut field_names) =
            (Names::new(&self.for_variables, "_out"), Names::new(&self.for_fields, "_layer"));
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
        // Each module, and whether it is a reference already.
        let mut modules: HashMap<Option<usize>, (String, bool)> = HashMap::new();
        for place in &border.borrowed {
            let (name, kind) = &self.shared[place];
            let name = names.take(snake(name));
            body.parameters.push((name.clone(), Takes::Weights(kind.clone())));
            modules.insert(Some(*place), (name, true));
        }
        body.parameters
            .extend(border.context.iter().map(|name| ((*name).to_owned(), Takes::Context)));

        let mut fields = Vec::new();
        for step in steps {
            let mut repeat = (step.count > 1).then_some(Repeat::Times(step.repeats()));
            if let Some(member) = &step.member {
                let name = field_names.take(snake(&step.entry.name));
                let count = (step.count > 1 && step.lends.is_none()).then_some(step.repeats());
                let mut module = (format!("self.{name}"), false);
                if count.is_some() {
                    let each =
                        if member.kind.contains("nn") { "layer" } else { "block" }.to_owned();
                    (repeat, module) =
                        (Some(Repeat::Over(each.clone(), name.clone())), (each, true));
                }
                modules.insert(step.lends, module);
                fields.push(Field { name, member: member.clone(), count });
            }
            let mut read = |value: Value, may_move: bool| {
                let left = left
                    .entry(value)
                    .and_modify(|left| *left = left.saturating_sub(1))
                    .or_default();
                let copy = if *left == 0 && may_move { "" } else { self.language.copy };
                format!("{}{copy}", variables[&value])
            };
            let outputs = Vec::from_iter(step.outputs.iter().map(|value| variables[value].clone()));
            if repeat.is_some() {
                let code = read(step.inputs[0], true);
                let start = Line { outputs: outputs.clone(), code, repeat: None };
                body.lines.extend((start.code != outputs[0]).then_some(start));
            }
            let mut code = String::new();
            for (token, text) in tokens(&step.code) {
                match token {
                    Token::Input(0) if repeat.is_some() => code += &outputs[0],
                    Token::Input(at) => code += &read(step.inputs[at], repeat.is_none()),
                    Token::Module(place) => {
                        let (module, is_reference) = &modules[&place];
                        if *is_reference && code.ends_with('&') {
                            code.pop();
                        }
                        code += module;
                    }
                    _ => code += text,
                }
            }
            // Naming a tensor anew, as `identity` does, needs no line if the name stays.
            if outputs != [&*code] {
                body.lines.push(Line { outputs, code, repeat });
            }
            let spent =
                step.inputs.iter().skip(1).filter(|value| step.count > 1 && left[*value] == 0);
            for value in BTreeSet::from_iter(spent) {
                body.lines.push(Line {
                    outputs: vec!["_".into()],
                    code: variables[value].clone(),
                    repeat: None,
                });
            }
        }
        (fields, body)
    }
}
