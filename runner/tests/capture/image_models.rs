//! Models of images, written in the ways that Burn's users write them.

use crate::{Example, Size, integers, normal};
use burn::module::Param;
use burn::nn::conv::*;
use burn::nn::loss::{CrossEntropyLossConfig, MseLoss, Reduction};
use burn::nn::pool::*;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::activation::{leaky_relu, relu, sigmoid, silu};
use burn::tensor::module::interpolate;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};

type Labelled = (Tensor<4>, Tensor<1, Int>);

fn images(device: &Device, size: Size) -> Tensor<4> {
    normal([size("batch", 4), 3, size("side", 32), size("side", 32)], device)
}

fn labelled(device: &Device, size: Size) -> Labelled {
    (images(device, size), integers([size("batch", 4)], 10, device))
}

fn conv(channels: [usize; 2], kernel: usize) -> Conv2dConfig {
    Conv2dConfig::new(channels, [kernel; 2]).with_padding(PaddingConfig2d::Explicit(
        kernel / 2,
        kernel / 2,
        kernel / 2,
        kernel / 2,
    ))
}

#[derive(Module, Debug)]
struct ConvNorm {
    conv: Conv2d,
    norm: BatchNorm,
}

impl ConvNorm {
    fn new(channels: [usize; 2], kernel: usize, stride: usize, device: &Device) -> Self {
        let conv = conv(channels, kernel).with_stride([stride; 2]).with_bias(false).init(device);
        Self { conv, norm: BatchNormConfig::new(channels[1]).init(device) }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        self.norm.forward(self.conv.forward(x))
    }
}

#[derive(Module, Debug)]
struct Residual {
    first: ConvNorm,
    second: ConvNorm,
    shortcut: Option<ConvNorm>,
}

#[derive(Module, Debug)]
pub struct ResNet {
    stem: ConvNorm,
    pool: MaxPool2d,
    blocks: Vec<Residual>,
    average: AdaptiveAvgPool2d,
    head: Linear,
}

impl ResNet {
    fn features(&self, images: Tensor<4>) -> Tensor<2> {
        let mut x = self.pool.forward(relu(self.stem.forward(images)));
        for block in &self.blocks {
            let y = block.second.forward(relu(block.first.forward(x.clone())));
            x = relu(y + block.shortcut.iter().fold(x, |x, shortcut| shortcut.forward(x)));
        }
        self.head.forward(self.average.forward(x).flatten(1, 3))
    }
}

impl Example for ResNet {
    type Batch = Labelled;
    const HAS: &[&str] = &["op = \"batch_norm\"", "name = \"stem.conv\"", "[blocks.", "side = 32"];

    fn new(device: &Device) -> Self {
        let block = |[from, to]: [usize; 2]| Residual {
            first: ConvNorm::new([from, to], 3, to / from, device),
            second: ConvNorm::new([to, to], 3, 1, device),
            shortcut: (from != to).then(|| ConvNorm::new([from, to], 1, 2, device)),
        };
        Self {
            stem: ConvNorm::new([3, 16], 5, 1, device),
            pool: MaxPool2dConfig::new([3, 3])
                .with_strides([2, 2])
                .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
                .init(),
            blocks: [[16, 16], [16, 16], [16, 32], [32, 32]].map(block).into(),
            average: AdaptiveAvgPool2dConfig::new([1, 1]).init(),
            head: LinearConfig::new(32, 10).init(device),
        }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        labelled(device, size)
    }

    fn loss(&self, (images, labels): Self::Batch) -> Tensor<1> {
        CrossEntropyLossConfig::new().init(&labels.device()).forward(self.features(images), labels)
    }
}

/// One net for two images, with a frozen stem, and dropout beside its batch norms.
#[derive(Module, Debug)]
pub struct Siamese {
    net: ResNet,
    dropout: Dropout,
    projection: Linear,
}

impl Example for Siamese {
    type Batch = [Tensor<4>; 2];
    const HAS: &[&str] = &[
        "frozen = true",
        "trainable = false",
        "weights = ",
        "op = \"dropout\"",
        "loss = \"mean\"",
    ];

    fn new(device: &Device) -> Self {
        let net = ResNet::new(device);
        Self {
            net: ResNet { stem: net.stem.freeze(), ..net },
            dropout: DropoutConfig::new(0.3).init(),
            projection: LinearConfig::new(10, 6).init(device),
        }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        [(); 2].map(|_| images(device, size))
    }

    fn loss(&self, pair: Self::Batch) -> Tensor<1> {
        let features =
            self.dropout.forward(self.net.features(Tensor::cat(pair.into(), 0))).chunk(2, 0);
        let [a, b] = [0, 1].map(|at| self.projection.forward(features[at].clone()).tanh());
        (a - b).square().sum_dim(1).add_scalar(1e-3).sqrt().mean()
    }
}

#[derive(Module, Debug)]
struct Stage {
    conv: Conv2d,
    norm: GroupNorm,
}

#[derive(Module, Debug)]
pub struct UNet {
    down: Vec<Stage>,
    widen: ConvTranspose2d,
    up: Vec<Stage>,
    last: Conv2d,
}

