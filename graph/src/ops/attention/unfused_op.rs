//! `attention` with `fused = false`: two matmuls and a softmax, as most Burn models write it.

use super::SPLIT_HEADS;
use crate::ops::prelude::*;

#[derive(Debug)]
struct Unfused {
    heads: Option<Size>,
    has_bias: bool,
    scale: Option<f64>,
    is_causal: bool,
    fill: f64,
    is_quiet: bool,
    dropout: f64,
}

/// Its inputs are the queries, the keys, the values, perhaps a bias, and then the masks.
pub(super) fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let (has_bias, keys) = (layer.read_operand("bias"), &mut layer.keys);
    layer.with.extend(keys.names("hide").unwrap_or_default());
    Arc::new(Unfused {
        heads: keys.size(&["heads", "num_heads"]),
        has_bias,
        scale: keys.positive(&["scale"]),
        is_causal: keys.flag("causal").unwrap_or(false),
        fill: keys.number(&["fill"]).unwrap_or(f64::NEG_INFINITY),
        is_quiet: keys.flag("quiet").unwrap_or(false),
        dropout: keys.rate("dropout").unwrap_or(0.0),
    })
}

impl Unfused {
    /// Takes the queries, keys and values, the bias, and the masks.
    fn operands(&self, call: &mut Call) -> ([Floats; 3], Option<Tensor<4>>, Vec<Tensor<4, Bool>>) {
        let given = [(); 3].map(|()| call.floats());
        let bias = self
            .has_bias
            .then(|| widened::<4>(call.inputs.remove(0).converted()).cast(given[0].dtype()));
        (given, bias, call.inputs.drain(..).map(Any::non_zeros).collect())
    }
}

