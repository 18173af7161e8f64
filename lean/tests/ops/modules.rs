//! The lean forms of Burn's composite modules, with every setting of theirs.

use crate::common::*;
use burn::nn::activation::ActivationConfig;
use burn::nn::attention::{MhaInput, MultiHeadAttentionConfig, generate_autoregressive_mask};
use burn::nn::conv::{ConvTranspose1dConfig, ConvTranspose2dConfig, ConvTranspose3dConfig};
use burn::nn::transformer::*;
use burn::nn::*;
use burn::prelude::*;
use burn_lean::{Lean, Masks};
use fastrand::Rng;

/// A third of the places are hidden, so a short row is often hidden as a whole.
fn mask<const D: usize>(
    rng: &mut Rng,
    dims: [usize; D],
    device: &Device,
) -> Option<Tensor<D, Bool>> {
    rng.bool().then(|| normal(dims, device).greater_elem(0.4))
}

fn activation(rng: &mut Rng, width: usize, device: &Device) -> ActivationConfig {
    match rng.u8(..6) {
        // On a GPU, Burn's exact one has the gradient of the approximation.
        0 if !burn_lean::has_gpu_kernels(device) => ActivationConfig::Gelu,
        0 | 1 => ActivationConfig::GeluApproximate,
        2 => ActivationConfig::Tanh,
        3 => ActivationConfig::Sigmoid,
        4 => SwiGluConfig::new(width, width).into(),
        _ => SoftplusConfig::new().into(),
    }
}

/// `input` with each setter applied whose mask is there.
macro_rules! masked {
    ($input:expr, $($setter:ident: $mask:expr),*) => {{
        let input = $input;
        $(let input = $mask.clone().into_iter().fold(input, |input, mask| input.$setter(mask));)*
        input
    }};
}

#[test]
fn multi_head_attention_is_burns_even_where_a_query_sees_no_key() {
    for_each_case(160, |rng, device| {
        let [batch, queries, keys, heads] = [3, 9, 7, 3].map(|most| rng.usize(1..=most));
        let width = heads * rng.usize(1..9);
        let config = MultiHeadAttentionConfig::new(width, heads)
            .with_dropout(0.0)
            .with_quiet_softmax(rng.bool())
            .with_min_float([-1e4, -2.0, -300.0][rng.usize(..3)])
            .with_key_bias(rng.bool())
            .with_output_bias(rng.bool());
        let module = perturbed(config.init(device));
        let [query, key, value] =
            [queries, keys, keys].map(|len| leaf([batch, len, width], device));
        let (pad, attn) =
            (mask(rng, [batch, keys], device), mask(rng, [batch, queries, keys], device));
        let input = masked!(MhaInput::new(query.clone(), key.clone(), value.clone()), mask_pad: pad, mask_attn: attn);
        assert_same_module(
            &module,
            [&query, &key, &value].map(flat),
            || {
                Lean(&module).forward(
                    query.clone(),
                    key.clone(),
                    value.clone(),
                    Masks::new().pad(pad).attn(attn),
                )
            },
            || module.forward(input).context,
        );
    });
}

