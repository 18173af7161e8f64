//! A scenario file's net before it is text.

use burn_ir::TensorId;

/// A key's value.
#[derive(Clone, Debug, PartialEq)]
pub enum Key {
    /// The key has its default.
    Omitted,
    Flag(bool),
    Whole(i64),
    Real(f64),
    /// A choice, or an expression of the sizes.
    Text(String),
    List(Vec<Key>),
    /// Ways to say the same thing. The file gets the first that no size changes, or else the first's formula.
    AnyOf(Vec<Key>),
}

impl From<bool> for Key {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<usize> for Key {
    fn from(number: usize) -> Self {
        Self::Whole(number as i64)
    }
}

impl From<f64> for Key {
    fn from(number: f64) -> Self {
        Self::Real(number)
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<&[usize]> for Key {
    fn from(numbers: &[usize]) -> Self {
        Self::List(numbers.iter().copied().map(Self::from).collect())
    }
}

impl Key {
    /// Leaves the key out if it has this value.
    pub fn unless(value: impl Into<Self>, default: impl Into<Self>) -> Self {
        Some(value.into()).filter(|own| *own != default.into()).unwrap_or(Self::Omitted)
    }

    /// One number if all axes have the same.
    pub fn per_axis(numbers: &[usize]) -> Self {
        match numbers {
            [first, others @ ..] if others.iter().all(|other| other == first) => (*first).into(),
            _ => numbers.into(),
        }
    }
}

pub type Keys = Vec<(&'static str, Key)>;

/// A tensor of the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Data(usize),
    Layer(usize),
    /// The second result of an LSTM.
    CellOf(usize),
}

impl Source {
    pub fn layer(self) -> Option<usize> {
        if let Self::Layer(at) | Self::CellOf(at) = self { Some(at) } else { None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Layer {
    pub op: &'static str,
    pub keys: Keys,
    /// By key: `from`, `with`, `weights` and the others whose values are names.
    pub reads: Vec<(&'static str, Vec<Source>)>,
    /// The weights that are its own, each as its field in the file's module and its place among the run's weights.
    pub weights: Vec<(String, usize)>,
    /// The model's module that it is in.
    pub path: Option<String>,
    pub name: String,
    /// At these sizes it passes its input on unchanged.
    pub is_idle: bool,
}

impl Layer {
    pub fn sources(&self) -> impl Iterator<Item = Source> {
        self.reads.iter().flat_map(|(_, sources)| sources).copied()
    }
}

/// What a tensor of the file stands for in the trace.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub tensors: Vec<TensorId>,
    /// The trace's flags are true where the file's are false.
    pub is_inverted: bool,
}

/// The file's input, or an entry of its `[data]`.
#[derive(Clone, Debug)]
pub struct Data {
    pub name: String,
    pub dims: Vec<usize>,
    /// How it is drawn.
    pub keys: Keys,
    pub binding: Binding,
}

impl Data {
    pub fn elements(&self) -> usize {
        self.dims.iter().product()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Draft {
    /// The first is the file's `input`.
    pub data: Vec<Data>,
    pub layers: Vec<Layer>,
    /// The keys at the top of the file.
    pub top: Keys,
    /// Numbers that may follow a size, each with the most that the model allows.
    pub limits: Vec<[Key; 2]>,
    pub notes: Vec<String>,
    pub output_dims: Vec<usize>,
    pub output: Option<TensorId>,
    pub targets: Option<TensorId>,
    pub class_weights: Option<TensorId>,
}

impl Draft {
    /// Keeps the layers for which `is_kept` is true. A reader of another reads that one's input instead.
    pub fn retain_layers(&mut self, is_kept: &[bool]) {
        let (mut moved, mut kept) = (Vec::<Option<Source>>::new(), Vec::new());
        for (mut layer, is_kept) in std::mem::take(&mut self.layers).into_iter().zip(is_kept) {
            for source in layer.reads.iter_mut().flat_map(|(_, sources)| sources) {
                *source = match (*source, source.layer().and_then(|at| moved[at])) {
                    (Source::CellOf(_), Some(Source::Layer(at))) => Source::CellOf(at),
                    (own, new) => new.unwrap_or(own),
                };
            }
            moved.push(if *is_kept {
                Some(Source::Layer(kept.len()))
            } else {
                layer.sources().next()
            });
            kept.extend(is_kept.then_some(layer));
        }
        self.layers = kept;
    }
}
