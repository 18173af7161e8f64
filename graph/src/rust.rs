//! What an op is given to write its line of Rust.
//!
//! The line is one expression. In it `$0`, `$1`, … stand for the inputs, each at most once, and `$m`
//! for the op's module. Whatever comes from Burn has its whole path, which later becomes a `use`.

use crate::types::{Element, Type};
use std::fmt::Debug;

pub struct Rust<'a> {
    /// For each set of input shapes, the types of the node's inputs and then of its first output.
    pub(crate) types: Vec<Vec<&'a Type>>,
    /// The `DType` that it computes in, under mixed precision.
    pub(crate) half: Option<&'a str>,
    /// The type and the constructor of its module.
    pub(crate) field: Option<(String, String)>,
    /// The constructor of the weights that it shares with an earlier node.
    pub(crate) borrowed: Option<&'a str>,
    pub(crate) helpers: Vec<&'static str>,
    pub(crate) defaults: Vec<String>,
}

impl<'a> Rust<'a> {
    pub fn input(&self, at: usize) -> &'a [usize] {
        &self.types[0][at].dims
    }

    pub fn inputs(&self) -> usize {
        self.types[0].len() - 1
    }

    pub fn output(&self) -> &'a [usize] {
        self.input(self.inputs())
    }

    /// What `text` says of the shapes, those of the inputs and then the output's.
    pub fn of_shapes(&self, text: impl Fn(&[&[usize]]) -> String) -> String {
        let dims = |types: &Vec<&'a Type>| Vec::from_iter(types.iter().map(|of| &of.dims[..]));
        by_shapes(self.types.iter().map(|types| text(&dims(types))))
    }

    pub fn shape(&self) -> String {
        self.of_shapes(|dims| format!("{:?}", dims[self.inputs()]))
    }

    /// `.unsqueeze()`, if an input has fewer axes.
    pub fn widening(&self, at: usize, rank: usize) -> String {
        if self.input(at).len() < rank { format!(".unsqueeze::<{rank}>()") } else { String::new() }
    }

    /// An input with as many axes as the output.
    pub fn widened(&self, at: usize) -> String {
        format!("${at}{}", self.widening(at, self.output().len()))
    }

    /// An input with the output's shape.
    pub fn whole(&self, at: usize) -> String {
        match self.types.iter().all(|types| types[at].dims == types[self.inputs()].dims) {
            true => format!("${at}"),
            false => format!("{}.expand({})", self.widened(at), self.shape()),
        }
    }

    /// The call that turns new floats into the type that the op computes in.
    pub fn cast(&self) -> String {
        self.half.map_or_else(String::new, |half| format!(".cast({half})"))
    }

    /// An input of any kind, with the calls that make floats, integers and flags into one kind.
    pub fn converted(&self, at: usize, [float, int, flag]: [&str; 3]) -> String {
        let calls = match self.types[0][at].element {
            Element::Float => float,
            Element::Int => int,
            Element::Bool => flag,
        };
        format!("${at}{calls}")
    }

    pub fn floats(&self, at: usize) -> String {
        self.converted(at, ["", ".float()", ".float()"])
    }

    pub fn integers(&self, at: usize) -> String {
        self.converted(at, [".round().int()", "", ".int()"])
    }

    /// Gives the op a module. False if it shares one that was built otherwise.
    pub fn module(&mut self, kind: impl Into<String>, init: String) -> bool {
        let is_as_asked = self.borrowed.is_none_or(|borrowed| borrowed == init);
        self.field = Some((kind.into(), init));
        is_as_asked
    }

    /// A module of `burn::nn` from its config's arguments and setters, called on the first input.
    pub fn layer(&mut self, name: &str, arguments: String, setters: &[String]) -> String {
        let init =
            format!("burn::nn::{name}Config::new({arguments}){}.init(device)", setters.concat());
        self.module(format!("burn::nn::{name}"), init);
        "$m.forward($0)".to_owned()
    }

    /// A config's setter. It is left out unless some use of the block needs it.
    pub fn setter<T: Debug>(&mut self, name: &str, value: T, default: T) -> String {
        let call = |value: T| format!(".with_{name}({value:?})");
        self.defaults.push(call(default));
        call(value)
    }

    /// An item that the line needs.
    pub fn helper(&mut self, source: &'static str) {
        self.helpers.push(source);
    }
}

/// One text for each set of input shapes, as an expression of the set's number, `shapes`.
pub fn by_shapes(texts: impl Iterator<Item = String>) -> String {
    let mut texts = Vec::from_iter(texts);
    match texts.iter().all(|text| *text == texts[0]) {
        true => texts.remove(0),
        false => format!("[{}][shapes]", texts.join(", ")),
    }
}

pub fn rust_float(number: f64) -> String {
    match number {
        f64::INFINITY => "f64::INFINITY".to_owned(),
        f64::NEG_INFINITY => "f64::NEG_INFINITY".to_owned(),
        _ => format!("{number:?}"),
    }
}
