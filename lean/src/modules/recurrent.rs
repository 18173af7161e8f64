//! Burn's recurrent modules.

use super::Lean;
use crate::recurrent::{gru, lstm};
use burn::nn::{BiGru, BiLstm, Gru, Lstm, LstmState};
use burn::tensor::Tensor;

/// Goes between `[batch, tokens, width]` and the module's own order of axes.
fn batch_first(x: Tensor<3>, is_batch_first: bool) -> Tensor<3> {
    if is_batch_first { x } else { x.swap_dims(0, 1) }
}

impl Lean<'_, Lstm> {
    /// Burn's `forward`, as one op for the whole sequence. It saves the input and five values for each hidden unit.
    ///
    /// ```
    /// use burn::{nn::LstmConfig, prelude::*};
    ///
    /// let device = Device::flex();
    /// let (lstm, x) = (LstmConfig::new(4, 8, true).init(&device), Tensor::<3>::ones([2, 50, 4], &device));
    /// let (y, _state) = burn_lean::Lean(&lstm).forward(x.clone(), None);
    /// assert!(y.all_close(lstm.forward(x, None).0, None, Some(1e-5)));
    /// ```
    ///
    /// # Panics
    ///
    /// If an axis is empty, or the input or the state does not fit the module.
    pub fn forward(&self, x: Tensor<3>, state: Option<LstmState<2>>) -> (Tensor<3>, LstmState<2>) {
        let (y, state) = lstm(self.0, batch_first(x, self.0.batch_first), state, self.0.reverse);
        (batch_first(y, self.0.batch_first), state)
    }
}

impl Lean<'_, BiLstm> {
    /// Burn's `forward`, as one op for each direction.
    pub fn forward(&self, x: Tensor<3>, state: Option<LstmState<3>>) -> (Tensor<3>, LstmState<3>) {
        let x = batch_first(x, self.0.batch_first);
        let state_of =
            |direction: usize| state.clone().map(|both| both.slice([direction]).squeeze_dim(0));
        let (ahead, last_ahead) = Lean(&self.0.forward).forward(x.clone(), state_of(0));
        let (back, last_back) = lstm(&self.0.reverse, x, state_of(1), true);
        let y = batch_first(Tensor::cat(vec![ahead, back], 2), self.0.batch_first);
        (y, LstmState::stack(vec![last_ahead, last_back], 0))
    }
}

impl Lean<'_, Gru> {
    /// Burn's `forward`, as one op for the whole sequence. It saves the input and five values for each hidden unit.
    ///
    /// # Panics
    ///
    /// If an axis is empty, or the input or the state does not fit the module.
    pub fn forward(&self, x: Tensor<3>, state: Option<Tensor<2>>) -> Tensor<3> {
        gru(self.0, x, state, false).0
    }
}

impl Lean<'_, BiGru> {
    /// Burn's `forward`, as one op for each direction.
    pub fn forward(&self, x: Tensor<3>, state: Option<Tensor<3>>) -> (Tensor<3>, Tensor<3>) {
        let x = batch_first(x, self.0.batch_first);
        let state_of = |direction: usize| {
            state.clone().map(|both| both.narrow(0, direction, 1).squeeze_dim(0))
        };
        let (ahead, last_ahead) = gru(&self.0.forward, x.clone(), state_of(0), false);
        let (back, last_back) = gru(&self.0.reverse, x, state_of(1), true);
        let y = batch_first(Tensor::cat(vec![ahead, back], 2), self.0.batch_first);
        (y, Tensor::stack(vec![last_ahead, last_back], 0))
    }
}