impl Example for UNet {
    type Batch = [Tensor<4>; 2];
    const HAS: &[&str] = &[
        "op = \"group_norm\"",
        "op = \"silu\"",
        "op = \"conv_transpose2d\"",
        "scale = 2",
        "loss = \"mse\"",
    ];

    fn new(device: &Device) -> Self {
        let stage = |channels| Stage {
            conv: conv(channels, 3).init(device),
            norm: GroupNormConfig::new(4, channels[1]).init(device),
        };
        Self {
            down: [[3, 16], [16, 32], [32, 64]].map(stage).into(),
            widen: ConvTranspose2dConfig::new([64, 32], [2, 2]).with_stride([2, 2]).init(device),
            up: [[64, 32], [48, 16]].map(stage).into(),
            last: conv([16, 3], 1).init(device),
        }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        [(); 2].map(|_| images(device, size))
    }

    fn loss(&self, [noisy, clean]: Self::Batch) -> Tensor<1> {
        let run = |stage: &Stage, x| silu(stage.norm.forward(stage.conv.forward(x)));
        let halved = |x: &Tensor<4>| AvgPool2dConfig::new([2, 2]).init().forward(x.clone());
        let fine = run(&self.down[0], noisy);
        let middle = run(&self.down[1], halved(&fine));
        let x = self.widen.forward(run(&self.down[2], halved(&middle)));
        let x = run(&self.up[0], Tensor::cat(vec![x, middle], 1));
        let [.., height, width] = fine.dims();
        let x = interpolate(
            x,
            InterpolateOptions::new(InterpolateMode::Nearest).with_output_size([height, width]),
        );
        let x = run(&self.up[1], Tensor::cat(vec![x, fine], 1));
        MseLoss::new().forward(self.last.forward(x), clean, Reduction::Mean)
    }
}

#[derive(Module, Debug)]
pub struct Vit {
    patches: Conv2d,
    class_token: Param<Tensor<3>>,
    positions: Param<Tensor<3>>,
    encoder: TransformerEncoder,
    norm: LayerNorm,
    head: Linear,
}

impl Example for Vit {
    type Batch = Labelled;
    const HAS: &[&str] =
        &["name = \"class_token\"", "class_weights = true", "`side` is fixed at 32"];

    fn new(device: &Device) -> Self {
        Self {
            patches: Conv2dConfig::new([3, 48], [4, 4]).with_stride([4, 4]).init(device),
            class_token: Initializer::Zeros.init([1, 1, 48], device),
            positions: Initializer::Normal { mean: 0.0, std: 0.02 }.init([1, 65, 48], device),
            encoder: TransformerEncoderConfig::new(48, 96, 3, 2)
                .with_norm_first(true)
                .with_dropout(0.0)
                .init(device),
            norm: LayerNormConfig::new(48).with_epsilon(1e-6).init(device),
            head: LinearConfig::new(48, 10).init(device),
        }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        labelled(device, size)
    }

    fn loss(&self, (images, labels): Self::Batch) -> Tensor<1> {
        let x = self.patches.forward(images).flatten::<3>(2, 3).swap_dims(1, 2);
        let x = Tensor::cat(vec![self.class_token.val().repeat_dim(0, x.dims()[0]), x], 1)
            + self.positions.val();
        let x = self.norm.forward(self.encoder.forward(TransformerEncoderInput::new(x)));
        let loss = CrossEntropyLossConfig::new()
            .with_weights(Some((1..=10).map(|class| class as f32).collect()));
        loss.init(&labels.device())
            .forward(self.head.forward(x.narrow(1, 0, 1).squeeze_dim(1)), labels)
    }
}

/// It draws noise, and has a loss of its own.
#[derive(Module, Debug)]
pub struct Vae {
    encoder: Conv2d,
    mean: Conv2d,
    log_variance: Conv2d,
    decoder: (ConvTranspose2d, PRelu, Conv2d),
}

impl Example for Vae {
    type Batch = Tensor<4>;
    const HAS: &[&str] = &["op = \"noise\"", "op = \"leaky_relu\"", "loss = \"mean\""];

    fn new(device: &Device) -> Self {
        Self {
            encoder: conv([3, 32], 3).with_stride([2, 2]).init(device),
            mean: conv([32, 8], 1).init(device),
            log_variance: conv([32, 8], 1).init(device),
            decoder: (
                ConvTranspose2dConfig::new([8, 24], [4, 4])
                    .with_stride([2, 2])
                    .with_padding([1, 1])
                    .init(device),
                PReluConfig::new().with_num_parameters(24).init(device),
                conv([24, 3], 3).init(device),
            ),
        }
    }

    fn batch(device: &Device, size: Size) -> Self::Batch {
        images(device, size)
    }

    fn loss(&self, images: Self::Batch) -> Tensor<1> {
        let x = leaky_relu(self.encoder.forward(images.clone()), 0.2);
        let (mean, log_variance) = (self.mean.forward(x.clone()), self.log_variance.forward(x));
        let code =
            mean.clone() + (log_variance.clone() * 0.5).exp() * normal(mean.dims(), &mean.device());
        let (widen, activation, last) = &self.decoder;
        let error =
            (sigmoid(last.forward(activation.forward(widen.forward(code)))) - images).abs().mean();
        error - (log_variance.clone() + 1.0 - mean.square() - log_variance.exp()).mean() * 0.5
    }
}