#[test]
fn an_encoder_is_burns() {
    for_each_case(80, |rng, device| {
        let [batch, tokens, heads, layers] = [3, 12, 3, 2].map(|most| rng.usize(1..=most));
        let (width, inner) = (heads * rng.usize(4..9), rng.usize(1..40));
        let config = TransformerEncoderConfig::new(width, inner, heads, layers)
            .with_norm_first(rng.bool())
            .with_quiet_softmax(rng.bool())
            .with_layer_norm_eps([1e-5, 0.3][rng.usize(..2)])
            .with_activation(activation(rng, inner, device));
        // A frozen module does not drop, so only then can the rate be above 0.
        let module = match rng.u8(..4) {
            0 => config.with_dropout(0.5).init(device).freeze(),
            _ => perturbed(config.with_dropout(0.0).init(device)),
        };
        let (x, pad, is_causal) =
            (leaf([batch, tokens, width], device), mask(rng, [batch, tokens], device), rng.bool());
        let attn = is_causal.then(|| generate_autoregressive_mask(batch, tokens, device));
        let input =
            || masked!(TransformerEncoderInput::new(x.clone()), mask_pad: pad, mask_attn: attn);
        let masks =
            || if is_causal { Masks::new().causal() } else { Masks::new() }.pad(pad.clone());
        let (lean, burns) = (Lean(&module), || module.forward(input()));
        assert_same_module(&module, [flat(&x)], || lean.forward(x.clone(), masks()), burns);
        assert_same_module(
            &module,
            [flat(&x)],
            || lean.forward_checkpointed(x.clone(), masks()),
            burns,
        );
        let layer = &module.layers[0];
        assert_same_module(
            layer,
            [flat(&x)],
            || Lean(layer).forward(x.clone(), masks()),
            || layer.forward(x.clone(), pad.clone(), attn.clone()),
        );
    });
}

#[test]
fn a_decoder_is_burns() {
    for_each_case(40, |rng, device| {
        let [batch, tokens, remembered, heads, layers] =
            [3, 9, 7, 2, 2].map(|most| rng.usize(1..=most));
        let (width, inner) = (heads * rng.usize(4..9), rng.usize(1..40));
        let config = TransformerDecoderConfig::new(width, inner, heads, layers)
            .with_dropout(0.0)
            .with_norm_first(rng.bool())
            .with_quiet_softmax(rng.bool())
            .with_activation(activation(rng, inner, device));
        let module = perturbed(config.init(device));
        let [x, memory] = [tokens, remembered].map(|len| leaf([batch, len, width], device));
        let [pad, memory_pad] = [tokens, remembered].map(|len| mask(rng, [batch, len], device));
        let [attn, memory_attn] =
            [tokens, remembered].map(|len| mask(rng, [batch, tokens, len], device));
        let burns = || {
            module.forward(masked!(
                TransformerDecoderInput::new(x.clone(), memory.clone()),
                target_mask_pad: pad, target_mask_attn: attn, memory_mask_pad: memory_pad, memory_mask_attn: memory_attn
            ))
        };
        let masks = Masks::new().pad(pad.clone()).attn(attn.clone());
        let memory_masks = Masks::new().pad(memory_pad.clone()).attn(memory_attn.clone());
        for forward in
            [Lean::<TransformerDecoder>::forward, Lean::<TransformerDecoder>::forward_checkpointed]
        {
            let lean = || {
                forward(
                    &Lean(&module),
                    x.clone(),
                    masks.clone(),
                    memory.clone(),
                    memory_masks.clone(),
                )
            };
            assert_same_module(&module, [&x, &memory].map(flat), lean, burns);
        }
    });
}

#[test]
fn a_recomputed_encoder_drops_the_same_values_in_both_passes() {
    for_each_case(4, |_, device| {
        let module =
            perturbed(TransformerEncoderConfig::new(16, 32, 2, 2).with_dropout(0.3).init(device));
        let (x, lean) = (leaf([2, 9, 16], device), Lean(&module));
        let loss = |x: Tensor<3>, seed: u64| {
            device.seed(seed);
            weighted_sum(lean.forward_checkpointed(x, Masks::new()))
        };
        let at = |x: Tensor<3>, seed: u64| values(loss(x, seed))[0];
        assert_ne!(at(x.clone(), 1), at(x.clone(), 2));
        // Along the gradient, the loss rises by the gradient's squared norm.
        let gradient = Tensor::from_inner(x.grad(&loss(x.clone(), 3).backward()).unwrap());
        let [above, below] = [0.01, -0.01].map(|step| at(x.clone() + gradient.clone() * step, 3));
        assert_within(
            0.05,
            &[(above - below) / 0.02],
            &values(gradient.square().sum()),
            "the slope",
        );
    });
}

