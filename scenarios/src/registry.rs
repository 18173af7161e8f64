//! The one place that names the models and the built-in scenarios.

use burn_repro_model::Model;
use std::sync::Arc;

type Constructor = fn() -> Arc<dyn Model>;

pub const MODELS: &[(&str, Constructor)] = &[
    ("split-regressor", || Arc::new(split_regressor::SplitRegressor)),
    ("giant-conv1d", || Arc::new(giant_conv1d::GiantConv1d)),
    ("c3d", || Arc::new(c3d::C3d)),
    ("pixelcnn3d", || Arc::new(pixelcnn3d::PixelCnn3d)),
    ("growing-search", || Arc::new(growing_net::Search)),
    ("growing-candidate", || Arc::new(growing_net::OneCandidate)),
];

macro_rules! embedded {
    ($($folder:literal: [$($name:literal),* $(,)?]),* $(,)?) => {
        &[$($(($name, include_str!(concat!("../", $folder, "/", $name, ".toml")))),*),*]
    };
}

pub const BUILT_IN: &[(&str, &str)] = embedded!["builtin": [
    "split-regressor",
    "giant-conv1d",
    "c3d-256",
    "c3d-512",
    "pixelcnn3d",
    "nas-growth",
    "nas-15",
    "forward-without-backward",
    "kept-outputs",
    "shared-linear",
    "wide-kernel",
    "growing-input",
    "unet2d",
], "zoo": ["gpt2", "llama-135m", "llama-135m-lora", "bert-base", "vit-b-16", "resnet50", "mobilenet-v2", "lstm-lm"]];
