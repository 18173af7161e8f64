//! What an op is given to write its line of Rust and its line of Python.
//!
//! A line is one expression, written as a template that the `codegen` crate fills in:
//!
//! | in a template | stands for |
//! | --- | --- |
//! | `$0`, `$1`, … | the inputs; in Rust each may come only once |
//! | `$m` | the op's module |
//! | a [`Size`], through `{}` or `{:?}` | its value, or its formula where the program has constants for its names |
//! | what [`Rust::setter`] gives | a config's setter, which is left out if it sets the default |
//!
//! In Rust, whatever comes from Burn or `burn-lean` has its whole path, which later becomes a `use`.

use crate::size::Size;
use crate::types::{Element, Type};
use std::fmt::Debug;

pub struct Rust<'a> {
    /// For each set of input shapes, the types of the node's inputs and then of its first output.
    types: Vec<Vec<&'a Type>>,
    /// The `DType` that it computes in, under mixed precision.
    half: Option<&'a str>,
    /// The constructor of the weights that it shares with an earlier node.
    shared: Option<&'a str>,
    /// The type and the constructor of its module.
    pub field: Option<(String, String)>,
    pub helpers: Vec<&'static str>,
    /// Whether the net is in half precision, and the op is a part of a constant that is computed in `f32`.
    pub is_exact: bool,
    /// Set if the line is to use `burn-lean`.
    pub lean: Option<LeanCall>,
    /// An op that is a [`burn_lean::Projection`] gives the expression for that.
    pub projection: Option<&'static str>,
}

#[derive(Clone, Copy, Default)]
pub struct LeanCall {
    /// The limit on a convolution's workspace.
    pub workspace_kib: Option<usize>,
    /// Whether it is the last op of a recomputed segment.
    pub ends_segment: bool,
}

impl LeanCall {
    /// The call that leaves an op out when its segment runs again.
    pub fn ending(self) -> &'static str {
        if self.ends_segment { ".ending_checkpoint()" } else { "" }
    }
}

impl<'a> Rust<'a> {
    pub fn new(types: Vec<Vec<&'a Type>>, half: Option<&'a str>, shared: Option<&'a str>) -> Self {
        Self {
            types,
            half,
            shared,
            field: None,
            helpers: Vec::new(),
            is_exact: false,
            lean: None,
            projection: None,
        }
    }

    pub fn is_lean(&self) -> bool {
        self.lean.is_some()
    }

    /// `lean` if the line is to use `burn-lean`, and else `stock`.
    pub fn either(&self, stock: String, lean: impl Into<String>) -> String {
        if self.is_lean() { lean.into() } else { stock }
    }

    pub fn input(&self, at: usize) -> &'a [Size] {
        &self.types[0][at].sizes
    }

    pub fn inputs(&self) -> usize {
        self.types[0].len() - 1
    }

    pub fn output(&self) -> &'a [Size] {
        self.input(self.inputs())
    }

    /// What `text` says of the shapes, those of the inputs and then the output's.
    pub fn of_shapes(&self, text: impl Fn(&[&[Size]]) -> String) -> String {
        let dims = |types: &Vec<&'a Type>| Vec::from_iter(types.iter().map(|of| &of.sizes[..]));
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
        match self.types.iter().all(|types| types[at].sizes == types[self.inputs()].sizes) {
            true => format!("${at}"),
            false => format!("{}.expand({})", self.widened(at), self.shape()),
        }
    }

    /// The call that turns new floats into the type that the op computes in.
    pub fn cast(&self) -> String {
        self.half.map_or_else(String::new, |half| format!(".cast({half})"))
    }

    /// [`Self::cast`] for an op that computes in the type of its inputs.
    pub fn cast_like_input(&self) -> String {
        if self.is_exact { ".cast(burn::tensor::FloatDType::F32)".to_owned() } else { self.cast() }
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
        let is_as_asked = self.shared.is_none_or(|shared| shared == init);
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
    pub fn setter<T: Debug>(&self, name: &str, value: T, default: T) -> String {
        format!("$<.with_{name}({value:?})$=.with_{name}({default:?})$>")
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

/// The Python expressions that a node is given.
pub struct Python {
    pub inputs: Vec<String>,
    /// The rank of its first input.
    pub rank: usize,
    /// The shape of its first output.
    pub output: String,
    /// The constructor of a module that has no weights, if the op sets one.
    pub field: Option<String>,
}

impl Python {
    /// Its module, called on its inputs.
    pub fn forward(&self) -> String {
        format!("$m({})", self.inputs.join(", "))
    }
}

pub fn python_bool(flag: bool) -> &'static str {
    if flag { "True" } else { "False" }
}

/// Python has no literal for an infinity.
pub fn python_float(number: f64) -> String {
    if number.is_finite() { format!("{number:?}") } else { format!("float('{number}')") }
}
