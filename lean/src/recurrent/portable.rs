//! A recurrent layer with any settings: Burn's own steps, recomputed for a short stretch of tokens at a time.

use crate::device;
use crate::raw;
use crate::recompute::{Recompute, Tensors, flatten, map_floats, weights};
use crate::shape::pieces;
use burn::module::Module;
use burn::nn::{Gru, Lstm, LstmState};
use burn::tensor::Tensor;
use burn_repro_recorder::map_weights;

pub(super) fn lstm(
    module: &Lstm,
    x: Tensor<3>,
    state: Option<LstmState<2>>,
    is_reversed: bool,
) -> (Tensor<3>, LstmState<2>) {
    let module = Lstm { batch_first: true, reverse: false, ..module.clone() };
    in_stretches(&module, x, state, is_reversed, |module, (x, state)| module.forward(x, state))
}

pub(super) fn gru(
    module: &Gru,
    x: Tensor<3>,
    state: Option<Tensor<2>>,
    is_reversed: bool,
) -> (Tensor<3>, Tensor<2>) {
    in_stretches(module, x, state, is_reversed, |module, (x, state)| {
        let y = module.forward(x, state);
        (y.clone(), y.slice_dim(1, -1..).squeeze_dim(1))
    })
}

/// Runs the tokens of `x` from a state, and gives their outputs and the last state.
type Steps<M, S> = fn(&M, (Tensor<3>, Option<S>)) -> (Tensor<3>, S);

fn in_stretches<M: Module + 'static, S: Tensors>(
    module: &M,
    x: Tensor<3>,
    mut state: Option<S>,
    is_reversed: bool,
    steps: Steps<M, S>,
) -> (Tensor<3>, S) {
    let in_order = |x: Tensor<3>| if is_reversed { x.flip([1]) } else { x };
    let (tokens, x, mut outputs) = (x.dims()[1], in_order(x), Vec::new());
    for stretch in pieces(tokens, tokens.isqrt()) {
        let inputs = (x.clone().slice_dim(1, stretch), state);
        let forward =
            move |module: &M, inputs| outside_autodiff_if_untracked(module, inputs, steps);
        let found = Recompute::new().only_lean_dropout().checkpoint(module, inputs, forward);
        let (y, last) = found.expect("the closure captures no tensor");
        outputs.push(y);
        state = Some(last);
    }
    (in_order(Tensor::cat(outputs, 1)), state.expect("there is a token"))
}

/// Burn records even the ops that need no gradient, at some 45 KiB for each time step. That would
/// undo what recomputing them saves.
fn outside_autodiff_if_untracked<M: Module, S: Tensors>(
    module: &M,
    inputs: (Tensor<3>, Option<S>),
    steps: Steps<M, S>,
) -> (Tensor<3>, S) {
    let is_tracked =
        [flatten(inputs.clone()), weights(module)].concat().iter().any(raw::is_tracked);
    if is_tracked || !inputs.0.is_autodiff() {
        return steps(module, inputs);
    }
    let inputs = map_floats(inputs, device::inner);
    map_floats(steps(&map_weights(module.clone(), device::inner), inputs), device::autodiff)
}
