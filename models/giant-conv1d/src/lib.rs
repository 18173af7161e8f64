//! One filter as long as its input.

mod matmul;
mod stock;
mod verdict;

use burn::nn::loss::BinaryCrossEntropyLossConfig;
use burn::prelude::*;
use burn_meter::layer;
use burn_repro_model::text::count;
use burn_repro_model::{
    Evidence, Job, Model, Program, Remedy, Rule, Session, Settings, Variant, Verdict,
};
use stock::GiantFilter;

const MATMUL: Variant =
    Variant::equivalent("matmul", "the same filter as a stock matmul, with stock Adam");

/// Autotune tries a weight-gradient kernel that launches a few times for every tap.
const MOST_TUNABLE_TAPS: usize = 100_000;

pub struct GiantConv1d;

impl Model for GiantConv1d {
    fn variants(&self) -> &'static [Variant] {
        &[Variant::STOCK, MATMUL, Variant::LEAN]
    }

    fn check(&self, settings: &Settings) -> Result<(), String> {
        settings.check_tensor(1, &["channels", "length"])?;
        settings.check_at_most(
            "kernel",
            settings.get("length") as u64,
            "as it is longer than its input",
        )
    }

    fn defeats_autotune(&self, job: &Job) -> Option<String> {
        let taps = job.settings.get("kernel");
        (job.variant == Variant::STOCK.name && taps > MOST_TUNABLE_TAPS).then(|| {
            format!(
                "autotune launches kernels for each tap of a convolution's weight gradient, and \
                 {} taps would not finish",
                count(taps as u64)
            )
        })
    }

    fn remedy(&self, _: &Job) -> Remedy {
        Remedy::of(&[
            "run conv through `burn_lean::conv`",
            "take the gradients from `burn_lean::backward`, which leaves the filter's to the optimizer",
            Remedy::IN_PLACE,
        ])
    }

    fn train(&self, session: &Session) {
        let [channels, length, kernel] =
            ["channels", "length", "kernel"].map(|key| session.size(key));
        let device = &session.device;
        let build = || {
            (
                GiantFilter::new(channels, kernel, device),
                session.normal("signal", [1, channels, length]),
            )
        };
        // From the logits: the sigmoid saturates, and a loss on probabilities would then give NaN gradients.
        let loss = BinaryCrossEntropyLossConfig::new().with_logits(true).init(device);
        session.train(Rule::Adam, build, |model, signal| {
            let logits = match session.job.variant.as_str() {
                "lean" => layer("conv", signal.clone(), |x| burn_lean::conv(&model.conv, x)),
                "matmul" => model.forward_matmul(signal.clone()),
                _ => model.forward(signal.clone()),
            };
            let logits: Tensor<1> = logits.flatten(0, 2);
            loss.forward(logits.clone(), Tensor::ones(logits.dims(), device))
        });
    }

    fn program(&self, job: &Job) -> Option<Program> {
        let [channels, length, kernel] =
            ["channels", "length", "kernel"].map(|key| job.settings.get(key));
        let setup = format!(
"let mut model = GiantFilter::new({channels}, {kernel}, device);\nlet signal = {};
            let criterion = burn::nn::loss::BinaryCrossEntropyLossConfig::new().with_logits(true).init(device);",
Program::normal(format!("[1, {channels}, {length}usize]")),
);
        let forward = "let logits: Tensor<1> = model.forward(signal.clone()).flatten(0, 2);
            let loss = criterion.forward(logits.clone(), Tensor::ones(logits.dims(), device));";
        Some(Program::of_stock(
            include_str!("stock.rs"),
            Program::usual_loop(job, Rule::Adam, &setup, forward),
        ))
    }

    fn verdict(&self, evidence: &Evidence) -> Verdict {
        verdict::judge(evidence)
    }

    fn twin(&self) -> &'static str {
        include_str!("giant_conv1d.py")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use burn_repro_model::testing::{assert_loss_falls, train};

    #[test]
    fn has_one_weight_per_input_and_learns() {
        assert_eq!(
            train(&GiantConv1d, "stock", "channels=5 length=200 kernel=200", 1).params,
            Some(1001)
        );
        assert_loss_falls(&GiantConv1d, "channels=5 length=230 kernel=200", 10, 0.5);
    }
}
