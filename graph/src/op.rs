//! What an op is. Each file in `ops/` implements [`Op`] and submits its [`Kind`]s.

use crate::error::Error;
use crate::keys::Keys;
use crate::size::Size;
use crate::source::{Python, Rust};
use crate::tensor::{Any, Floats};
use crate::types::{Element, Shape, Type, checked, constants};
use crate::weights::Weights;
use burn::module::Module;
use burn::tensor::Device;
use std::fmt::Debug;
use std::sync::Arc;

/// Only `needs_lean_form` and `tuned` have defaults, so an op that lacks a piece does not compile.
pub trait Op: Debug + Send + Sync {
    /// The types of its results, or why these inputs have none.
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error>;

    /// For inputs that [`Op::outputs`] has accepted.
    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec>;

    fn traits(&self) -> Traits;

    /// As a Burn user would write it.
    fn stock(&self, call: Call) -> Vec<Any>;

    /// For a first input of this rank.
    fn lean(&self, rank: usize) -> Lean<'_>;

    /// For an op whose lean form is only worth having for some shapes of its first input, or in a
    /// net whose backward pass sums a tensor of four axes over the batch.
    fn needs_lean_form(&self, _input: &[usize], _net_sums_over_batch: bool) -> bool {
        true
    }

    /// One Python expression, as a [template](crate::source).
    fn pytorch(&self, call: &mut Python) -> String;

    /// One Rust expression, as a [template](crate::source). It does what [`Op::stock`] does, or if the call is lean what [`Op::lean`] does.
    fn rust(&self, call: &mut Rust) -> String;

    /// The op as it is fine-tuned, if it is one that `lora` and `quantize` apply to.
    fn tuned(&self, _: Tuning) -> Option<Arc<dyn Op>> {
        None
    }
}

/// A file's `lora` and `quantize`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tuning {
    pub rank: Option<Size>,
    pub bits: Option<usize>,
}

/// A way to write an op in a file.
pub struct Kind {
    /// Its name and then its other spellings, separated by spaces.
    pub names: &'static str,
    pub parse: fn(&mut Layer) -> Arc<dyn Op>,
}

inventory::collect!(Kind);

/// Each op's own name, without its other spellings.
pub fn op_names() -> impl Iterator<Item = &'static str> {
    inventory::iter::<Kind>.into_iter().filter_map(|kind| kind.names.split(' ').next())
}

/// One entry of a file's `layers`, while its op reads it.
pub struct Layer<'a> {
    pub keys: Keys<'a>,
    /// Of its first input.
    pub rank: usize,
    /// The names of its further inputs.
    pub with: Vec<String>,
    /// The names of tensors of which it needs only the shape. They come last among its operands.
    pub like: Vec<String>,
    /// An axis of the input, and the size that the file says it has.
    pub stated: Option<(usize, usize)>,
    /// What the file calls its outputs, if it has several.
    pub names: Vec<String>,
    /// It reads no tensor.
    pub is_source: bool,
    /// The earlier layer whose weights it uses.
    pub weights_of: Option<String>,
}

impl Layer<'_> {
    /// Reads PyTorch's key for the size of the input's `axis`, which is checked and never needed.
    pub fn may_state(&mut self, key: &'static str, axis: usize) {
        self.stated = self.keys.size(&[key]).map(Size::get).map(|size| (axis, size));
    }

    /// Reads `with`, which must have from `least` to `most` names.
    pub fn read_with(&mut self, least: usize, most: usize) {
        self.with = self.keys.names("with").unwrap_or_default();
        match self.with.len() {
            0 if least > 0 => self.keys.refuse("with", "`with` is missing".to_owned()),
            count if count < least || count > most => {
                let wanted = if count < least { least } else { most };
                self.keys.refuse("with", format!("`with` has {count} names, and takes {wanted}"));
            }
            _ => {}
        }
    }

    /// A key that names one more input, and whether it is there.
    pub fn read_operand(&mut self, key: &'static str) -> bool {
        self.keys.text(&[key]).map(|name| self.with.push(name)).is_some()
    }

    /// The last axis, unless `axis` says another.
    pub fn axis_or_last(&mut self) -> usize {
        self.axis(&["axis", "dim"]).unwrap_or(self.rank - 1)
    }

    pub fn axis(&mut self, names: &[&'static str]) -> Option<usize> {
        let rank = self.rank;
        self.keys.read(names, &format!("an axis from 0 to {}", rank - 1), |keys, value| {
            keys.axis(value, rank)
        })
    }
}

pub struct Operand<'a> {
    pub dims: &'a [usize],
    /// The same numbers, with their formulas.
    pub sizes: &'a [Size],
    pub element: Element,
    /// Empty if it has none.
    pub name: &'a str,
}

#[derive(Clone)]
pub struct WeightSpec {
    /// Of the main weight, as Burn stores it.
    shape: Shape,
    pub init: Arc<dyn Fn(&Device) -> Weights + Send + Sync>,
    /// A template for the `nn.Module`, whose fields have the names of Burn's.
    pub pytorch: String,
    pub is_frozen: bool,
}

