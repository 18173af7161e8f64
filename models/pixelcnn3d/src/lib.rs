//! A masked PixelCNN of 444 parameters, said to need 14.8 GB.

mod lean;
mod stock;
mod summary;
mod verdict;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::*;
use burn_repro_model::{
    Evidence, Job, Model, Program, Remedy, Rule, Session, Settings, Variant, Verdict,
};
use stock::{CLASSES, PixelCnn};

pub struct PixelCnn3d;

impl Model for PixelCnn3d {
    fn variants(&self) -> &'static [Variant] {
        &[Variant::STOCK, Variant::LEAN]
    }

    fn check(&self, settings: &Settings) -> Result<(), String> {
        settings.check_at_least("side", 2, "as a lone voxel has nothing before it")?;
        settings.check_at_most("blocks", 1000, "for one network")?;
        settings.check_tensor(3, &["batch", "channels", "side", "side", "side"])?;
        settings.check_tensor(18, &["channels", "channels"])
    }

    fn remedy(&self, job: &Job) -> Remedy {
        let [batch, side, channels, blocks] =
            ["batch", "side", "channels", "blocks"].map(|key| job.settings.get(key));
        let stages = ["stem".to_owned()]
            .into_iter()
            .chain((0..blocks).map(|index| format!("blocks.{index}")));
        let is_large = batch * side.pow(3) * channels >= lean::LEAST_RECOMPUTED_STACK;
        Remedy::of(&[
            "pad each stage's convolutions on one side in place of cropping, and run them through `burn_lean::Conv`",
            "run norm and relu through `burn_lean::Fused`",
            Remedy::IN_PLACE,
        ]).with_checkpoints(stages.filter(|_| is_large).collect())
    }

    fn train(&self, session: &Session) {
        let [batch, side, channels, blocks] =
            ["batch", "side", "channels", "blocks"].map(|key| session.size(key));
        let build = || {
            let classes = session.labels("classes", [batch, 1, side, side, side], CLASSES);
            let model = PixelCnn::new(channels, blocks, session.dropout(0.5), &session.device);
            (model, (classes.clone().float(), classes.flatten::<1>(0, 4)))
        };
        let forward =
            if session.job.is_lean() { PixelCnn::forward_lean } else { PixelCnn::forward };
        let loss = CrossEntropyLossConfig::new().init(&session.device);
        session.train(Rule::Adam, build, |model, (volume, classes)| {
            let per_voxel: Tensor<2> = forward(model, volume.clone()).movedim(1, 4).flatten(0, 3);
            loss.forward(per_voxel, classes.clone())
        });
    }

    fn program(&self, job: &Job) -> Option<Program> {
        let [batch, side, channels, blocks] =
            ["batch", "side", "channels", "blocks"].map(|key| job.settings.get(key));
        let setup = format!(
            "let classes: Tensor<5, Int> = {};
            let (volume, classes) = (classes.clone().float(), classes.flatten::<1>(0, 4));
            let mut model = PixelCnn::new({channels}, {blocks}, 0.5, device);",
            Program::labels(format!("{:?}", [batch, 1, side, side, side]), "CLASSES"),
        );
        let forward = "let per_voxel = model.forward(volume.clone()).movedim(1, 4).flatten(0, 3);
            let loss = burn::nn::loss::CrossEntropyLossConfig::new().init(device).forward(per_voxel, classes.clone());";
        Some(Program::of_stock(
            include_str!("stock.rs"),
            Program::usual_loop(job, Rule::Adam, &setup, forward),
        ))
    }

    fn verdict(&self, evidence: &Evidence) -> Verdict {
        verdict::judge(evidence)
    }

    fn twin(&self) -> &'static str {
        include_str!("pixelcnn3d.py")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use burn::tensor::Distribution;
    use burn_repro_model::testing::{assert_loss_falls, exclusive, train};

    #[test]
    fn has_the_posted_parameters_and_learns() {
        assert_eq!(
            train(&PixelCnn3d, "stock", "batch=1 side=4 channels=2 blocks=3", 1).params,
            Some(444)
        );
        assert_loss_falls(&PixelCnn3d, "batch=1 side=4 channels=16 blocks=1", 100, 0.8);
    }

    #[test]
    fn a_voxel_sees_its_predecessors_and_nothing_else() {
        const SIDE: usize = 4;
        let (_guard, device) = (exclusive(), Device::flex().autodiff());
        device.seed(0);
        // Frozen is evaluation mode, with gradients still flowing to the input.
        let model = PixelCnn::new(16, 3, 0.5, &device).freeze();
        let volume = Tensor::<5>::random([1, 1, SIDE, SIDE, SIDE], Distribution::Default, &device);
        for forward in [PixelCnn::forward, PixelCnn::forward_lean] {
            for voxel in 0..SIDE.pow(3) {
                let volume = volume.clone().require_grad();
                let logits = forward(&model, volume.clone())
                    .reshape([CLASSES, SIDE.pow(3)])
                    .narrow(1, voxel, 1);
                let gradient: Vec<f32> =
                    volume.grad(&logits.sum().backward()).unwrap().try_into_vec_as().unwrap();
                let seen: Vec<usize> =
                    (0..gradient.len()).filter(|other| gradient[*other] != 0.0).collect();
                assert_eq!(seen, Vec::from_iter(0..voxel), "voxel {voxel}");
            }
        }
    }
}
