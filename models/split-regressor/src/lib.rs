//! A per-pixel temporal net feeding a spatial net.

mod stock;
mod variants;
mod verdict;

use burn::nn::loss::{MseLoss, Reduction};
use burn_repro_model::{
    Evidence, Job, Knob, Model, Program, Remedy, Rule, Session, Settings, Variant, Verdict,
};

const FORWARD_LOOP: Variant =
    Variant::equivalent("forward-loop", "the poster's attempt: chunks inside one graph");

/// A chunk that suits a CPU's cache would be mostly launches on a GPU, which therefore takes up to eight at once.
/// It takes no more than a fifth of the signals that way, so that a small batch still saves memory.
fn chunk_on_gpu(settings: &Settings) -> usize {
    let [batch, width, height, chunk] =
        ["batch", "width", "height", "chunk"].map(|key| settings.get(key));
    (batch * width * height / 5).clamp(chunk, chunk.saturating_mul(8))
}

pub struct SplitRegressor;

impl Model for SplitRegressor {
    fn variants(&self) -> &'static [Variant] {
        &[Variant::STOCK, FORWARD_LOOP, Variant::LEAN]
    }

    fn check(&self, settings: &Settings) -> Result<(), String> {
        settings.check_at_least("time", 4, "as it is halved twice")?;
        settings.check_tensor(16, &["batch", "width", "height", "time"])?;
        if settings.get("width") * settings.get("height") == 1 {
            settings.check_at_least("batch", 2, "as batch norm needs two values per channel")?;
        }
        Ok(())
    }

    fn knobs(&self, _: &Settings) -> Vec<Knob> {
        vec![Knob { key: "chunk", values: vec![512, 128, 32] }]
    }

    fn remedy(&self, job: &Job) -> Remedy {
        let (on_cpu, on_gpu) = (job.settings.get("chunk"), chunk_on_gpu(&job.settings));
        let other = if on_gpu == on_cpu { String::new() } else { format!(" ({on_gpu} on a GPU)") };
        let in_chunks =
            format!("run temporal {on_cpu} signals at a time{other} with `burn_lean::chunked`");
        let changes = [
            &in_chunks,
            "run the convolutions through `burn_lean::conv`",
            "run each norm or pool with its relu through `burn_lean::Fused`",
            Remedy::IN_PLACE,
        ];
        Remedy { recomputed: vec!["temporal".into()], ..Remedy::of(&changes) }
    }

    fn train(&self, session: &Session) {
        let [batch, width, height, time, chunk] =
            ["batch", "width", "height", "time", "chunk"].map(|key| session.size(key));
        let is_on_gpu = burn_lean::has_gpu_kernels(&session.device);
        let leans_chunk = if is_on_gpu { chunk_on_gpu(&session.job.settings) } else { chunk };
        let build = || {
            let frames = session.normal("frames", [batch, width, height, time]);
            let target = session.normal("target", [batch, 1, width, height]);
            (stock::SplitRegressor::new(&session.device), (frames, target))
        };
        session.train(Rule::Adam, build, |model, (frames, target)| {
            let output = match session.job.variant.as_str() {
                "lean" => model.forward_lean(frames.clone(), leans_chunk),
                "forward-loop" => model.forward_loop(frames.clone(), chunk),
                _ => model.forward(frames.clone()),
            };
            MseLoss::new().forward(output, target.clone(), Reduction::Mean)
        });
    }

    fn program(&self, job: &Job) -> Option<Program> {
        let [batch, width, height, time] =
            ["batch", "width", "height", "time"].map(|key| job.settings.get(key));
        let [frames, target] = [[batch, width, height, time], [batch, 1, width, height]]
            .map(|dims| Program::normal(format!("{dims:?}")));
        let setup = format!(
            "let frames = {frames};\nlet target = {target};\nlet mut model = SplitRegressor::new(device);"
        );
        let forward = "let output = model.forward(frames.clone());
            let loss = burn::nn::loss::MseLoss::new().forward(output, target.clone(), burn::nn::loss::Reduction::Mean);";
        Some(Program::of_stock(
            include_str!("stock.rs"),
            Program::usual_loop(job, Rule::Adam, &setup, forward),
        ))
    }

    fn verdict(&self, evidence: &Evidence) -> Verdict {
        verdict::judge(evidence)
    }

    fn twin(&self) -> &'static str {
        include_str!("split_regressor.py")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use burn_repro_model::testing::{assert_loss_falls, train};

    const SMALL: &str = "batch=2 width=4 height=3 time=16 chunk=5";

    #[test]
    fn has_the_posted_parameters_and_learns() {
        assert_eq!(train(&SplitRegressor, "stock", SMALL, 1).params, Some(19_777));
        assert_loss_falls(&SplitRegressor, SMALL, 20, 0.7);
    }
}
