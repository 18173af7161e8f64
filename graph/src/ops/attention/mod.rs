//! Scaled dot-product attention of queries with keys and values, which may have fewer heads.
//!
//! All three are `[batch, heads, tokens, width]`, or with the key `heads` `[batch, tokens, width]`.

mod unfused_op;

use super::prelude::*;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;

inventory::submit!(Kind { names: "attention scaled_dot_product_attention", parse });

#[derive(Debug)]
struct Attention {
    heads: Option<Size>,
    is_causal: bool,
    /// How many of the latest keys a causal query sees.
    window: Option<usize>,
    has_mask: bool,
    has_bias: bool,
    scale: Option<f64>,
    dropout: f64,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.read_with(2, 2);
    if layer.keys.flag("fused") == Some(false) {
        return unfused_op::parse(layer);
    }
    let (has_mask, has_bias, keys) =
        (layer.read_operand("mask"), layer.read_operand("bias"), &mut layer.keys);
    let (heads, window) = (keys.size(&["heads", "num_heads"]), keys.count(&["window"]));
    let is_causal = keys.flag("causal").unwrap_or(window.is_some());
    if window.is_some() && !is_causal {
        keys.refuse("window", "a `window` is causal, so leave `causal = false` out".to_owned());
    }
    Arc::new(Attention {
        heads,
        is_causal,
        window,
        has_mask,
        has_bias,
        scale: keys.positive(&["scale"]),
        dropout: keys.rate("dropout").unwrap_or(0.0),
    })
}

impl Attention {
    /// Of queries, keys and values, each as `[batch, heads, tokens, width]`.
    fn by_head(&self, [q, k, v]: [&[usize]; 3]) -> Option<[[usize; 4]; 3]> {
        let Some(heads) = self.heads.map(Size::get) else {
            return Some([q.try_into().ok()?, k.try_into().ok()?, v.try_into().ok()?]);
        };
        let shared = k.get(2)? / (q.get(2)? / heads).max(1);
        let split = |dims: &[usize], heads: usize| match *dims {
            [batch, tokens, width] if width.is_multiple_of(heads) => {
                Some([batch, heads, tokens, width / heads])
            }
            _ => None,
        };
        Some([split(q, heads)?, split(k, shared)?, split(v, shared)?])
    }
}

/// Masks and a bias must broadcast to the scores.
fn check_against_scores(operands: &[Operand], dims: [usize; 4]) -> Result<(), Error> {
    let scores = checked("its scores", constants(&dims))?;
    operands.iter().try_for_each(|Operand { dims: own, sizes, name, .. }| {
        require(values(&broadcast(&scores, sizes, name)?) == dims, || {
            format!("`{name}` {} is larger than the scores {}", show(own), show(&dims))
        })
    })
}

