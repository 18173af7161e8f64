//! What differs between Rust and Python, and the modules that both print.

use burn_repro_graph::{Element, Size, Value};

/// A node as source. In `code`, `$0`, `$1`, … are its inputs and `$m` is its module. With no code it has no line.
#[derive(Clone, Default)]
pub struct NodeSource {
    pub code: String,
    pub member: Option<Member>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub kind: String,
    pub init: String,
}

pub struct Language {
    /// Follows a tensor that is needed again.
    pub copy: &'static str,
    /// Goes before a module that is lent.
    pub borrow: &'static str,
    /// Follows a module that is called.
    pub call: &'static str,
    /// The call that builds a module of this name from these arguments.
    pub construct: fn(&str, Vec<String>) -> String,
    /// The size of a tensor's axis.
    pub axis: fn(&str, usize) -> String,
    /// A tensor's device, if the language's lines name a `device`.
    pub device: Option<fn(&str) -> String>,
    /// What a recomputed segment calls the module that it is in.
    pub in_segment: &'static str,
    /// Separated by spaces.
    pub keywords: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub member: Member,
    /// `Some` makes it a list.
    pub count: Option<Size>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Takes {
    /// Of this rank.
    Tensor(usize, Element),
    Weights(String),
    /// `shapes`, `device`, or a size that follows the input.
    Context,
    /// The last layer and its input of this rank, for a loss that runs that layer.
    Head(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Repeat {
    Times(Size),
    /// A variable, and the list of modules that it runs over.
    Over(String, String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    /// `_` for one that nothing reads. A loop has one, which is also its input.
    pub outputs: Vec<String>,
    pub code: String,
    pub repeat: Option<Repeat>,
    /// It takes the place of `code`.
    pub recomputed: Option<Box<Recomputed>>,
}

impl Line {
    pub fn new(outputs: Vec<String>, code: String) -> Self {
        Self { outputs, code, ..Self::default() }
    }
}

/// A call of a function that runs again in the backward pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Recomputed {
    pub body: Body,
    /// For the body's parameters that are tensors, and for those that are weights.
    pub tensors: Vec<String>,
    pub weights: Vec<String>,
    /// It takes so many tokens at a time.
    pub chunk: Option<usize>,
}

/// A forward function.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Body {
    pub parameters: Vec<(String, Takes)>,
    pub lines: Vec<Line>,
    pub results: Vec<(String, Takes)>,
}

impl Body {
    /// The lines, and the expression that ends them.
    pub fn with_tail(&self) -> (&[Line], String) {
        let names = Vec::from_iter(self.results.iter().map(|(name, _)| name.clone()));
        match self.lines.split_last() {
            Some((last, earlier))
                if last.repeat.is_none()
                    && last.recomputed.is_none()
                    && names.len() == 1
                    && last.outputs == names =>
            {
                (earlier, last.code.clone())
            }
            _ if names.len() > 1 => (&self.lines, format!("({})", names.join(", "))),
            _ => (&self.lines, names.concat()),
        }
    }
}

/// How a use of a block meets what is around it.
#[derive(Clone, Default)]
pub struct Border {
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// Places among the net's weights.
    pub borrowed: Vec<usize>,
    pub context: Vec<String>,
}

pub struct Module {
    pub name: String,
    /// The sizes in which its uses differ.
    pub sizes: Vec<String>,
    /// Each list with its length.
    pub fields: Vec<(Field, Option<String>)>,
    pub body: Body,
    /// Further methods, with their names.
    pub parts: Vec<(String, Body)>,
}
