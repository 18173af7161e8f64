//! Updates the small weights of a module together, since on a GPU a launch would take longer than each of them.

use super::gpu::{self, Part};
use super::rules::Step;
use super::{Gradients, KERNELS, Optimizer};
use crate::device;
use crate::raw::{any_rank, flat};
use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};
use std::collections::HashMap;

/// The module still holds these weights, so their new values go into new buffers. Up to this size, those come from
/// CubeCL's pages for small buffers, and pin none of the large ones.
const MOST_BYTES: usize = 32 << 10;

/// What the weights of one launch have in common.
#[derive(PartialEq)]
struct Likeness {
    device: Device,
    dtype: DType,
    step: i32,
}

struct Gather<'a> {
    optimizer: &'a mut Optimizer,
    rate: f64,
    gradients: &'a mut Gradients,
    groups: Vec<(Likeness, Vec<(ParamId, Part)>)>,
}

impl ModuleVisitor for Gather<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (id, rule) = (param.id, self.optimizer.rule);
        let Some(gradient) = self.gradients.whole.get::<D>(id) else { return };
        let number = self.optimizer.states.get(&id).map_or(1, |state| state.next_step());
        let like = Likeness { device: gradient.device(), dtype: gradient.dtype(), step: number };
        let is_taken = (1..=MOST_BYTES)
            .contains(&(gradient.shape().num_elements() * like.dtype.size()))
            && !self.gradients.deferred.contains_key(&id)
            && gradient.dims() == param.dims()
            && rule.with_8bit_state().is_none()
            && gpu::factors(
                &KERNELS,
                rule,
                Step { number, learning_rate: self.rate },
                &like.device,
                like.dtype,
            )
            .is_some();
        if !is_taken {
            return;
        }
        self.gradients.whole.remove::<D>(id);
        let weight = flat(any_rank(device::inner(param.val()).into_dispatch()));
        let state = self.optimizer.states.entry(id).or_default();
        state.move_to(&weight.device());
        state.begin_step(rule, self.rate, &weight, &gradient.dims());
        let gradient = Some(any_rank(gradient.into_dispatch()));
        let part = (
            id,
            Part { weight: Some(weight), moments: std::mem::take(&mut state.moments), gradient },
        );
        match self.groups.iter_mut().find(|(known, _)| *known == like) {
            Some((_, parts)) => parts.push(part),
            None => self.groups.push((like, vec![part])),
        }
    }
}

/// Takes the gradients of the weights that it updates, and gives those weights' new values, flat.
pub(super) fn step(
    optimizer: &mut Optimizer,
    rate: f64,
    module: &impl Module,
    gradients: &mut Gradients,
) -> HashMap<ParamId, Tensor<1>> {
    let mut gather = Gather { optimizer, rate, gradients, groups: Vec::new() };
    module.visit(&mut gather);
    let (groups, rule, mut stepped) = (gather.groups, optimizer.rule, HashMap::new());
    for (like, parts) in groups {
        let step = Step { number: like.step, learning_rate: rate };
        let factors =
            rule.formula().on_gpu(step, like.dtype).expect("only such weights are gathered");
        let (ids, parts): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        let mut found = gpu::update(factors, 0, parts).into_iter();
        for id in ids {
            stepped.extend(found.next().map(|weight| (id, weight)));
            optimizer.states.entry(id).or_default().moments =
                found.by_ref().take(rule.formula().moments()).collect();
        }
    }
    stepped
}