#[test]
fn the_feed_forward_blocks_are_burns() {
    for_each_case(40, |rng, device| {
        let [rows, width, inner] = [30, 20, 50].map(|most| rng.usize(1..=most));
        let x = leaf([2, rows, width], device);
        let gated = perturbed(SwiGluConfig::new(width, inner).with_bias(rng.bool()).init(device));
        assert_same_module(
            &gated,
            [flat(&x)],
            || Lean(&gated).forward(x.clone()),
            || gated.forward(x.clone()),
        );
        let config = PositionWiseFeedForwardConfig::new(width, inner).with_dropout(0.0);
        let block = perturbed(config.with_activation(activation(rng, inner, device)).init(device));
        assert_same_module(
            &block,
            [flat(&x)],
            || Lean(&block).forward(x.clone()),
            || block.forward(x.clone()),
        );
    });
}

#[test]
fn the_transposed_convolutions_are_burns() {
    macro_rules! check {
        ($module:expr, $x:expr) => {
            let (module, x) = ($module, $x);
            assert_same_module(
                &module,
                [flat(&x)],
                || burn_lean::conv(&module, x.clone()),
                || module.forward(x.clone()),
            );
        };
    }
    for_each_case(40, |rng, device| {
        let [stride, dilation, groups, kernel] = [3, 2, 2, 3].map(|most| rng.usize(1..=most));
        let (padding, extra, channels) =
            (rng.usize(..2), rng.usize(..stride), [2 * groups, 3 * groups]);
        let line = ConvTranspose1dConfig::new(channels, kernel)
            .with_stride(stride)
            .with_dilation(dilation);
        let line = line
            .with_groups(groups)
            .with_padding(padding)
            .with_padding_out(extra)
            .with_bias(rng.bool());
        check!(line.init(device), leaf([2, channels[0], 7], device));
        let plane = ConvTranspose2dConfig::new(channels, [kernel, 2])
            .with_stride([stride, 1])
            .with_groups(groups);
        let plane = plane
            .with_dilation([1, dilation])
            .with_padding([0, padding])
            .with_padding_out([extra, 0]);
        check!(plane.init(device), leaf([2, channels[0], 5, 6], device));
        let volume = ConvTranspose3dConfig::new(channels, [2, kernel, 1])
            .with_groups(groups)
            .with_padding([padding; 3]);
        check!(volume.init(device), leaf([1, channels[0], 4, 5, 3], device));
    });
}

fn joined(parts: impl IntoIterator<Item = Tensor<1>>) -> Tensor<1> {
    Tensor::cat(parts.into_iter().collect(), 0)
}

fn all_of<const D: usize>((y, state): (Tensor<3>, LstmState<D>)) -> Tensor<1> {
    joined([y.flatten(0, 2), state.cell.flatten(0, D - 1), state.hidden.flatten(0, D - 1)])
}

/// A setting that the kernels lack comes in one case of eight.
fn rarely(rng: &mut Rng) -> bool {
    rng.u8(..8) == 0
}

#[test]
fn an_lstm_is_burns() {
    for_each_case(200, |rng, device| {
        let [batch, tokens, inputs, units] = [9, 20, 12, 40].map(|most| rng.usize(1..=most));
        let config = LstmConfig::new(inputs, units, rng.bool())
            .with_batch_first(rng.bool())
            .with_reverse(rng.bool())
            .with_clip(rarely(rng).then_some(0.4))
            .with_input_forget(rarely(rng))
            .with_cell_activation(if rarely(rng) {
                ActivationConfig::Gelu
            } else {
                ActivationConfig::Tanh
            });
        let mut module = perturbed(config.init(device));
        // That gate is then not used, and has no gradient.
        if config.input_forget || rarely(rng) {
            module.forget_gate = module.forget_gate.freeze();
        }
        let x = leaf(
            if config.batch_first { [batch, tokens, inputs] } else { [tokens, batch, inputs] },
            device,
        );
        let first = rng.bool().then(|| [(); 2].map(|_| leaf([batch, units], device)));
        let state = || first.clone().map(|[cell, hidden]| LstmState::new(cell, hidden));
        let leaves = || first.iter().flatten().map(flat).chain([flat(&x)]);
        let (lean, burns) =
            (|| Lean(&module).forward(x.clone(), state()), || module.forward(x.clone(), state()));
        assert_same_module(&module, leaves(), || all_of(lean()), || all_of(burns()));
        assert_same_module(&module, leaves(), || lean().0, || burns().0);
        assert_same_module(&module, leaves(), || lean().1.hidden, || burns().1.hidden);
    });
}

