//! Models of sequences, written in the ways that Burn's users write them.

use crate::{Example, Size, integers, normal};
use burn::module::Lora;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::loss::{BinaryCrossEntropyLossConfig, CrossEntropyLossConfig};
use burn::nn::transformer::*;
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::activation::{gelu, softmax};

const WORDS: usize = 300;
const WIDTH: usize = 64;

fn tokens(device: &Device, size: Size, name: &str) -> Tensor<2, Int> {
    integers([size("batch", 4), size(name, 32)], WORDS, device)
}

fn next_token_loss(
    config: CrossEntropyLossConfig,
    logits: Tensor<3>,
    targets: Tensor<2, Int>,
) -> Tensor<1> {
    config.init(&logits.device()).forward(logits.flatten(0, 1), targets.flatten(0, 1))
}

#[derive(Module, Debug)]
pub struct Lm {
    words: Embedding,
    positions: Embedding,
    encoder: TransformerEncoder,
    head: Linear,
}

impl Example for Lm {
    type Batch = [Tensor<2, Int>; 2];
    const HAS: &[&str] = &[
        "name = \"encoder.layers\"",
        "repeat = 3",
        "op = \"attention\"",
        "ignore_index = 0",
        "max = 128",
    ];

    fn new(device: &Device) -> Self {
        Self {
            words: EmbeddingConfig::new(WORDS, WIDTH).init(device),
            positions: EmbeddingConfig::new(128, WIDTH).init(device),
            encoder: TransformerEncoderConfig::new(WIDTH, 256, 4, 3).init(device),
            head: LinearConfig::new(WIDTH, WORDS).init(device),
        }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        [(); 2].map(|_| tokens(device, size, "tokens"))
    }

    fn loss(&self, [tokens, targets]: Self::Batch) -> Tensor<1> {
        let ([batch, len], device) = (tokens.dims(), tokens.device());
        let positions =
            Tensor::arange(0..len as i64, &device).reshape([1, len]).repeat_dim(0, batch);
        let x = self.words.forward(tokens.clone()) + self.positions.forward(positions);
        let x =
            self.encoder.forward(TransformerEncoderInput::new(x).mask_pad(tokens.equal_elem(0)));
        next_token_loss(
            CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![0])),
            self.head.forward(x),
            targets,
        )
    }
}

#[derive(Module, Debug)]
pub struct Adapted {
    base: Lm,
}

impl Example for Adapted {
    type Batch = <Lm as Example>::Batch;
    const HAS: &[&str] = &["lora = 4", "trainable = false"];

    fn new(device: &Device) -> Self {
        Self { base: Lm::new(device).apply_lora(Lora::new(4, 8.0)) }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        Lm::batch(device, size)
    }

    fn loss(&self, batch: Self::Batch) -> Tensor<1> {
        self.base.loss(batch)
    }
}

#[derive(Module, Debug)]
pub struct Translator {
    words: Embedding,
    positions: PositionalEncoding,
    encoder: TransformerEncoder,
    decoder: TransformerDecoder,
    head: Linear,
}

impl Example for Translator {
    type Batch = [Tensor<2, Int>; 3];
    const HAS: &[&str] =
        &["weights = \"words\"", "causal = true", "label_smoothing = 0.1", "source = 32"];

    fn new(device: &Device) -> Self {
        Self {
            words: EmbeddingConfig::new(WORDS, WIDTH).init(device),
            positions: PositionalEncodingConfig::new(WIDTH)
                .with_max_sequence_size(200)
                .init(device),
            encoder: TransformerEncoderConfig::new(WIDTH, 128, 4, 2)
                .with_norm_first(true)
                .init(device),
            decoder: TransformerDecoderConfig::new(WIDTH, 128, 4, 2)
                .with_quiet_softmax(true)
                .init(device),
            head: LinearConfig::new(WIDTH, WORDS).with_bias(false).init(device),
        }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        ["source", "target", "target"].map(|name| tokens(device, size, name))
    }

    fn loss(&self, [source, target, next]: Self::Batch) -> Tensor<1> {
        let embedded = |tokens| self.positions.forward(self.words.forward(tokens) * 8.0);
        let mask =
            generate_autoregressive_mask(target.dims()[0], target.dims()[1], &target.device());
        let memory = self.encoder.forward(TransformerEncoderInput::new(embedded(source)));
        let x = self
            .decoder
            .forward(TransformerDecoderInput::new(embedded(target), memory).target_mask_attn(mask));
        next_token_loss(
            CrossEntropyLossConfig::new().with_smoothing(Some(0.1)),
            self.head.forward(x),
            next,
        )
    }
}

#[derive(Module, Debug)]
struct Block {
    attention_norm: RmsNorm,
    qkv: Linear,
    out: Linear,
    mlp_norm: RmsNorm,
    gated: SwiGlu,
    down: Linear,
}