impl Op for Attention {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let given = [0, 1, 2].map(|at| inputs[at].dims);
        let fits = |[q, k, v]: &[[usize; 4]; 3]| {
            k[..3] == v[..3] && [q[0], q[3]] == [k[0], k[3]] && q[1].is_multiple_of(k[1])
        };
        let [q, k, _] = self.by_head(given).filter(fits).ok_or_else(|| {
            let ([q, k, v], form) = (
                given.map(show),
                self.heads.map_or(
                    "[batch, heads, tokens, width], since `heads` is not set".to_owned(),
                    |heads| format!("[batch, tokens, width] with {} heads", heads.value()),
                ),
            );
            format!("queries {q}, keys {k} and values {v} do not fit each other as {form}")
        })?;
        require(!self.is_causal || q[2] == k[2], || {
            "`causal` needs as many keys as queries".into()
        })?;
        check_against_scores(&inputs[3..], [q[0], q[1], q[2], k[2]])?;
        let [queries, keys, values] = [0, 1, 2].map(|at| inputs[at].sizes);
        floats(match self.heads {
            // Keys and values of one width give the width of the queries.
            Some(_) if keys[2] == values[2] => queries.to_vec(),
            Some(_) => vec![queries[0], queries[1], queries[2] * values[2] / keys[2]],
            None => [&queries[..3], &values[3..]].concat(),
        })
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

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Piece(
            "Attention",
            Box::new(|mut call| {
                let [q, k, v] = [(); 3].map(|()| call.floats());
                let mut attention = burn_lean::Attention::new().dropout(if call.has_dropout {
                    self.dropout
                } else {
                    0.0
                });
                attention = self.scale.into_iter().fold(attention, burn_lean::Attention::scale);
                if self.is_causal {
                    attention = attention.causal();
                }
                attention = self.window.into_iter().fold(attention, burn_lean::Attention::window);
                if self.has_mask {
                    attention = attention.mask(call.inputs.remove(0).zeros());
                }
                if self.has_bias {
                    attention = attention
                        .bias(widened::<4>(call.inputs.remove(0).converted()).cast(q.dtype()));
                }
                vec![match self.heads.map(Size::get) {
                    Some(heads) => {
                        attention.forward_joined(heads, cast(q), cast(k), cast(v)).into()
                    }
                    None => attention.forward(cast(q), cast(k), cast(v)).into(),
                }]
            }),
        )
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let given = [(); 3].map(|()| call.floats());
        let shapes = given.each_ref().map(Tensor::shape);
        let [of_q, of_k, of_v] = self
            .by_head(shapes.each_ref().map(|shape| &shape[..]))
            .expect("the shapes were checked");
        let scores = [of_q[0], of_q[1], of_q[2], of_k[2]];
        let prepare = |x: Floats, [batch, heads, tokens, width]: [usize; 4]| {
            let x: Tensor<4> = match self.heads {
                Some(_) => cast::<1, 3>(x).reshape([batch, tokens, heads, width]).swap_dims(1, 2),
                None => cast(x),
            };
            match of_q[1] / heads {
                1 => x,
                group => x
                    .unsqueeze_dim::<5>(2)
                    .expand([batch, heads, group, tokens, width])
                    .reshape([batch, of_q[1], tokens, width]),
            }
        };
        let [q, k, v] = given;
        let (q, k, v) = (prepare(q, of_q), prepare(k, of_k), prepare(v, of_v));
        let masked = self.has_mask.then(|| call.inputs.remove(0).zeros::<4>().expand(scores));
        let hidden = match self.window.filter(|keys| *keys < scores[3]) {
            Some(keys) => Some(outside_window(masked, keys, scores, call.device)),
            None => masked,
        };
        let bias =
            self.has_bias.then(|| widened::<4>(call.inputs.remove(0).converted()).cast(q.dtype()));
        let options = AttentionModuleOptions {
            scale: self.scale,
            is_causal: self.is_causal,
            ..Default::default()
        };
        let y = if self.dropout > 0.0 && call.has_dropout {
            attention_with_dropout(q, k, v, hidden, bias, options, self.dropout)
        } else {
            attention(q, k, v, hidden, bias.map(|bias| bias.expand(scores)), options)
        };
        vec![if self.heads.is_some() {
            reshaped(y.swap_dims(1, 2), call.output).into()
        } else {
            y.into()
        }]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        call.field = (self.dropout > 0.0).then(|| format!("nn.Dropout({:?})", self.dropout));
        let dropout = if call.field.is_some() { "$m.p * self.training" } else { "0.0" };
        let (none, mut extra) = (|| "None".to_owned(), call.inputs[3..].iter().cloned());
        let [mask, bias] = [self.has_mask, self.has_bias]
            .map(|has| has.then(|| extra.next()).flatten().unwrap_or_else(none));
        format!(
            "attention({}, {}, {mask}, {bias}, {}, {}, {dropout}{})",
            call.inputs[..3].join(", "),
            self.heads.map_or_else(none, |heads| heads.to_string()),
            python_bool(self.is_causal),
            self.scale.map_or_else(none, python_float),
            self.window.map_or_else(String::new, |keys| format!(", window={keys}"))
        )
    }

    fn rust(&self, call: &mut Rust) -> String {
        if call.is_lean() {
            let operand = |at: usize, kinds| call.converted(at, kinds) + &call.widening(at, 4);
            let settings = [
                (self.is_causal && self.window.is_none()).then(|| ".causal()".to_owned()),
                self.window.map(|keys| format!(".window({keys})")),
                self.has_mask.then(|| {
                    format!(
                        ".mask({})",
                        operand(3, [".equal_elem(0.0)", ".equal_elem(0)", ".bool_not()"])
                    )
                }),
                self.has_bias.then(|| {
                    format!(
                        ".bias({}{})",
                        operand(call.inputs() - 1, ["", ".float()", ".float()"]),
                        call.cast()
                    )
                }),
            ];
            return lean_rust(settings.into_iter().flatten(), self.heads, self.scale, self.dropout);
        }
        let [queries, keys] = [0, 1].map(|at| call.input(at));
        // The heads of the queries, of the keys and of the values.
        let heads = match self.heads {
            Some(heads) if keys[2] == queries[2] => [heads; 3],
            Some(heads) => [heads, heads * keys[2] / queries[2], heads * keys[2] / queries[2]],
            None => [queries[1], keys[1], keys[1]],
        };
        let [q, k, v] = [0, 1, 2].map(|at| {
            let mut x = format!("${at}");
            if self.heads.is_some() {
                call.helper(SPLIT_HEADS);
                x = format!("split_heads({x}, {})", heads[at]);
            }
            // Where the two counts follow different sizes, editing those may make them differ.
            if heads[at] != heads[0]
                && (heads[at].value() < heads[0].value() || heads[at].names() != 0)
            {
                call.helper(REPEAT_HEADS);
                x = format!("repeat_heads({x}, {})", heads[0] / heads[at]);
            }
            x
        });
        let scores = call.of_shapes(|dims| {
            let tokens = |sizes: &[Size]| sizes[sizes.len() - 2];
            let heads = self.heads.unwrap_or(dims[0][1]);
            format!("{:?}", [dims[0][0], heads, tokens(dims[0]), tokens(dims[1])])
        });
        let operand = |is_there: bool, at: usize, kinds, cast: String| match is_there {
            true => format!(
                "Some({}{}{cast}.expand({scores}))",
                call.converted(at, kinds),
                call.widening(at, 4)
            ),
            false => "None".to_owned(),
        };
        let mut hidden = operand(
            self.has_mask,
            3,
            [".equal_elem(0.0)", ".equal_elem(0)", ".bool_not()"],
            String::new(),
        );
        let bias =
            operand(self.has_bias, call.inputs() - 1, ["", ".float()", ".float()"], call.cast());
        if let Some(keys) = self.window {
            call.helper(OUTSIDE_WINDOW);
            hidden = format!("Some(outside_window({hidden}, {keys}, {scores}, device))");
        }
        let scale =
            self.scale.map_or_else(String::new, |scale| format!("scale: Some({scale:?}), "));
        let options = match scale + if self.is_causal { "is_causal: true, " } else { "" } {
            fields if fields.is_empty() => "Default::default()".to_owned(),
            fields => format!(
                "burn::tensor::ops::AttentionModuleOptions {{ {fields}..Default::default() }}"
            ),
        };
        let arguments = format!("{q}, {k}, {v}, {hidden}, {bias}, {options}");
        let y = if self.dropout > 0.0 {
            call.helper(WITH_DROPOUT);
            format!("attention_with_dropout({arguments}, {:?})", self.dropout)
        } else {
            format!("burn::tensor::module::attention({arguments})")
        };
        if self.heads.is_some() { y + ".swap_dims(1, 2).flatten::<3>(2, 3)" } else { y }
    }
}