#[test]
fn a_gru_is_burns() {
    for_each_case(200, |rng, device| {
        let [batch, tokens, inputs, units] = [9, 20, 12, 40].map(|most| rng.usize(1..=most));
        let config = GruConfig::new(inputs, units, rng.bool())
            .with_reset_after(!rarely(rng))
            .with_clip(rarely(rng).then_some(0.4));
        let module =
            if rarely(rng) { config.init(device).freeze() } else { perturbed(config.init(device)) };
        let (x, state) = (
            leaf([batch, tokens, inputs], device),
            rng.bool().then(|| leaf([batch, units], device)),
        );
        assert_same_module(
            &module,
            state.iter().map(flat).chain([flat(&x)]),
            || Lean(&module).forward(x.clone(), state.clone()),
            || module.forward(x.clone(), state.clone()),
        );
    });
}

#[test]
fn the_bidirectional_layers_are_burns() {
    for_each_case(24, |rng, device| {
        let ([batch, tokens, inputs, units], is_batch_first) =
            ([4, 7, 6, 9].map(|most| rng.usize(1..=most)), rng.bool());
        let x = leaf(
            if is_batch_first { [batch, tokens, inputs] } else { [tokens, batch, inputs] },
            device,
        );
        let first = rng.bool().then(|| leaf([2, batch, units], device));
        let leaves = || first.iter().chain([&x]).map(flat);

        let lstm = perturbed(
            BiLstmConfig::new(inputs, units, true).with_batch_first(is_batch_first).init(device),
        );
        let state = || first.clone().map(|own| LstmState::new(own.clone().sin(), own));
        assert_same_module(
            &lstm,
            leaves(),
            || all_of(Lean(&lstm).forward(x.clone(), state())),
            || all_of(lstm.forward(x.clone(), state())),
        );
        let gru = perturbed(
            BiGruConfig::new(inputs, units, true).with_batch_first(is_batch_first).init(device),
        );
        let both =
            |(y, last): (Tensor<3>, Tensor<3>)| joined([y, last].map(|own| own.flatten(0, 2)));
        assert_same_module(
            &gru,
            leaves(),
            || both(Lean(&gru).forward(x.clone(), first.clone())),
            || both(gru.forward(x.clone(), first.clone())),
        );
    });
}

#[test]
fn a_segment_takes_an_optional_state() {
    for_each_case(8, |rng, device| {
        let (lstm, x) = (LstmConfig::new(3, 4, true).init(device), leaf([5, 6, 3], device));
        let first = rng.bool().then(|| leaf([5, 4], device));
        let inputs =
            || (x.clone(), first.clone().map(|own| LstmState::new(own.clone().sin(), own)));
        let forward =
            |lstm: &Lstm, (x, state): (Tensor<3>, Option<LstmState<2>>)| lstm.forward(x, state);
        let (leaves, burns) =
            (|| first.iter().map(flat).chain([flat(&x)]), || all_of(forward(&lstm, inputs())));
        assert_same_module(
            &lstm,
            leaves(),
            || all_of(burn_lean::checkpoint(&lstm, inputs(), forward).unwrap()),
            burns,
        );
        assert_same_module(
            &lstm,
            leaves(),
            || all_of(burn_lean::chunked(&lstm, inputs(), 2, forward).unwrap()),
            burns,
        );
    });
}
