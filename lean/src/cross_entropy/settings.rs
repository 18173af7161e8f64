//! The settings of a cross entropy, and the labels as its kernels take them.

use crate::device;
use crate::raw::Raw;
use burn::nn::loss::CrossEntropyLoss;
use burn::tensor::{DType, Int, IntDType, Tensor};
use std::ops::Range;

/// The label that PyTorch and Hugging Face use for a row that does not count.
pub(super) const IGNORED: i64 = -100;

/// A cross entropy with ignored labels, label smoothing and class weights, as Burn and PyTorch define them.
///
/// The loss is the rows' sum divided by the summed class weights of their labels, or without weights by their
/// number. An ignored row counts in neither. If every row is ignored, the loss is NaN and the gradient is 0.
///
/// ```
/// use burn::{nn::loss::CrossEntropyLossConfig, prelude::*, tensor::Distribution};
///
/// let device = Device::flex();
/// let burns = CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![0])).with_smoothing(Some(0.1)).init(&device);
/// let (logits, labels) = (Tensor::random([3, 5], Distribution::Default, &device), Tensor::from_ints([4, 0, 2], &device));
/// let loss = burn_lean::CrossEntropy::from(&burns).forward(logits.clone(), labels.clone());
/// assert!(loss.all_close(burns.forward(logits, labels), None, Some(1e-6)));
/// ```
#[derive(Clone, Debug)]
pub struct CrossEntropy {
    ignored: Vec<i64>,
    pub(super) smoothing: f32,
    pub(super) class_weights: Option<Tensor<1>>,
    /// If not, the input holds probabilities.
    pub(super) takes_logits: bool,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self::new()
    }
}

impl From<&CrossEntropyLoss> for CrossEntropy {
    /// Takes over every setting: the pad tokens, the class weights, the smoothing, and whether the input is logits.
    fn from(loss: &CrossEntropyLoss) -> Self {
        let own =
            Self { class_weights: loss.weights.clone(), takes_logits: loss.logits, ..Self::new() };
        let own = own.smoothing(loss.smoothing.unwrap_or(0.0));
        loss.pad_tokens.iter().flatten().fold(own, |own, token| own.ignore(*token as i64))
    }
}

impl CrossEntropy {
    /// The plain mean over the rows. As in PyTorch, it ignores the label −100.
    pub fn new() -> Self {
        Self { ignored: vec![IGNORED], smoothing: 0.0, class_weights: None, takes_logits: true }
    }

    /// [`Self::new`] for labels that are all classes. It need not count them, which saves a GPU two launches.
    pub fn of_every_row() -> Self {
        Self { ignored: Vec::new(), ..Self::new() }
    }

    /// Also leaves out the rows that have this label, such as the padding token.
    pub fn ignore(mut self, label: i64) -> Self {
        self.ignored.push(label);
        self
    }

    /// Spreads this share of each target evenly over all classes.
    ///
    /// # Panics
    ///
    /// If the share is not from 0 to 1.
    pub fn smoothing(self, share: f32) -> Self {
        assert!(
            (0.0..=1.0).contains(&share),
            "label smoothing must be from 0 to 1, and is {share}"
        );
        Self { smoothing: share, ..self }
    }

    /// Gives each class a weight.
    pub fn class_weights(self, weights: Tensor<1>) -> Self {
        Self { class_weights: Some(weights), ..self }
    }

    /// Whether the loss needs Burn's own autodiff, since no kernel has its gradients.
    pub(super) fn needs_autodiff(&self) -> bool {
        !self.takes_logits || self.class_weights.as_ref().is_some_and(Tensor::is_tracked)
    }

    /// Checks the labels against logits of this shape, and gives every ignored row the label [`IGNORED`].
    pub(super) fn marked(
        &self,
        labels: Tensor<1, Int>,
        [rows, classes]: [usize; 2],
    ) -> Tensor<1, Int> {
        assert!(labels.dims() == [rows], "there are {} labels for {rows} rows", labels.dims()[0]);
        if let Some([count]) = self.class_weights.as_ref().map(Tensor::dims) {
            assert!(count == classes, "there are {count} class weights for {classes} classes");
        }
        let labels = if labels.dtype().is_uint() { labels.cast(IntDType::I32) } else { labels };
        let others = self.ignored.iter().filter(|label| **label != IGNORED);
        others.fold(labels, |labels, label| {
            labels.clone().mask_fill(labels.equal_elem(*label), IGNORED)
        })
    }

    /// For logits of this shape and type.
    pub(super) fn targets(
        &self,
        labels: Tensor<1, Int>,
        dims: [usize; 2],
        dtype: DType,
    ) -> Targets {
        let labels = self.marked(labels.inner(), dims);
        let dtype = if dtype == DType::F64 { dtype } else { DType::F32 };
        let class_weights = self.class_weights.clone().map(|own| device::inner(own).cast(dtype));
        let total = (class_weights.is_some() || !self.ignored.is_empty())
            .then(|| row_weights(&labels, class_weights.as_ref(), dtype).sum());
        let form = Form { rows: dims[0], smoothing: self.smoothing, has_total: total.is_some() };
        Targets { labels, total, class_weights, form }
    }
}

/// Each row's weight in the mean, which is 0 if it is ignored.
pub(super) fn row_weights(
    labels: &Tensor<1, Int>,
    class_weights: Option<&Tensor<1>>,
    dtype: DType,
) -> Tensor<1> {
    let is_ignored = labels.clone().equal_elem(IGNORED);
    match class_weights {
        Some(weights) => {
            let classes = labels.clone().clamp(0, weights.dims()[0] as i64 - 1);
            weights.clone().gather(0, classes).mask_fill(is_ignored, 0.0)
        }
        None => Tensor::ones(labels.dims(), (&labels.device(), dtype)).mask_fill(is_ignored, 0.0),
    }
}

/// What a kernel needs to know of the targets beside their tensors.
#[derive(Clone, Copy, Debug)]
pub(super) struct Form {
    /// Of the whole batch. The loss is divided by this where there is no total.
    pub rows: usize,
    pub smoothing: f32,
    /// Whether the labels are followed by the total, and perhaps by class weights. Only then may a row be ignored.
    pub has_total: bool,
}

/// The labels of some rows, off the graph.
#[derive(Clone)]
pub(super) struct Targets {
    pub labels: Tensor<1, Int>,
    /// The summed weights of the whole batch's rows.
    pub total: Option<Tensor<1>>,
    pub class_weights: Option<Tensor<1>>,
    pub form: Form,
}

impl Targets {
    pub fn of_rows(&self, rows: Range<usize>) -> Self {
        Self { labels: self.labels.clone().slice(rows), ..self.clone() }
    }

    /// The last inputs of a kernel.
    pub fn into_inputs(self) -> impl Iterator<Item = Raw> {
        let floats = self.total.into_iter().chain(self.class_weights).map(Tensor::into_dispatch);
        [self.labels.into_dispatch()].into_iter().chain(floats)
    }
}
