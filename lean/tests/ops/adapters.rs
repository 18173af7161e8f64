//! Every op on modules that went through Burn's `apply_lora`, `apply_qlora` or `quantize_weights`.

use crate::common::*;
use burn::module::{Lora, QLora, Quantizer};
use burn::nn::conv::Conv2dConfig;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::quantization::{Calibration, QuantScheme, QuantValue, ScaleDtype};
use burn_lean::{Activation, Fused, Lean, Masks, Norm, Projection};
use fastrand::Rng;

/// Sizes must be multiples of 16.
fn quantizer(rng: &mut Rng) -> Quantizer {
    let value =
        [QuantValue::Q8S, QuantValue::Q4S, QuantValue::Q4F, QuantValue::Q2S][rng.usize(..4)];
    let scheme = QuantScheme::default().with_value(value);
    let scheme = match rng.u8(..4) {
        0 => scheme,
        1 => scheme.per_block([16], ScaleDtype::F16),
        _ => scheme.per_block([16], ScaleDtype::F32),
    };
    Quantizer::new(Calibration::MinMax, scheme)
}

fn adapted<M: Module>(module: M, rng: &mut Rng) -> M {
    let (module, lora) = (perturbed(module), Lora::new(rng.usize(1..9), 1.0 + rng.f64()));
    perturbed(if rng.u8(..3) == 0 {
        module.apply_lora(lora)
    } else {
        module.apply_qlora(QLora::new(lora, quantizer(rng)))
    })
}

/// Sometimes enough for a matrix to be dequantized in several blocks.
fn width(rng: &mut Rng) -> usize {
    16 * if rng.bool() { rng.usize(1..4) } else { rng.usize(10..24) }
}

#[test]
fn an_adapted_linear_layer_is_burns_alone_activated_and_as_a_head() {
    for_each_case(160, |rng, device| {
        let (inputs, outputs, rows) = (width(rng), width(rng), rng.usize(1..30));
        let layer =
            adapted(LinearConfig::new(inputs, outputs).with_bias(rng.bool()).init(device), rng);
        assert_eq!(weights(&layer).len(), 2);
        let (x, targets) = (leaf([rows, inputs], device), labels([rows], outputs, device));
        let (lean, burns) = (|| Projection::new(&layer), || layer.forward(x.clone()));
        assert_same_module(&layer, [flat(&x)], || lean().forward(x.clone()), burns);
        assert_same_module(
            &layer,
            [flat(&x)],
            || lean().forward_activated(x.clone(), Activation::Tanh),
            || burns().tanh(),
        );
        assert_same_module(
            &layer,
            [flat(&x)],
            || lean().cross_entropy(x.clone(), targets.clone()) * 30.0,
            || CrossEntropyLossConfig::new().init(device).forward(burns(), targets.clone()) * 30.0,
        );
    });
}

#[test]
fn an_adapted_table_is_burns_as_an_embedding_and_as_a_tied_head() {
    for_each_case(120, |rng, device| {
        let (count, width) = (width(rng), width(rng));
        let table = adapted(EmbeddingConfig::new(count, width).init(device), rng);
        let (tokens, x) = (labels([2, 7], count, device), leaf([14, width], device));
        assert_same_module(
            &table,
            [],
            || burn_lean::embedding(&table, tokens.clone()),
            || table.forward(tokens.clone()),
        );
        let (input, targets) =
            (|| x.clone() / (width as f64).sqrt(), || tokens.clone().flatten(0, 1));
        let logits = || input().matmul(table.weight.val().transpose());
        assert_same_module(
            &table,
            [flat(&x)],
            || Projection::tied(&table).forward(input()),
            logits,
        );
        assert_same_module(
            &table,
            [flat(&x)],
            || Projection::tied(&table).cross_entropy(input(), targets()) * 30.0,
            || CrossEntropyLossConfig::new().init(device).forward(logits(), targets()) * 30.0,
        );
    });
}

/// The same module with its quantized weights in floats, since Burn's own layers cannot all read them.
fn dequantized<M: Module>(module: &M) -> M {
    struct Floats;
    impl burn::module::ModuleMapper for Floats {
        fn map_float<const D: usize>(
            &mut self,
            param: burn::module::Param<Tensor<D>>,
        ) -> burn::module::Param<Tensor<D>> {
            param.map(Tensor::dequantize)
        }
    }
    module.clone().map(&mut Floats)
}

#[test]
fn norms_and_convolutions_take_quantized_weights() {
    macro_rules! check {
        ($module:expr, $rng:expr, $x:expr, |$own:ident| $lean:expr) => {
            let $own = &adapted($module, $rng);
            assert_same_module(
                $own,
                [flat(&$x)],
                || $lean,
                || dequantized($own).forward($x.clone()),
            );
        };
    }
    for_each_case(24, |rng, device| {
        let x = leaf([2, 16, 3, 32], device);
        check!(LayerNormConfig::new(32).init(device), rng, x, |norm| Lean(norm).forward(x.clone()));
        check!(RmsNormConfig::new(32).init(device), rng, x, |norm| Norm::rms(norm)
            .forward(x.clone()));
        check!(GroupNormConfig::new(4, 16).init(device), rng, x, |norm| Norm::group(norm)
            .forward(x.clone()));
        check!(BatchNormConfig::new(16).init(device), rng, x, |norm| Fused::new()
            .norm(norm)
            .forward(x.clone()));
        check!(Conv2dConfig::new([16, 16], [2, 16]).init(device), rng, x, |conv| burn_lean::conv(
            conv,
            x.clone()
        ));
    });
}

#[test]
fn adapted_composite_modules_are_burns() {
    for_each_case(24, |rng, device| {
        let x = leaf([2, 5, 16], device);
        let encoder = adapted(
            TransformerEncoderConfig::new(16, 32, 2, 1)
                .with_dropout(0.0)
                .with_activation(activation::ActivationConfig::Tanh)
                .init(device),
            rng,
        );
        let burns = || dequantized(&encoder).forward(TransformerEncoderInput::new(x.clone()));
        assert_same_module(
            &encoder,
            [flat(&x)],
            || Lean(&encoder).forward(x.clone(), Masks::new()),
            burns,
        );
        assert_same_module(
            &encoder,
            [flat(&x)],
            || Lean(&encoder).forward_checkpointed(x.clone(), Masks::new()),
            burns,
        );
        let lstm = adapted(LstmConfig::new(16, 16, true).init(device), rng);
        assert_same_module(
            &lstm,
            [flat(&x)],
            || Lean(&lstm).forward(x.clone(), None).0,
            || dequantized(&lstm).forward(x.clone(), None).0,
        );
    });
}