impl WeightSpec {
    pub fn new<M: Module + 'static>(
        shape: Shape,
        init: impl Fn(&Device) -> M + Send + Sync + 'static,
        pytorch: String,
    ) -> Self {
        Self {
            shape,
            init: Arc::new(move |device| Weights::new(init(device))),
            pytorch,
            is_frozen: false,
        }
    }

    /// Tells the kinds of module apart, which weights of one shape may have.
    pub fn kind(&self) -> &str {
        self.pytorch.split('(').next().unwrap_or_default()
    }

    pub fn shape(&self) -> Result<Shape, Error> {
        checked("its weight", constants(&self.shape)).map(|_| self.shape.clone())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// Tensors of its input's size that `lean` saves for the backward pass, roughly.
    pub keeps: usize,
    pub differs_in_training: bool,
    /// Its lean form honours `workspace_kib`.
    pub has_workspace: bool,
    /// Its input is tokens, below this number.
    pub tokens: Option<Size>,
    /// Its output is tokens, below this number.
    pub makes_tokens: Option<Size>,
    /// From which input on it also takes integers and flags.
    pub any_kind_from: usize,
    pub autocast: Autocast,
    /// Its lean form only keeps a convolution's layout, and is for nets that have one.
    pub follows_layout: bool,
    /// Its own weights are adapters, which train even in a frozen net.
    pub is_adapter: bool,
    pub stops_gradient: bool,
    /// It adds its inputs, and nothing else.
    pub is_sum: bool,
    /// It multiplies its inputs, and nothing else.
    pub is_product: bool,
    /// It gives `f32` in a net of half precision too, and so do the ops that read it, until one converts it.
    pub is_exact_constant: bool,
    /// It gives the type of the net, or integers.
    pub converts: bool,
    /// On `[batch, tokens, width]` it treats each token by itself, and takes any number of them.
    pub is_per_token: bool,
    /// On some backend, Burn's own op has a wrong result or a panic that `docs/burn-findings.md` lists.
    pub has_known_fault: bool,
}

/// The type that an op computes in under mixed precision, as PyTorch's autocast chooses it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Autocast {
    Half,
    Full,
    /// That of its widest input.
    Widest,
}

impl Traits {
    /// Of an op that is a function of floats and nothing else.
    pub const fn keeping(keeps: usize) -> Self {
        Self {
            keeps,
            differs_in_training: false,
            has_workspace: false,
            tokens: None,
            makes_tokens: None,
            any_kind_from: usize::MAX,
            autocast: Autocast::Widest,
            follows_layout: false,
            is_adapter: false,
            stops_gradient: false,
            is_sum: false,
            is_product: false,
            is_exact_constant: false,
            converts: false,
            is_per_token: false,
            has_known_fault: false,
        }
    }

    pub const fn per_token(self, is_per_token: bool) -> Self {
        Self { is_per_token, ..self }
    }

    pub const fn in_half(self) -> Self {
        Self { autocast: Autocast::Half, ..self }
    }

    pub const fn in_full(self) -> Self {
        Self { autocast: Autocast::Full, ..self }
    }
}

/// What a node is given when it runs.
pub struct Call<'a> {
    pub inputs: Vec<Any>,
    /// The shapes of its first input, if it has one, and of its first output.
    pub input: &'a [usize],
    pub output: &'a [usize],
    pub weights: Option<&'a Weights>,
    /// Without it, whatever is random has a fixed value.
    pub has_dropout: bool,
    pub device: &'a Device,
}

impl<'a> Call<'a> {
    /// Takes the next input.
    pub fn floats(&mut self) -> Floats {
        self.inputs.remove(0).floats()
    }

    pub fn module<M: 'static>(&self) -> &'a M {
        self.weights.expect("an op that states weights gets them").get()
    }
}

pub type LeanForm<'a> = Box<dyn Fn(Call, &burn_lean::Conv) -> Floats + 'a>;

pub enum Lean<'a> {
    /// The library has nothing for it.
    Stock,
    /// A convolution, or an op that keeps a convolution's layout.
    Own(LeanForm<'a>),
    /// The name of an item of the library, and its use.
    Piece(&'static str, Box<dyn Fn(Call) -> Vec<Any> + 'a>),
    /// From the node's weights. It can be fused with a cross entropy.
    Projection(fn(&Weights) -> burn_lean::Projection),
    /// It can be a part of one [`burn_lean::Fused`].
    Fused(Part<'a>),
}

impl<'a> Lean<'a> {
    /// For a function of one tensor, which gives one.
    pub fn piece(name: &'static str, form: impl Fn(Floats, &Call) -> Floats + 'a) -> Self {
        Self::Piece(name, Box::new(move |mut call| vec![form(call.floats(), &call).into()]))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Part<'a> {
    /// The node's weights are a `BatchNorm`.
    Norm,
    /// Kernel, stride and padding.
    MaxPool([&'a [usize]; 3]),
    Activation(burn_lean::Activation),
}

/// The pieces of an [`Op`] that has neither weights nor a lean form, given its traits.
macro_rules! bare {
    ($this:ident => $traits:expr) => {
        fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
            None
        }

        fn traits(&self) -> Traits {
            let $this = self;
            $traits
        }

        fn lean(&self, _: usize) -> Lean<'_> {
            Lean::Stock
        }
    };
    ($traits:expr) => {
        bare!(_this => $traits);
    };
}
pub(crate) use bare;