impl Block {
    fn forward(&self, x: Tensor<3>, rotary: &RotaryEncoding) -> Tensor<3> {
        let [batch, len, _] = x.dims();
        let parts = self.qkv.forward(self.attention_norm.forward(x.clone())).chunk(3, 2);
        let [q, k, v] = [0, 1, 2]
            .map(|at| parts[at].clone().reshape([batch, len, 4, WIDTH / 4]).swap_dims(1, 2));
        let scores = rotary.forward(q).matmul(rotary.forward(k).transpose()) / 4.0;
        let later = Tensor::<2, Bool>::tril_mask([len, len], 0, &x.device());
        let weights = softmax(scores.mask_fill(later.unsqueeze(), f32::NEG_INFINITY), 3);
        let x =
            x + self.out.forward(weights.matmul(v).swap_dims(1, 2).reshape([batch, len, WIDTH]));
        x.clone() + self.down.forward(self.gated.forward(self.mlp_norm.forward(x)))
    }
}

/// Attention by hand, rotary positions and a tied head.
#[derive(Module, Debug)]
pub struct Handwritten {
    words: Embedding,
    rotary: RotaryEncoding,
    blocks: Vec<Block>,
    norm: RmsNorm,
}

impl Example for Handwritten {
    type Batch = Tensor<2, Int>;
    const HAS: &[&str] = &[
        "op = \"attention\"",
        "causal = true",
        "op = \"rms_norm\"",
        "tied = \"words\"",
        "repeat = 3",
    ];

    fn new(device: &Device) -> Self {
        let linear =
            |inputs, outputs| LinearConfig::new(inputs, outputs).with_bias(false).init(device);
        let norm = || RmsNormConfig::new(WIDTH).init(device);
        let block = |_| Block {
            attention_norm: norm(),
            qkv: linear(WIDTH, 3 * WIDTH),
            out: linear(WIDTH, WIDTH),
            mlp_norm: norm(),
            gated: SwiGluConfig::new(WIDTH, 160).init(device),
            down: linear(160, WIDTH),
        };
        Self {
            words: EmbeddingConfig::new(WORDS, WIDTH).init(device),
            rotary: RotaryEncodingConfig::new(128, WIDTH / 4).init(device),
            blocks: (0..3).map(block).collect(),
            norm: norm(),
        }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        tokens(device, size, "tokens")
    }

    fn loss(&self, tokens: Self::Batch) -> Tensor<1> {
        let x = self.words.forward(tokens.clone().slice(s![.., ..-1]));
        let x = self
            .norm
            .forward(self.blocks.iter().fold(x, |x, block| block.forward(x, &self.rotary)));
        let logits = x.matmul(self.words.weight.val().transpose().unsqueeze());
        next_token_loss(CrossEntropyLossConfig::new(), logits, tokens.slice(s![.., 1..]))
    }
}

#[derive(Module, Debug)]
pub struct Recurrent {
    words: Embedding,
    first: Lstm,
    dropout: Dropout,
    second: Lstm,
    head: Linear,
}

impl Example for Recurrent {
    type Batch = [Tensor<2, Int>; 2];
    const HAS: &[&str] = &["op = \"lstm\"", "op = \"dropout\"", "tokens = 32"];

    fn new(device: &Device) -> Self {
        Self {
            words: EmbeddingConfig::new(WORDS, 32).init(device),
            first: LstmConfig::new(32, WIDTH, true).init(device),
            dropout: DropoutConfig::new(0.2).init(),
            second: LstmConfig::new(WIDTH, WIDTH, false).init(device),
            head: LinearConfig::new(WIDTH, WORDS).init(device),
        }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        Lm::batch(device, size)
    }

    fn loss(&self, [tokens, targets]: Self::Batch) -> Tensor<1> {
        let (x, state) = self.first.forward(self.words.forward(tokens), None);
        let (x, _) = self.second.forward(self.dropout.forward(x), Some(state));
        next_token_loss(CrossEntropyLossConfig::new(), self.head.forward(x), targets)
    }
}

/// A classifier of sounds with several labels each.
#[derive(Module, Debug)]
pub struct Listener {
    conv: Conv1d,
    both_ways: BiLstm,
    gru: Gru,
    head: Linear,
}

impl Example for Listener {
    type Batch = (Tensor<3>, Tensor<2, Int>);
    const HAS: &[&str] = &["op = \"lstm\"", "op = \"gru\"", "op = \"flip\""];

    fn new(device: &Device) -> Self {
        Self {
            conv: Conv1dConfig::new(8, 32, 4).with_stride(4).init(device),
            both_ways: BiLstmConfig::new(32, 48, true).init(device),
            gru: GruConfig::new(96, WIDTH, true).init(device),
            head: LinearConfig::new(WIDTH, 5).init(device),
        }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        (
            normal([size("batch", 4), 8, size("samples", 96)], device),
            integers([size("batch", 4), 5], 2, device),
        )
    }

    fn loss(&self, (sound, labels): Self::Batch) -> Tensor<1> {
        let (x, _) = self.both_ways.forward(gelu(self.conv.forward(sound)).swap_dims(1, 2), None);
        let logits = self.head.forward(self.gru.forward(x, None).mean_dim(1).squeeze_dim::<2>(1));
        BinaryCrossEntropyLossConfig::new()
            .with_logits(true)
            .init(&logits.device())
            .forward(logits, labels)
    }
}
