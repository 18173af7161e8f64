//! C3D, where a small change once took ten times the memory.

mod stock;
mod variants;
mod verdict;

use burn::nn::loss::CrossEntropyLossConfig;
use burn_repro_model::{
    Evidence, Job, Knob, Model, Program, Remedy, Rule, Session, Settings, Variant, Verdict,
};

const IM2COL: Variant =
    Variant::equivalent("im2col", "each convolution through its whole unfolded matrix");

/// How many blocks, from the first, lean recomputes.
const CHECKPOINTS: &str = "checkpoints";

pub struct C3d;

impl Model for C3d {
    fn variants(&self) -> &'static [Variant] {
        &[Variant::STOCK, IM2COL, Variant::LEAN]
    }

    fn check(&self, settings: &Settings) -> Result<(), String> {
        settings.check_at_least("frames", 8, "as it is halved three times")?;
        settings.check_at_least("side", 16, "as it is halved four times")?;
        settings.check_tensor(27 * 512, &["width"])?;
        settings.check_tensor(27 * 64, &["batch", "frames", "side", "side"])?;
        settings.check_tensor(1, &["batch", "frames", "side", "side", "width"])?;
        if settings.get("batch") == 1 && settings.get("frames") < 16 {
            settings.check_at_least(
                "side",
                32,
                "as batch norm in stage 5 needs two values per channel",
            )?;
        }
        Ok(())
    }

    fn knobs(&self, _: &Settings) -> Vec<Knob> {
        vec![Knob { key: CHECKPOINTS, values: vec![0, 1, 2, 4] }, Knob::workspace()]
    }

    fn remedy(&self, job: &Job) -> Remedy {
        let recomputed = Vec::from_iter(
            (0..job.knob(CHECKPOINTS).unwrap_or(0).min(5)).map(|index| format!("blocks.{index}")),
        );
        Remedy::of(&[
            "run each block's conv through `burn_lean::Conv`",
            "run each block's norm, pool and relu through `burn_lean::Fused`",
            Remedy::IN_PLACE,
        ])
        .with_checkpoints(recomputed)
    }

    fn train(&self, session: &Session) {
        let [batch, frames, side, width] =
            ["batch", "frames", "side", "width"].map(|key| session.size(key));
        let (conv, checkpoints) = (session.job.conv(), session.job.knob(CHECKPOINTS).unwrap_or(0));
        let build = || {
            let clips = session.normal("clips", [batch, 3, frames, side, side]);
            let classes = session.labels("classes", [batch], stock::CLASSES);
            (stock::C3d::new([batch, frames, side], width, &session.device), (clips, classes))
        };
        let loss = CrossEntropyLossConfig::new().init(&session.device);
        session.train(Rule::Momentum, build, |model, (clips, classes)| {
            let logits = match session.job.variant.as_str() {
                "lean" => model.forward_lean(clips.clone(), conv, checkpoints),
                "im2col" => model.forward_im2col(clips.clone()),
                _ => model.forward(clips.clone()),
            };
            loss.forward(logits, classes.clone())
        });
    }

    fn program(&self, job: &Job) -> Option<Program> {
        let [batch, frames, side, width] =
            ["batch", "frames", "side", "width"].map(|key| job.settings.get(key));
        let setup = format!(
            "let mut model = C3d::new({:?}, {width}, device);\nlet clips = {};\nlet classes = {};",
            [batch, frames, side],
            Program::normal(format!("{:?}", [batch, 3, frames, side, side])),
            Program::labels(format!("[{batch}]"), "CLASSES"),
        );
        let forward = "let loss = burn::nn::loss::CrossEntropyLossConfig::new().init(device).forward(model.forward(clips.clone()), classes.clone());";
        Some(Program::of_stock(
            include_str!("stock.rs"),
            Program::usual_loop(job, Rule::Momentum, &setup, forward),
        ))
    }

    fn verdict(&self, evidence: &Evidence) -> Verdict {
        verdict::judge(evidence)
    }

    fn twin(&self) -> &'static str {
        include_str!("c3d.py")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use burn_repro_model::testing::{assert_loss_falls, train};

    #[test]
    fn has_the_posted_parameters_and_learns() {
        let params = |width| {
            train(&C3d, "stock", &format!("batch=1 frames=8 side=32 width={width}"), 1).params
        };
        assert_eq!([params(256), params(512)], [Some(11_801_098), Some(17_110_282)]);
        assert_loss_falls(&C3d, "batch=1 frames=8 side=32 width=8", 5, 0.8);
    }
}
