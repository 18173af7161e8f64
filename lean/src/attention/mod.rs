//! Attention that holds the scores of a few queries at a time, forward and backward.

mod cpu;
mod filled;
mod gpu;
mod portable;

pub(crate) use filled::either;

use crate::device::{Call, F32_AND_HALF, Implementation, Kernels, select};
use crate::graph;
use crate::raw::{DynTensor, Raw, any_rank};
use burn::nn::Dropout;
use burn::tensor::{Bool, Tensor};

const KERNELS: Kernels = Kernels::cpu_and_gpu("attention");

/// Scaled dot-product attention, `softmax(queries · keysᵀ · scale + bias) · values`. It saves only its
/// inputs for the backward pass, so its memory is linear in the number of tokens.
///
/// ```
/// use burn::{prelude::*, tensor::Distribution};
///
/// let device = Device::flex().autodiff();
/// let [q, k, v] = [8, 2, 2].map(|heads| Tensor::<4>::random([1, heads, 5, 16], Distribution::Default, &device));
/// let dropout = burn::nn::DropoutConfig::new(0.1).init();
/// let y = burn_lean::Attention::new().causal().dropout(&dropout).forward(q.require_grad(), k, v);
/// assert_eq!(y.dims(), [1, 8, 5, 16]);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Attention {
    is_causal: bool,
    window: Option<usize>,
    scale: Option<f64>,
    dropout: f64,
    hidden: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    fill: Option<f64>,
    is_quiet: bool,
}

/// What [`Attention::dropout`] takes: a model's `Dropout` module, or a fixed rate.
pub trait DropoutRate {
    /// The share of the weights to drop in this call.
    fn rate(self) -> f64;
}

impl DropoutRate for f64 {
    fn rate(self) -> f64 {
        self
    }
}

impl DropoutRate for &Dropout {
    fn rate(self) -> f64 {
        if self.training.is_enabled() { self.prob } else { 0.0 }
    }
}

/// The sizes and settings of one call.
#[derive(Clone, Copy, Debug)]
struct Sizes {
    batch: usize,
    /// This and `tokens` have two numbers: for the queries, and for the keys and values.
    heads: [usize; 2],
    tokens: [usize; 2],
    /// The widths of one head's keys and of its values.
    widths: [usize; 2],
    /// The heads lie side by side on the last of three axes.
    is_joined: bool,
    is_causal: bool,
    /// How many keys a causal query sees, where that is not all the earlier ones.
    window: Option<usize>,
    scale: f64,
    dropout: f64,
}

impl Sizes {
    /// The shapes of the queries, the keys, the values and the output, each as batch, heads, tokens and width.
    fn by_head(&self) -> [[usize; 4]; 4] {
        [[0, 0], [1, 0], [1, 1], [0, 1]].map(|[side, width]| {
            [self.batch, self.heads[side], self.tokens[side], self.widths[width]]
        })
    }

    /// Those four shapes as the caller's tensors have them.
    fn dims(&self) -> [Vec<usize>; 4] {
        self.by_head().map(|dims @ [batch, heads, tokens, width]| {
            if self.is_joined { vec![batch, tokens, heads * width] } else { dims.to_vec() }
        })
    }
}

impl Attention {
    /// Attention with no mask, whose scale is one over the square root of a head's width.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides later keys from each query. There must be as many of both.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }

    /// Sliding-window attention: it is causal, and each query sees only the latest `keys` keys,
    /// its own included.
    pub fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self.causal() }
    }

    /// Sets the factor by which the scores are multiplied.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Drops a share of the weights, on an autodiff device. Given the model's `Dropout` module, it
    /// stops when that is frozen, as Burn's own attention does.
    pub fn dropout(self, dropout: impl DropoutRate) -> Self {
        Self { dropout: dropout.rate(), ..self }
    }

    /// Hides the scores where `mask` is true. Its axes of size 1 are broadcast, so do not expand it.
    /// A query that sees nothing gives zeros. A second call hides what either mask hides.
    pub fn mask(self, mask: Tensor<4, Bool>) -> Self {
        Self { hidden: Some(self.hidden.into_iter().fold(mask, either)), ..self }
    }

    /// Gives hidden scores this value in place of −∞, as `scores.mask_fill(mask, value)` does. A query that sees
    /// nothing then gives the mean of the values. Above −10,000, hidden keys keep some weight, and all scores are saved.
    pub fn fill(self, value: f64) -> Self {
        Self { fill: Some(value), ..self }
    }

    /// Uses Burn's `quiet_softmax`, which has 1 added to its denominator.
    pub fn quiet_softmax(self) -> Self {
        Self { is_quiet: true, ..self }
    }

    /// Adds to the scores, broadcast like a mask.
    pub fn bias(self, bias: Tensor<4>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Computes the attention of each head.
    ///
    /// # Shapes
    ///
    /// `[batch, heads, tokens, width]`. Keys and values may have fewer heads, which groups of queries share.
    ///
    /// # Panics
    ///
    /// If the shapes do not fit each other, an axis is empty, the window is 0, the dropout is not from 0 to below 1,
    /// or the tensors differ in type or device.
    pub fn forward(self, queries: Tensor<4>, keys: Tensor<4>, values: Tensor<4>) -> Tensor<4> {
        let ([batch, heads, tokens, width], [_, shared, seen, of_values]) =
            (queries.dims(), values.dims());
        let sizes = self.sizes(batch, [heads, shared], [tokens, seen], [width, of_values]);
        Tensor::from_dispatch(self.run(sizes, [queries, keys, values].map(Tensor::into_dispatch)))
    }

    /// [`Self::forward`] on `[batch, tokens, heads × width]`, which saves rearranging them.
    ///
    /// # Panics
    ///
    /// In the same cases as [`Self::forward`].
    pub fn forward_joined(
        self,
        heads: usize,
        queries: Tensor<3>,
        keys: Tensor<3>,
        values: Tensor<3>,
    ) -> Tensor<3> {
        let ([batch, tokens, all], [_, seen, of_values]) = (queries.dims(), values.dims());
        let width = all / heads.max(1);
        let shared = keys.dims()[2] / width.max(1);
        let sizes =
            self.sizes(batch, [heads, shared], [tokens, seen], [width, of_values / shared.max(1)]);
        Tensor::from_dispatch(self.run(
            Sizes { is_joined: true, ..sizes },
            [queries, keys, values].map(Tensor::into_dispatch),
        ))
    }

    fn sizes(
        &self,
        batch: usize,
        heads: [usize; 2],
        tokens: [usize; 2],
        widths: [usize; 2],
    ) -> Sizes {
        let scale = self.scale.unwrap_or((widths[0] as f64).sqrt().recip());
        Sizes {
            batch,
            heads,
            tokens,
            widths,
            is_joined: false,
            is_causal: self.is_causal,
            window: self.window.filter(|keys| *keys < tokens[1]),
            scale,
            dropout: self.dropout,
        }
    }

    fn check(&self, sizes: &Sizes, inputs: &[Raw; 3]) {
        let given = inputs.each_ref().map(|raw| any_rank(raw.clone()).shape().to_vec());
        let Sizes { batch, heads, tokens, .. } = *sizes;
        assert!(
            given == sizes.dims()[..3]
                && !given.concat().contains(&0)
                && heads[0].is_multiple_of(heads[1]),
            "queries, keys and values of {given:?} do not fit each other"
        );
        assert!(
            !self.is_causal || tokens[0] == tokens[1],
            "causal attention needs as many keys as queries"
        );
        assert!(self.window != Some(0), "a window must hold at least one key");
        assert!((0.0..1.0).contains(&self.dropout), "a dropout must be from 0 to below 1");
        let scores = [batch, heads[0], tokens[0], tokens[1]];
        for dims in self.hidden.iter().map(Tensor::dims).chain(self.bias.iter().map(Tensor::dims)) {
            let fits = dims.iter().zip(scores).all(|(own, size)| [1, size].contains(own));
            assert!(fits, "a mask or bias of {dims:?} does not fit the scores {scores:?}");
        }
    }

    fn run(self, mut sizes: Sizes, inputs: [Raw; 3]) -> Raw {
        self.check(&sizes, &inputs);
        if self.fill.is_some() || self.is_quiet {
            return filled::run(self, sizes, inputs);
        }
        let (inputs, mut sources): (Vec<_>, Vec<_>) =
            inputs.into_iter().map(|raw| graph::split(any_rank(raw))).unzip();
        if !sources.iter().any(graph::Source::is_autodiff) {
            sizes.dropout = 0.0;
        }
        let (bias, of_bias) = self.bias.map(graph::split).unzip();
        let wants_bias = of_bias.as_ref().is_some_and(graph::Source::is_tracked);
        sources.extend(of_bias);
        let hiding = self.hidden.map(|hidden| {
            let zeros = Tensor::zeros(hidden.dims(), (&inputs[0].device(), inputs[0].dtype()));
            zeros.mask_fill(hidden.inner(), f32::NEG_INFINITY)
        });
        // Both are added to the scores.
        let terms = Vec::from_iter(bias.into_iter().chain(hiding));
        let has_other_type = terms.iter().any(|term| !F32_AND_HALF.contains(&term.dtype()));
        let call = Call::from(&inputs[0])
            .unless(
                wants_bias && select(&KERNELS, &inputs[0]) == Implementation::Cpu,
                "a bias that trains",
            )
            .unless(has_other_type, "the type of the bias");
        let (y, backward) = match select(&KERNELS, call) {
            Implementation::Cpu => cpu::forward(sizes, inputs, terms),
            Implementation::Gpu => gpu::forward(sizes, inputs, terms, wants_bias),
            Implementation::Portable(_) => portable::forward(sizes, inputs, terms, wants_bias),
        };
        graph::attach(sources, any_rank(y), |gradient| {
            backward(gradient).into_iter().map(Some).collect()
        })
        .into_dispatch()
    }
}

/// Gives the gradients of the queries, the keys, the values and perhaps the bias.
type Backward = Box<dyn FnOnce(DynTensor) -> Vec<Raw> + Send>;
