//! An LSTM or a GRU over `[batch, tokens, width]`.
//!
//! `with` names the first hidden state, and for an LSTM the first cell. `names` with two entries
//! gets an LSTM's last cell beside its outputs.

use super::prelude::*;
use burn::nn::{Gru, GruConfig, Lstm, LstmConfig, LstmState};

inventory::submit!(Kind { names: "lstm", parse: |layer| parse(true, layer) });
inventory::submit!(Kind { names: "gru", parse: |layer| parse(false, layer) });

#[derive(Clone, Copy, Debug)]
struct Recurrent {
    is_lstm: bool,
    out: Size,
    bias: bool,
    gives_cell: bool,
}

fn parse(is_lstm: bool, layer: &mut Layer) -> Arc<dyn Op> {
    layer.may_state("input_size", 2);
    layer.read_with(0, 1 + usize::from(is_lstm));
    let (out, gives_cell, keys) = (
        layer.keys.size(&["out", "hidden_size"]),
        is_lstm && layer.names.len() == 2,
        &mut layer.keys,
    );
    Arc::new(Recurrent {
        is_lstm,
        out: keys.need("out", out),
        bias: keys.flag("bias").unwrap_or(true),
        gives_cell,
    })
}

impl Recurrent {
    fn run(&self, mut call: Call, is_lean: bool) -> Vec<Any> {
        let x = cast(call.floats());
        let mut state =
            std::mem::take(&mut call.inputs).into_iter().map(|part| cast(part.floats()));
        if !self.is_lstm {
            let (gru, hidden): (&Gru, _) = (call.module(), state.next());
            return vec![
                if is_lean {
                    burn_lean::Lean(gru).forward(x, hidden)
                } else {
                    gru.forward(x, hidden)
                }
                .into(),
            ];
        }
        let lstm: &Lstm = call.module();
        let state =
            state.next().zip(state.next()).map(|(hidden, cell)| LstmState::new(cell, hidden));
        let (y, last) =
            if is_lean { burn_lean::Lean(lstm).forward(x, state) } else { lstm.forward(x, state) };
        [y.into()].into_iter().chain(self.gives_cell.then(|| last.cell.into())).collect()
    }
}

impl Op for Recurrent {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require(x.len() == 3, || format!("its input {} must be batch, tokens and width", show(x)))?;
        let (sizes, state) = (inputs[0].sizes, [x[0], self.out.get()]);
        let fits = inputs[1..].iter().all(|given| given.dims == state)
            && !(self.is_lstm && inputs.len() == 2);
        require(fits, || format!("`with` must name its whole state, each part {}", show(&state)))?;
        let cell = self.gives_cell.then(|| Type::new(vec![sizes[0], self.out], Element::Float));
        Ok(floats([sizes[0], sizes[1], self.out])?.into_iter().chain(cell).collect())
    }

    fn weights(&self, inputs: &[Operand]) -> Option<WeightSpec> {
        let (Self { out, bias, is_lstm, .. }, width) = (*self, inputs[0].sizes[2]);
        let pytorch = format!(
            "nn.{}({width}, {out}, bias={}, batch_first=True)",
            if is_lstm { "LSTM" } else { "GRU" },
            python_bool(bias)
        );
        let [width, out] = [width, out].map(Size::get);
        let shape = vec![width + out, out];
        Some(match is_lstm {
            true => WeightSpec::new(
                shape,
                move |device| LstmConfig::new(width, out, bias).init(device),
                pytorch,
            ),
            false => WeightSpec::new(
                shape,
                move |device| GruConfig::new(width, out, bias).init(device),
                pytorch,
            ),
        })
    }

    fn traits(&self) -> Traits {
        Traits::keeping(6).in_full()
    }

    fn stock(&self, call: Call) -> Vec<Any> {
        self.run(call, false)
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Piece("Lean", Box::new(|call| self.run(call, true)))
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let wanted = if self.gives_cell { "" } else { "[0]" };
        format!("recurrent($m, {}){wanted}", call.inputs.join(", "))
    }

    fn rust(&self, call: &mut Rust) -> String {
        let sizes = format!("{}, {}, {}", call.input(0)[2], self.out, self.bias);
        call.layer(if self.is_lstm { "Lstm" } else { "Gru" }, sizes, &[]);
        let state =
            ["None", "Some($1)", "Some(burn::nn::LstmState::new($2, $1))"][call.inputs() - 1];
        let y = format!(
            "{}.forward($0, {state})",
            call.either("$m".to_owned(), "burn_lean::Lean(&$m)")
        );
        if self.gives_cell {
            call.helper(WITH_CELL);
            return format!("with_cell({y})");
        }
        if self.is_lstm { y + ".0" } else { y }
    }
}

const WITH_CELL: &str = "
fn with_cell((outputs, last): (Tensor<3>, burn::nn::LstmState<2>)) -> (Tensor<3>, Tensor<2>) {
    (outputs, last.cell)
}";

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3, 4],
        "{ op = 'gru', out = 5 }, { op = 'LSTM', hidden_size = 6 }",
        &[2, 3, 6],
    );
    assert_runs(
        &[2, 3, 4],
        "{ op = 'lstm', out = 5, names = ['y', 'c'] }, { op = 'tanh', from = 'c' }",
        &[2, 5],
    );
    assert_refused(&[2, 3], "{ op = 'gru', out = 5 }", "must be batch");
}