/// A call of [`burn_lean::Attention`], with further `settings` as calls of its methods.
fn lean_rust(
    settings: impl Iterator<Item = String>,
    heads: Option<Size>,
    scale: Option<f64>,
    dropout: f64,
) -> String {
    let usual = [
        scale.map(|scale| format!(".scale({scale:?})")),
        (dropout > 0.0).then(|| format!(".dropout({dropout:?})")),
    ];
    let forward = heads.map_or("forward(".to_owned(), |heads| format!("forward_joined({heads}, "));
    format!(
        "burn_lean::Attention::new(){}.{forward}$0, $1, $2)",
        String::from_iter(settings.chain(usual.into_iter().flatten()))
    )
}

const SPLIT_HEADS: &str = "
fn split_heads(x: Tensor<3>, heads: usize) -> Tensor<4> {
    let [batch, tokens, width] = x.dims();
    x.reshape([batch, tokens, heads, width / heads]).swap_dims(1, 2)
}";

const REPEAT_HEADS: &str = "
fn repeat_heads(x: Tensor<4>, times: usize) -> Tensor<4> {
    let [batch, heads, tokens, width] = x.dims();
    x.unsqueeze_dim::<5>(2).expand([batch, heads, times, tokens, width]).flatten(1, 2)
}";

const OUTSIDE_WINDOW: &str = include_str!("outside_window.rs");
const WITH_DROPOUT: &str = include_str!("with_dropout.rs");

// `stock` runs the very functions that are exported.
include!("outside_window.rs");
include!("with_dropout.rs");

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 5, 12],
        "{ op = 'split', names = ['q', 'k', 'v'], sizes = [8, 2, 2] }, { op = 'attention', with = ['k', 'v'], heads = 4, causal = true }",
        &[2, 5, 8],
    );
    assert_runs(
        &[2, 3, 4, 4],
        "{ op = 'attention', with = ['input', 'input'], mask = 'input', bias = 'input' }",
        &[2, 3, 4, 4],
    );
    assert_runs(
        &[2, 3, 9, 4],
        "{ op = 'attention', with = ['input', 'input'], window = 3 }",
        &[2, 3, 9, 4],
    );
    assert_refused(
        &[2, 3, 4],
        "{ op = 'attention', with = ['input', 'input'] }",
        "`heads` is not set",
    );
}
