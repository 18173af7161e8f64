//! Burn's optimizers on a capture device, where its module optimizer cannot put a weight back
//! into autodiff.

use super::{notes, values_of};
use crate::weights::{erase_rank, weights};
use burn::backend::{Dispatch, ops::FloatTensorOps};
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::optim::{GradientsParams, Optimizer};
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_repro_recorder as recorder;
use std::collections::HashMap;

/// Of more weights of one shape than this, only the first and the last have their ops recorded.
/// The others borrow the same, at a level between those two.
const MOST_ALIKE: usize = 32;

/// Takes a weight's id, the weight and its gradient.
type Step = Box<dyn FnMut(ParamId, Tensor<1>, Tensor<1>) -> Tensor<1>>;

pub struct Update {
    step: Step,
    /// Tensors of a weight's size in its state.
    moments: usize,
    recorded: HashMap<ParamId, (Shape, DType, Device)>,
    /// The moments of the other weights.
    abridged: HashMap<ParamId, Vec<Tensor<1>>>,
}

impl Update {
    pub fn new<O: Optimizer + 'static>(optimizer: O, rate: f64, moments: usize) -> Self {
        let mut states = HashMap::new();
        let step = move |id, weight, gradient| {
            let (weight, state) = optimizer.step(rate, weight, gradient, states.remove(&id));
            states.extend(state.map(|state| (id, state)));
            weight
        };
        Self { step: Box::new(step), moments, recorded: HashMap::new(), abridged: HashMap::new() }
    }

    pub fn apply<M: Module>(&mut self, model: M, gradients: GradientsParams) -> M {
        let mut alike = HashMap::<Vec<usize>, Vec<ParamId>>::new();
        for weight in weights(&model).into_iter().filter(|weight| weight.value.is_require_grad()) {
            alike.entry(weight.dims).or_default().push(weight.id);
        }
        for ids in alike.values().filter(|ids| ids.len() > MOST_ALIKE) {
            ids[2..ids.len() - 2].iter().for_each(|id| _ = self.abridged.entry(*id).or_default());
        }
        model.map(&mut Mapper(self, gradients))
    }

    fn of_weight(&mut self, id: ParamId, weight: Tensor<1>, gradient: Tensor<1>) -> Tensor<1> {
        let (shape, dtype, device) = (weight.shape(), weight.dtype(), weight.device());
        let Some(moments) = self.abridged.get_mut(&id) else {
            self.recorded.insert(id, (shape, dtype, device));
            return (self.step)(id, weight, gradient);
        };
        let inputs = [weight]
            .into_iter()
            .chain(moments.drain(..))
            .chain([gradient])
            .map(Tensor::into_dispatch);
        let outputs = recorder::record_typed(
            &device,
            notes::UPDATE,
            &[],
            inputs.collect(),
            vec![(shape.to_vec(), dtype); 1 + self.moments],
        );
        moments.extend(outputs.into_iter().map(Tensor::from_dispatch));
        moments.remove(0)
    }
}

/// A state cannot be looked into, so one more step shows that it lived until now.
impl Drop for Update {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        for (id, (shape, dtype, device)) in self.recorded.drain() {
            let any = || {
                Tensor::from_dispatch(Dispatch::float_empty(
                    shape.clone(),
                    device.as_dispatch(),
                    dtype.into(),
                ))
            };
            recorder::note(&device, notes::UNPLAYED, &[1], Vec::new());
            (self.step)(id, any(), any());
            recorder::note(&device, notes::UNPLAYED, &[0], Vec::new());
        }
        let moments: Vec<Tensor<1>> =
            self.abridged.drain().flat_map(|(_, moments)| moments).collect();
        if let Some(device) = moments.first().map(Tensor::device) {
            recorder::note(
                &device,
                recorder::READ,
                &[],
                moments.into_iter().map(Tensor::into_dispatch).collect(),
            );
        }
    }
}

struct Mapper<'a>(&'a mut Update, GradientsParams);

impl ModuleMapper for Mapper<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (id, Some(gradient)) = (param.id, self.1.remove::<D>(param.id)) else { return param };
        param.map(|weight| {
            let strategy = weight.gradient_checkpointing_strategy().unwrap_or_default();
            let updated = self.0.of_weight(id, erase_rank(values_of(weight)), erase_rank(gradient));
            Tensor::from_dispatch(
                recorder::autodiff(updated)
                    .with_gradient_checkpointing_strategy(strategy)
                    .require_grad()
                    .into_dispatch(),
            )
        })
    }
}
