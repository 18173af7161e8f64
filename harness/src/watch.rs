//! What flows out of single layers and back into them, with which `verify` finds where a difference starts.

use crate::exchange::Exchange;
use burn::tensor::Tensor;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

/// A longer tensor is folded into this many values. It is prime, so that it shares no period with a shape.
const SKETCH_VALUES: usize = 16_381;
/// An infinite mask or a NaN counts as this much, so that it can be compared.
const LARGEST: f32 = 1e6;

/// The watched layers of one run. The tensors are read only once the step is over, since a read would end a fused kernel.
#[derive(Clone)]
pub struct Watch {
    places: Arc<HashMap<String, usize>>,
    seen: Arc<Mutex<BTreeMap<String, Tensor<1>>>>,
}

impl Watch {
    pub(crate) fn new(layers: &[String]) -> Self {
        Self { places: Arc::new(layers.iter().cloned().zip(0..).collect()), seen: Arc::default() }
    }

    /// How the names of the outputs of the layer at this place start.
    pub fn outputs_of(place: usize) -> String {
        format!("output.watched.{place}.")
    }

    /// The same for the gradients that it passes to its inputs.
    pub fn gradients_of(place: usize) -> String {
        format!("gradient.watched.{place}.")
    }

    fn note(&self, name: String, tensor: Tensor<1>) {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner).insert(name, tensor);
    }

    /// Notes the layer's output number `at`.
    pub fn output(&self, layer: &str, at: usize, y: &Tensor<1>) {
        if let Some(place) = self.places.get(layer) {
            self.note(format!("{}{at}", Self::outputs_of(*place)), y.clone().inner());
        }
    }

    /// Returns the layer's input number `at`, and notes the gradient that this layer alone gives it.
    pub fn input(&self, layer: &str, at: usize, x: Tensor<1>) -> Tensor<1> {
        let Some(place) = self.places.get(layer).filter(|_| x.is_tracked()) else { return x };
        let (name, watch) = (format!("{}{at}", Self::gradients_of(*place)), self.clone());
        // It stays if no gradient comes.
        self.note(name.clone(), Tensor::zeros([x.shape().num_elements()], &x.device().inner()));
        burn_lean::branches::watch(x, move |gradient| watch.note(name, gradient))
    }

    pub(crate) fn report(&self, exchange: &dyn Exchange) {
        for (name, tensor) in
            std::mem::take(&mut *self.seen.lock().unwrap_or_else(PoisonError::into_inner))
        {
            let values =
                sketch(&tensor.try_into_vec_as().unwrap_or_else(|error| panic!("{error}")));
            exchange.found(&name, &[values.len()], &values);
        }
    }
}

/// Adds the rows of a long tensor with pseudo-random factors, which keeps relative differences about as they are and
/// lets no element go unseen. `runner/python/layers.py` does the same.
fn sketch(values: &[f32]) -> Vec<f32> {
    let mut sums = vec![0.0; values.len().min(SKETCH_VALUES)];
    for (number, row) in values.chunks(SKETCH_VALUES).enumerate() {
        let hash = (number as u64 * 2_654_435_761) >> 8;
        let factor = (1.0 + (hash % 251) as f64 / 502.0) * if hash & 256 == 0 { 1.0 } else { -1.0 };
        for (sum, value) in sums.iter_mut().zip(row) {
            *sum += factor
                * f64::from(if value.is_nan() { LARGEST } else { value.clamp(-LARGEST, LARGEST) });
        }
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}