impl Op for Unfused {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let by_head = |at: usize| match (self.heads.map(Size::get), inputs[at].dims) {
            (Some(heads), &[batch, tokens, width]) if width.is_multiple_of(heads) => {
                Some([batch, heads, tokens, width / heads])
            }
            (None, dims) => dims.try_into().ok(),
            _ => None,
        };
        let all = || Some([by_head(0)?, by_head(1)?, by_head(2)?]);
        let fits =
            |[q, k, v]: &[[usize; 4]; 3]| k[..3] == v[..3] && q[..2] == k[..2] && q[3] == k[3];
        let [q, k, _] = all().filter(fits).ok_or_else(|| {
            let [q, k, v] = [0, 1, 2].map(|at| show(inputs[at].dims));
            format!(
                "queries {q}, keys {k} and values {v} must be [batch, heads, tokens, width] with the same heads, or with \
                 `heads` [batch, tokens, width]"
            )
        })?;
        require(!self.is_causal || q[2] == k[2], || {
            "`causal` needs as many keys as queries".into()
        })?;
        super::check_against_scores(&inputs[3..], [q[0], q[1], q[2], k[2]])?;
        let (queries, values) = (inputs[0].sizes, inputs[2].sizes);
        floats([&queries[..queries.len() - 1], &values[values.len() - 1..]].concat())
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits {
            any_kind_from: 3,
            differs_in_training: self.dropout > 0.0,
            ..Traits::keeping(3).in_half()
        }
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (given, bias, hidden) = self.operands(&mut call);
        let by_head = given.map(|x| match self.heads.map(Size::get) {
            Some(heads) => cast::<1, 3>(x).reshape([0, 0, heads as i64, -1]).swap_dims(1, 2),
            None => cast(x),
        });
        let Self { scale, is_causal, fill, is_quiet, dropout, .. } = *self;
        let dropout = if call.has_dropout { dropout } else { 0.0 };
        let y = unfused_attention(
            by_head,
            bias,
            hidden,
            AttentionSettings { scale, is_causal, fill, is_quiet, dropout },
        );
        vec![if self.heads.is_some() {
            reshaped(y.swap_dims(1, 2), call.output).into()
        } else {
            y.into()
        }]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        use burn_lean::Attention;
        let form = |mut call: Call| {
            let ([q, k, v], bias, hidden) = self.operands(&mut call);
            let mut attention = Attention::new().fill(self.fill).dropout(if call.has_dropout {
                self.dropout
            } else {
                0.0
            });
            attention = self.scale.into_iter().fold(attention, Attention::scale);
            attention = bias.into_iter().fold(attention, Attention::bias);
            attention = hidden.into_iter().fold(attention, Attention::mask);
            if self.is_causal {
                attention = attention.causal();
            }
            if self.is_quiet {
                attention = attention.quiet_softmax();
            }
            vec![match self.heads.map(Size::get) {
                Some(heads) => attention.forward_joined(heads, cast(q), cast(k), cast(v)).into(),
                None => attention.forward(cast(q), cast(k), cast(v)).into(),
            }]
        };
        Lean::Piece("Attention", Box::new(form))
    }

    fn pytorch(&self, call: &mut Python) -> String {
        call.field = Some(format!("nn.Dropout({:?})", self.dropout));
        let (bias, hidden) = call.inputs[3..].split_at(self.has_bias.into());
        format!(
            "unfused_attention([{}], {}, {}, [{}], {}, {}, {}, {}, $m)",
            call.inputs[..3].join(", "),
            self.heads.map_or("None".to_owned(), |heads| heads.to_string()),
            bias.first().map_or("None", String::as_str),
            hidden.join(", "),
            self.scale.map_or("None".to_owned(), python_float),
            python_bool(self.is_causal),
            python_float(self.fill),
            python_bool(self.is_quiet),
        )
    }

    fn rust(&self, call: &mut Rust) -> String {
        if call.is_lean() {
            let mask = |at| {
                format!(
                    ".mask({}{})",
                    call.converted(at, [".not_equal_elem(0.0)", ".not_equal_elem(0)", ""]),
                    call.widening(at, 4)
                )
            };
            let settings = [
                Some(format!(".fill({})", rust_float(self.fill))),
                self.is_causal.then(|| ".causal()".to_owned()),
                self.is_quiet.then(|| ".quiet_softmax()".to_owned()),
                self.has_bias.then(|| {
                    format!(".bias({}{}{})", call.floats(3), call.widening(3, 4), call.cast())
                }),
            ];
            let masks = (3 + usize::from(self.has_bias)..call.inputs()).map(mask);
            return super::lean_rust(
                settings.into_iter().flatten().chain(masks),
                self.heads,
                self.scale,
                self.dropout,
            );
        }
        call.helper(UNFUSED);
        let by_head = [0, 1, 2].map(|at| match self.heads {
            Some(heads) => {
                call.helper(SPLIT_HEADS);
                format!("split_heads(${at}, {heads})")
            }
            None => format!("${at}"),
        });
        let bias = match self.has_bias {
            true => format!("Some({}{}{})", call.floats(3), call.widening(3, 4), call.cast()),
            false => "None".to_owned(),
        };
        let mask = |at| {
            call.converted(at, [".not_equal_elem(0.0)", ".not_equal_elem(0)", ""])
                + &call.widening(at, 4)
        };
        let hidden = Vec::from_iter((3 + usize::from(self.has_bias)..call.inputs()).map(mask));
        let Self { scale, is_causal, fill, is_quiet, dropout, .. } = *self;
        let y = format!(
            "unfused_attention([{}], {bias}, vec![{}], AttentionSettings {{ scale: {scale:?}, is_causal: {is_causal}, \
             fill: {}, is_quiet: {is_quiet}, dropout: {dropout:?} }})",
            by_head.join(", "),
            hidden.join(", "),
            rust_float(fill),
        );
        if self.heads.is_some() { y + ".swap_dims(1, 2).flatten::<3>(2, 3)" } else { y }
    }
}

const UNFUSED: &str = include_str!("unfused.rs");

// `stock` runs the very function that is exported.
include!("unfused.rs");

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    let layer = |keys: &str| {
        format!("{{ op = 'attention', fused = false, with = ['input', 'input'], {keys} }}")
    };
    assert_runs(&[2, 5, 12], &layer("heads = 3, causal = true, quiet = true"), &[2, 5, 12]);
    assert_runs(
        &[2, 3, 4, 4],
        &layer("hide = ['input', 'input'], fill = -1e4, bias = 'input'"),
        &[2, 3, 4, 4],
    );
    assert_refused(&[2, 5, 12], &layer("heads = 5"), "with the same heads");
}
