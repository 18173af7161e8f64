//! Looks each token up in a table.

use super::prelude::*;
use burn::nn::{Embedding, EmbeddingConfig};

inventory::submit!(Kind { names: "embedding", parse });

#[derive(Debug)]
struct Table {
    count: Size,
    out: Size,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let keys = &mut layer.keys;
    let count = keys.size(&["count", "num_embeddings", "num", "vocab", "vocab_size"]);
    let out = keys.size(&["out", "embedding_dim", "dim"]);
    Arc::new(Table { count: keys.need("count", count), out: keys.need("out", out) })
}

pub(super) fn table(count: Size, out: Size) -> WeightSpec {
    let init = move |device: &Device| EmbeddingConfig::new(count.get(), out.get()).init(device);
    WeightSpec::new(values(&[count, out]), init, format!("nn.Embedding({count}, {out})"))
}

fn look_up(mut call: Call, forward: fn(&Embedding, Tensor<2, Int>) -> Tensor<3>) -> Vec<Any> {
    let (tokens, rows) = (call.inputs.remove(0), [call.input[0], call.input[1..].iter().product()]);
    let vectors =
        ranked!(call.input.len(), D => forward(call.module(), tokens.ints::<D>().reshape(rows)));
    vec![reshaped(vectors, call.output).into()]
}

impl Op for Table {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        require(inputs[0].element == Element::Int, || "its input must be tokens".into())?;
        floats([inputs[0].sizes, &[self.out]].concat())
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        Some(table(self.count, self.out))
    }

    fn traits(&self) -> Traits {
        Traits { tokens: Some(self.count), any_kind_from: 0, ..Traits::keeping(0) }
    }

    fn stock(&self, call: Call) -> Vec<Any> {
        look_up(call, Embedding::forward)
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Piece("embedding", Box::new(|call| look_up(call, burn_lean::embedding)))
    }

    fn pytorch(&self, call: &mut Python) -> String {
        call.forward()
    }

    fn rust(&self, call: &mut Rust) -> String {
        call.layer("Embedding", format!("{}, {}", self.count, self.out), &[]);
        let lookup = call.either("$m.forward(".to_owned(), "burn_lean::embedding(&$m, ");
        match call.input(0).len() {
            1 => format!("{lookup}$0.unsqueeze_dim(1)).squeeze_dim::<2>(1)"),
            2 => format!("{lookup}$0)"),
            rank => format!("{lookup}$0.flatten(1, {})).reshape({})", rank - 1, call.shape()),
        }
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 4], "{ op = 'embedding', count = 9, out = 5 }", &[2, 3, 4, 5]);
    assert_refused(
        &[2, 3],
        "{ op = 'embedding', count = 9, out = 3 }, { op = 'relu', from = 'input' }",
        "holds tokens",
    );
}
