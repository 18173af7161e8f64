//! A backward pass that watches the gradients arrive, and takes each weight's only one into its moments.

use super::gradients::{self, Gradients};
use super::per_tensor::State;
use super::rules::Rule;
use super::{Optimizer, split};
use crate::device;
use crate::raw::{Raw, any_rank};
use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

/// A smaller gradient is not worth a second pass over the moments.
const LEAST_EARLY: usize = 1 << 14;

/// What has come for one weight from this crate's ops.
#[derive(Default)]
struct Arrivals {
    count: usize,
    /// Their sum, unless they go into `state`.
    sum: Option<Tensor<1>>,
    state: Option<State>,
}

impl Arrivals {
    fn receive(&mut self, rule: Rule, gradient: Raw) {
        self.count += 1;
        let gradient = any_rank(gradient);
        match &mut self.state {
            Some(state) => {
                let len = gradient.shape().num_elements();
                assert!(
                    state.moments[0].dims() == [len],
                    "a weight has changed its size, to {len} values"
                );
                state.moments = split::absorb(rule, std::mem::take(&mut state.moments), gradient);
            }
            None => self.sum = self.sum.take().into_iter().chain([gradient]).reduce(Tensor::add),
        }
    }
}

type Watched = HashMap<ParamId, Rc<RefCell<Arrivals>>>;

struct Settle<'a> {
    optimizer: &'a mut Optimizer,
    watched: Watched,
    gradients: Gradients,
}

impl ModuleVisitor for Settle<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (id, Some(arrivals)) = (param.id, self.watched.remove(&param.id)) else { return };
        let (Arrivals { count, sum, state }, burns) =
            (arrivals.take(), self.gradients.whole.remove::<D>(id));
        let is_shared = count
            + usize::from(burns.is_some())
            + usize::from(self.gradients.deferred.contains_key(&id))
            > 1;
        if let Some(state) = state {
            self.optimizer.states.insert(id, state);
            assert!(
                !is_shared,
                "a weight has several gradients for the first time, and one is already in its moments; use burn_lean::backward for such a model"
            );
            self.gradients.absorbed.extend((count > 0).then_some(id));
        }
        self.optimizer
            .is_shared
            .insert(id, is_shared || self.optimizer.is_shared.get(&id) == Some(&true));
        let own = sum.map(|sum| Tensor::<D>::from_dispatch(sum.into_dispatch()));
        if let Some(gradient) = own.into_iter().chain(burns).reduce(Tensor::add) {
            self.gradients.whole.register(id, gradient);
        }
    }
}

pub(super) fn backward(
    optimizer: &mut Optimizer,
    loss: Tensor<1>,
    module: &impl Module,
) -> Gradients {
    let (mut watched, rule) = (Watched::new(), optimizer.rule);
    let gradients = gradients::watching(loss, module, |id, weight| {
        if !rule.can_split()
            || weight.dtype().size() < size_of::<f32>()
            || weight.shape().num_elements() < LEAST_EARLY
        {
            return None;
        }
        // A prediction may have left the first step out.
        let is_shared = optimizer
            .is_shared
            .get(&id)
            .copied()
            .unwrap_or_else(|| device::is_real(&weight.device()));
        let mut state = (!is_shared).then(|| optimizer.states.remove(&id)).flatten();
        state.iter_mut().for_each(|state| state.move_to(&weight.device()));
        let arrivals = watched
            .entry(id)
            .or_insert(Rc::new(RefCell::new(Arrivals { state, ..Default::default() })))
            .clone();
        Some(Box::new(move |gradient| arrivals.borrow_mut().receive(rule, gradient)))
    });
    let mut settle = Settle { optimizer, watched, gradients };
    module.visit(&mut settle);
    settle.gradients
}
